"""`runs`, `compare`, `samples`, `grade --run` and what `fork` refuses, on stored runs."""

import json
import re

import pytest

from reprise.artifacts.files.documents import read_table
from reprise.artifacts.formats.checkpoints import Checkpoint, Checkpoints, CheckpointState, History, Probe
from reprise.artifacts.store.results import phase_of
from reprise.artifacts.store.runs import Run
from reprise.artifacts.store.samples import Query, StoredSamples
from reprise.engines.evaluation.statistics import paired_gain
from reprise.flows.cli import _execute
from reprise.flows.cli.regrade import change_of_order
from reprise.tasks.base.forks import adopt_checkpoint, forked_record, keep_checkpoint
from tests.flows.browser import browser_page, screenshot
from tests.flows.stored_runs import prompt, sample, stored_run

MARKUP = '</script><img src="http://127.0.0.1:9/x" onerror="document.title=1"> \x1b[2J'
CALL = {"function": {"name": "look_up", "arguments": '{"name": "<b>"}'}}
EPISODE = json.dumps([[{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "room 4"}]])


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.setenv("REPRISE_HOME", str(tmp_path / "workspace"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "workspace"


def result(*words):
    outcome = _execute([str(word) for word in words])
    assert outcome.exit_code == 0, outcome.problem
    return outcome


@pytest.fixture
def run(workspace):
    """Ten steps, each with two of four prompts, of which the odd ones are `Odd` and come from `b`."""
    answers = ["Even", "Odd"]
    prompts = [prompt(row, answers[row % 2], "ab"[row % 2]) for row in range(4)]
    steps = [
        [
            sample(row, f"reply {step} {number}", number / 10, 2 * step + row % 2, answers[row % 2])
            for row in (2 * step % 4, 2 * step % 4 + 1)
            for number in (0, 1, 10)
        ]
        for step in range(1, 11)
    ]
    odd = {"error": "The reward failed: no", "reward_parts": {"<i>": 0.5}}
    steps[-1] += [sample(0, MARKUP, None, 20, "Even", **odd), sample(1, "done", 1, 21, "Odd", conversations=EPISODE)]
    return stored_run(workspace, "abc123", prompts=prompts, steps=steps, evaluated=[sample(0, "final", 1)], name="one")


def test_runs_are_found_by_what_was_said_about_them(workspace):
    stored_run(workspace, "a1", name="lr-low", tags={"idea": "rate", "keep": ""}, note="Half the Rate", is_trial=True)
    stored_run(workspace, "b2", name="lr-high", tags={"idea": "other"}, created=1)
    stored_run(workspace, "c3", parent="b2", tags={"idea": "rate"})
    for flags, expected in {
        "": "a1 b2",
        "--name=lr-h*": "b2",
        "--tag=idea": "a1 b2",
        "--tag=idea=rate --tag=keep": "a1",
        "--text=rate": "a1",
        "--no-trial": "b2",
        "--days=1": "a1",
        "--sweep=lr-high": "c3",
        "--state=failed": "",
    }.items():
        assert [each["run"] for each in result("runs", *flags.split()).data["runs"]] == expected.split(), flags
    assert "lr-low [trial, idea=rate, keep] Half the Rate" in result("runs").text
    assert result("status", "lr-low").data["run"] == "a1"


@pytest.mark.parametrize(
    ("flags", "total"),
    [
        ("", 62),
        ("--steps=3:4", 12),
        ("--steps=9:", 14),
        ("--reward=0.1", 20),
        ("--reward=:0.1 --steps=1", 4),
        ("--failed", 1),
        ("--source=b", 31),
        ("--label=odd --reward=1", 11),
        ("--row=2", 15),
        ("--text=QUESTION", 62),
        ("--text=.*", 0),
        ("--set=test", 1),
    ],
)
def test_each_filter_finds_its_responses_and_exports_the_same(run, tmp_path, flags, total):
    shown = result("samples", "one", *flags.split(), "--limit=99").data
    assert shown["total"] == len(shown["samples"]) == total
    for name in ("out.jsonl", "out.parquet"):
        result("samples", "one", *flags.split(), "-o", name)
    assert list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())) == shown["samples"]
    assert read_table(tmp_path / "out.parquet")["response"].to_pylist() == [
        each["response"] for each in shown["samples"]
    ]


def test_the_terminal_gets_no_control_character_and_a_damaged_step_is_named(run):
    (damaged := run.folder / "train/f/rollouts/step-000001.parquet").write_bytes(b"half")
    outcome = result("samples", "one", "--limit=99")
    assert "\x1b" not in outcome.text and r"\x1b[2J" in outcome.text and "assistant calls look_up" in outcome.text
    assert (outcome.data["total"], str(damaged) in outcome.problem) == (56, True)


def test_a_selection_has_whole_groups_of_prompts_that_it_follows_from_first_to_last(run):
    selection, total = StoredSamples(phase_of(run, None)).selection(Query(steps=(1, 8)), most=24)
    rows = selection.to_pylist()
    assert (total, len(rows), len({each["row"] for each in rows})) == (48, 24, 2)
    assert len({(each["step"], each["group"]) for each in rows}) == 8


@pytest.mark.integration
def test_the_page_filters_follows_a_prompt_and_shows_text_as_text(run, tmp_path):
    result("samples", "one", "-o", "page.html")
    with browser_page() as page:
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", errors.append)
        page.goto(address := (tmp_path / "page.html").as_uri())
        count = page.get_by_role("status")
        assert count.inner_text() == "62 responses in 20 groups"
        cards = [each.bounding_box() for each in page.locator("section").first.locator("article").all()]
        assert len({card["y"] for card in cards}) == 1 and len(cards) == 3

        page.get_by_label("From step").fill("10")
        shown = page.locator("main").text_content()
        assert all(text in shown for text in (MARKUP, "<i> 0.5", "assistant calls look_up", '"<b>"', "room 4"))
        screenshot(page, "samples")
        page.get_by_label("Source").select_option("b")
        assert count.inner_text() == "4 responses in 1 groups"
        page.get_by_role("button", name="This prompt through training").click()
        assert [each.split(" · ")[0] for each in page.locator("h2").all_inner_texts()] == [
            f"Step {n}" for n in range(2, 11, 2)
        ]
        assert (requests, errors, page.locator("img").count()) == ([address], [], 0)


def test_compare_says_what_differs_and_pairs_the_problems_that_both_had(workspace):
    labels, rights = ("x", "y"), [[1, 1, 0, 0, 0, 1], [1, 0, 1, 1, 0]]
    rows = [prompt(row, "x", "old") for row in range(6)]
    later = [
        *rows[2:5],
        prompt(5, "y", "old"),
        prompt(0, "x", "renamed"),
        prompt(9, "y", "new"),
        prompt(10, "y", "new"),
    ]
    scored = [
        [sample(row, f"says {side} " * (1 + side), right) for row, right in enumerate(own)]
        for side, own in enumerate(rights)
    ]
    stored_run(workspace, "a1", prompts=rows, evaluated=scored[0], code="LIMIT = 1\n", labels=labels)
    changes = ["train.steps=9", "reward.name=exact"]
    stored_run(workspace, "b2", changes, prompts=later, evaluated=scored[1][::-1], code="LIMIT = 2\n", labels=labels)
    outcome = result("compare", "a1", "b2")
    found = outcome.data
    assert (found["changed"], found["settings"]["train.steps"]) == (["reward.name", "train.steps"], [None, 9])
    (data,) = found["data"]
    assert (data["name"], data["rows"], data["added"], data["removed"], data["changed"]) == ("train", [6, 7], 2, 1, 1)
    assert data["by_source"] == {
        "new": {"added": 2, "removed": 0, "changed": 0},
        "old": {"added": 0, "removed": 1, "changed": 1},
    }
    assert data["by_label"]["y"] == {"added": 2, "removed": 0, "changed": 1}
    assert "-LIMIT = 1\n+LIMIT = 2" in found["code"] and "+LIMIT = 2" in outcome.text
    (paired,) = found["eval"]
    assert (paired["problems"], paired["won"], paired["lost"], paired["lengths"]) == (5, 2, 1, [2, 4])
    assert (paired["low"], paired["high"]) == pytest.approx(paired_gain(rights[0][:5], rights[1]))
    (lost,) = paired["lost_problems"]
    assert (lost["prompt"], lost["responses"]) == ("question 1", ["says 0 ", "says 1 says 1 "])
    assert "are the same" in result("compare", "a1", "a1").text


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ([0, 1, 1], [2, 5, 5], None),
        ([0.1, 0.1], [0.3, 0.1 + 0.2], None),
        ([0, 1, 1], [1, 0, 1], "reversed"),
        ([0, 1], [1, 1], "levelled"),
        ([1, 1], [0, 1], "split"),
        ([0, 1, None], [0, None, 5], None),
    ],
)
def test_only_a_change_of_order_counts(old, new, kind):
    assert change_of_order(old, new) == kind


def test_a_changed_reward_gets_the_stored_rows_and_its_reordered_groups_are_shown(run, tmp_path):
    (tmp_path / "new.py").write_text(
        "def reward(response, source, conversation):\n"
        "    assert [each['role'] for each in conversation] == ['user', 'assistant']\n"
        "    return int(response.split()[-1]) * (-1 if source == 'b' else 1)\n"
    )
    outcome = result("grade", "--run=one", "--reward=new.py:reward", "--steps=1:4")
    assert [(each["step"], each["row"] % 2, each["kind"]) for each in outcome.data["reordered"]] == [
        (step, 1, "reversed") for step in range(1, 5)
    ]
    assert "4 of 8 groups would change their order" in outcome.text


@pytest.fixture
def checkpoint(run):
    checkpoints, history = Checkpoints(run.folder / "train/f"), History(seconds=9, scores={5: 0.9})
    (draft := checkpoints.begin()).joinpath("weights").write_text("trained")
    facts = {"precision": "float32", "probe": Probe(token_ids=[], logprobs=[]), "checksums": {}, "history": history}
    checkpoints.commit(draft, CheckpointState(step=5, lineage={"seed": 0, "model.digest": "a"}, **facts), keep=1)
    return checkpoints.folder(5)


def test_a_fork_has_the_weights_under_its_own_settings_and_needs_nothing_of_the_other_run(run, checkpoint, tmp_path):
    fork = Run(run.folder.with_name("fork"), forked_record(run, None, None, ["seed=1"], tmp_path))
    keep_checkpoint(fork)
    adopt_checkpoint(fork, tmp_path / "first", lineage := {"seed": 1, "model.digest": "a"})
    assert Checkpoint.open(checkpoint).state.lineage["seed"] == 0
    checkpoint.rename(tmp_path / "gone")
    adopt_checkpoint(fork, tmp_path / "second", lineage)
    (own,), broken = Checkpoints(tmp_path / "second").survey()
    assert (own.state.lineage, own.state.history, broken) == (lineage, History(seconds=9), {})
    assert (own.folder / "weights").read_text() == "trained"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fork one --step=4", "It has those of steps 5"),
        ("fork one train.backend=fsdp", "A fork cannot change this: `train.backend`"),
        ("fork one train.steps=3", "the fork begins at step 5"),
        ("fork one algorithm.name=sft", "between SFT and RL"),
        ("fork one --phase=sft", "has no phase `sft`"),
        ("fork one --name=champion", "cannot be named"),
        ("fork one --tag==x", "is no tag"),
        ("promote one train.steps=9", "no setting of `promote`"),
        ("samples one --steps=9:3", "Give a number, or a range"),
        ("samples one --reward=nan", "Give a number, or a range"),
        ("samples one --source=c", "There are: a, b"),
        ("samples one --set=dev", "It has: test"),
        ("samples one -o out.csv", "must end in .jsonl"),
        ("samples one --limit=0", "Give 1 or more"),
        ("grade --run=one --steps=99", "Its last is 10"),
        ("grade", "Give either a file"),
        ("compare one two", "There is no run `two`"),
    ],
)
def test_refuses(run, checkpoint, command, message):
    outcome = _execute(command.split())
    assert outcome.exit_code == 2 and re.search(re.escape(message), outcome.problem), outcome.problem
