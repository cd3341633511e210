"""The report and Prefect's markdown, read back by parsers of their own."""

import json
from html.parser import HTMLParser

import pyarrow as pa
import pytest
from markdown_it import MarkdownIt

from reprise.artifacts.files.atomic import write_text
from reprise.artifacts.files.documents import write_table
from reprise.artifacts.formats.jobs import Attempt
from reprise.artifacts.formats.outputs import Verdict
from reprise.artifacts.formats.rollouts import Sample, to_table
from reprise.artifacts.report.examples import failures
from reprise.artifacts.report.page import write_report
from reprise.artifacts.report.text import verdict_markdown
from reprise.artifacts.store.curves import steps_of
from reprise.artifacts.store.runs import Failure, Progress, Run, RunRecord, StageStatus
from reprise.engines.evaluation.measures import score_set
from reprise.flows.recipe_files import read_recipe

HOSTILE = "</pre><script>alert(1)</script><img src=x> ![a](http://b.invalid) `` *c* | {{ 7 * 7 }} &amp; é"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def train(folder, rewards, resumed=None):
    attempt = Attempt.numbered(folder / "logs", Attempt.count(folder / "logs") + 1)
    checkpoint = resumed and f"{resumed[0]}/checkpoints/step-{resumed[1]:06d}"
    write_text(attempt.spec, json.dumps({"resume_from": checkpoint}))
    for step, reward in rewards.items():
        attempt.events.metrics(step, {"reward": reward, "kl": float("nan")})


def test_curves_are_those_of_the_steps_that_led_to_the_weights(tmp_path):
    short, long = tmp_path / "short", tmp_path / "long"
    train(short, {1: 0.1, 2: 0.2, 3: -1})
    train(short, {}, resumed=(short, 2))
    train(short, {3: 0.3, 4: -1}, resumed=(short, 2))
    train(long, {4: 0.4, 5: 0.5}, resumed=(short, 3))
    assert [event.values["reward"] for event in steps_of(long)] == [0.1, 0.2, 0.3, 0.4, 0.5]


def test_the_report_has_everything_loads_nothing_and_keeps_text_as_text(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", "hunter2")
    scored = tmp_path / "abc/evaluate/f"
    for name, rewards in [("test.baseline", [0, 0, 1, None]), ("test", [1, 1, 0, 0])]:
        texts = {"prompt": [HOSTILE] * 4, "answer": list("7890"), "response": [f"{name} hunter2", *["x" * 9000] * 3]}
        grades = {"group": range(4), "reward": rewards, "final_answer": ["7"] * 4, "cut_off": [False] * 4}
        write_table(pa.table(texts | grades), scored / f"{name}.parquet")
    score = score_set("test", "", scored / "test.parquet", scored / "test.baseline.parquet")
    progress = Progress(
        state="failed",
        stages={
            name: StageStatus(state="completed", fingerprint="f", seconds=12.34, reason=HOSTILE)
            for name in ("train", "evaluate")
        },
        eval=(score,),
        verdict=Verdict(name="m", version="3", promoted=False, reasons=(HOSTILE,)),
        warnings=(HOSTILE,),
        failure=Failure(stage="promote", message=HOSTILE),
    )
    recipe = read_recipe("demo", ["data.system_prompt=<b>hunter2</b>"], tmp_path)
    run = Run(tmp_path / "abc", RunRecord(recipe=recipe, progress=progress, series=HOSTILE))
    train(run.folder / "train/f", {1: 0.0, 2: 1.0, 3: 0.5})

    page = Page(write_report(run)[0].read_text())
    assert not {tag for tag, _ in page.tags} & {"script", "img", "b", "a", "link", "iframe"}
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)
    assert page.text.count(HOSTILE) == 9 and "hunter2" not in page.text
    assert [each["points"].split() for tag, each in page.tags if tag == "polyline"] == [
        ["0.0,100.0", "150.0,0.0", "300.0,50.0"]
    ]
    for text in (
        "Not promoted",
        f"+16.7% ({score.low:+.1%} to {score.high:+.1%})",
        "12.3",
        "Now right: 2 rows",
        "Now wrong: 1",
        "test.baseline [hidden]",
    ):
        assert text in page.text


@pytest.mark.parametrize("text", [HOSTILE, "`", "a\n\n# b", "www.c.invalid"])
def test_text_stays_text_in_markdown(text):
    written = verdict_markdown(Verdict(name=text, version="1", promoted=True, reasons=(text,)))
    page = Page(MarkdownIt("commonmark").enable("table").render(written))
    assert [tag for tag, _ in page.tags] == ["h2", "p", "code", "ul", "li", "code"]
    assert page.text.count(" ".join(text.split())) == 2


def test_each_phase_has_its_own_curves(tmp_path):
    stages = {"train.sft": "first", "train": "last"}
    progress = Progress(
        state="completed", stages={name: StageStatus(state="completed", fingerprint=f) for name, f in stages.items()}
    )
    recipe = read_recipe("demo", [], tmp_path).model_copy(update={"phases": ({"name": "sft"}, {"name": "rl"})})
    run = Run(tmp_path, RunRecord(recipe=recipe, progress=progress))
    train(tmp_path / "train/last", {1: 0.0, 2: 1.0})
    train(tmp_path / "train/first", {})
    events = Attempt.numbered(tmp_path / "train/first/logs", 1).events
    events.metrics(1, {"epoch": 0.5, "loss": 2.0, "learning_rate": 1e-4})
    events.metrics(1, {"validation/loss": 1.0, "validation/score": 0.5})
    shown = " ".join(Page(write_report(run)[0].read_text()).text.split())
    first, last = shown.partition("Training: sft")[2].partition("Stages")[0].split("Training: rl")
    assert {"loss", "learning_rate", "validation/loss", "validation/score"} <= set(first.split())
    assert "reward" in last and "reward" not in first


def episodes(file, model, outcomes):
    """An outcome is a reward or an error."""
    samples = []
    for row, outcome in enumerate(outcomes):
        call = {"id": "c", "type": "function", "function": {"name": "<b>search", "arguments": '{"q": "capital"}'}}
        messages = [
            {"role": "user", "content": [{"type": "text", "text": f"Question {row}?"}]},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": f"{HOSTILE} hunter2"},
            {"role": "assistant", "content": f"{model} says {row}"},
        ]
        branches = [messages, [{"role": "user", "content": f"turn {turn}."} for turn in range(50)]][: 1 + (row == 1)]
        reward, error = (None, outcome) if isinstance(outcome, str) else (outcome, None)
        more = {"error": error, "credit": reward, "conversations": json.dumps(branches)}
        samples.append(Sample(row, row, f"Question {row}?", "", "", reward, False, [1], [2], [0.0], [0], **more))
    write_table(to_table(samples), file)
    return file


def test_transcripts_of_both_models_and_of_training_are_shown_with_failures_by_cause(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", "hunter2")
    crash, hang = "The agent raised KeyError: ", "The agent took more than 600 s"
    before = episodes(tmp_path / "evaluate/f/test.baseline.parquet", "old", [0.2, 0.9, hang])
    after = episodes(tmp_path / "evaluate/f/test.parquet", "new", [0.8, f"{crash}'city'", 0.5])
    episodes(tmp_path / "train/f/rollouts/step-000001.parquet", "first", [0.1, 0.4, f"{crash}'a'", hang])
    episodes(tmp_path / "train/f/filtered/step-000002.parquet", "filtered", [f"{crash}'b'"])
    episodes(tmp_path / "train/f/rollouts/step-000010.parquet", "last", [0.7, 0.5, 0.3])
    (tmp_path / "train/f/rollouts/step-000005.parquet").write_text("damaged")
    stages = {name: StageStatus(state="completed", fingerprint="f") for name in ("train", "evaluate")}

    def shown(score):
        progress = Progress(state="completed", stages=stages, eval=(score,))
        run = Run(tmp_path, RunRecord(recipe=read_recipe("demo", [], tmp_path), progress=progress))
        page = Page(write_report(run)[0].read_text())
        assert not {tag for tag, _ in page.tags} & {"script", "img", "b"} and "hunter2" not in page.text
        return " ".join(page.text.split())

    assert all(f"new says {row}" in shown(score_set("test", "", after, None)) for row in range(3))
    text = shown(score_set("test", "", after, before))
    for part in (
        *("A higher score: 2 rows", "old says 0", "new says 0", HOSTILE, 'assistant calls <b>search{"q": "capital"}'),
        *("Conversation 2 of 2", "turn 19. 10 messages are left out userturn 30."),
        *("Step 1: the best episode", "first says 1", "Step 10: the worst episode", "last says 2"),
        *("3 of 8 responses got no reward 2 \u00d7 The agent raised KeyError", f"{crash}'b'", "filtered says 0"),
        *(f"Failures (test, before): 1 of 3 responses got no reward 1 \u00d7 {hang}", f"{crash}'city'"),
    ):
        assert part in text
    assert "last says 1" not in text


def test_a_judges_failures_are_told_apart(tmp_path):
    causes = ["The reward failed: http://a/v1 answered 400", "The reward `judge` failed: the reply could not be read"]
    errors = [f"{causes[0]}: too long", f"{causes[0]}: far too long", "The reward failed: http://a/v1 took 9 s"]
    found = failures([episodes(tmp_path / "a.parquet", "new", [*errors, f"{causes[1]}: Seven."])])
    assert [(each.text, each.responses) for each in found.causes] == [(causes[0], 2), (errors[2], 1), (causes[1], 1)]


def test_a_held_out_set_has_one_curve_though_its_first_scores_were_all_0(tmp_path):
    progress = Progress(state="completed", stages={"train": StageStatus(state="completed", fingerprint="f")})
    run = Run(tmp_path, RunRecord(recipe=read_recipe("demo", [], tmp_path), progress=progress))
    train(tmp_path / "train/f", {})
    events = Attempt.numbered(tmp_path / "train/f/logs", 1).events
    for step, score in enumerate([0, 0.4]):
        events.metrics(step, {"eval/sums/accuracy": score, "eval/sums/score": score})
        events.metrics(step, {"eval/essays/score": score} | ({} if score else {"eval/essays/accuracy": 0}))
    charts = [word for word in Page(write_report(run)[0].read_text()).text.split() if word.startswith("eval/")]
    assert charts == ["eval/essays/score", "eval/sums/accuracy"]
