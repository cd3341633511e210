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
