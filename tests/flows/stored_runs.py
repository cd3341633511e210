"""Finished runs whose files are written here, in the stored formats, with no engine."""

import json
from pathlib import Path

from reprise.artifacts.data.tokens.prompts import Prompt, write_prompts
from reprise.artifacts.files.atomic import write_text
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.files.documents import write_table
from reprise.artifacts.formats.manifests import MANIFEST, Manifest
from reprise.artifacts.formats.outputs import Inputs, PromptSet, StartingModel
from reprise.artifacts.formats.rollouts import TRAINED, Sample, SampleFiles, to_table
from reprise.artifacts.recipe.load import build_recipe
from reprise.artifacts.store.runs import Progress, Run, RunRecord, StageStatus
from reprise.engines.evaluation.measures import score_set

RECIPE = {
    "model": {"path": "a/b"},
    "data": {"train": {"path": "/t.jsonl"}},
    "eval": {"sets": [{"path": "/test.jsonl"}]},
}
STAGES = ("check", "train", "evaluate")


def sample(row, response, reward, group=None, answer="7", **others):
    tokens = [0] * len(response.split())
    facts = {"cut_off": False, "right": reward == 1, "prompt": f"question {row}", **others}
    ids = {"prompt_ids": [0], "response_ids": tokens, "logprobs": tokens, "versions": tokens}
    return Sample(row if group is None else group, row, response=response, answer=answer, reward=reward, **facts, **ids)


def prompt(row, answer="7", source="train", text=None):
    text = text or f"question {row}"
    return Prompt(row, text, [0], answer, source, messages=json.dumps([{"role": "user", "content": text}]))


def stored_run(
    workspace, run_id, overrides=(), *, prompts=None, steps=(), evaluated=(), code=None, labels=(), **record
):
    """`steps` has each step's samples."""
    stages = {stage: StageStatus(state="completed", fingerprint="f") for stage in STAGES}
    progress = Progress(state="completed", stages=stages, step=len(steps))
    recipe = build_recipe(RECIPE, overrides, Path("/"))
    run = Run(workspace / "runs" / run_id, RunRecord(recipe=recipe, progress=progress, **record))
    checked, trained, scored = (run.folder / stage / "f" for stage in STAGES)

    def prompt_set(name, rows):
        write_prompts(rows, checked / f"{name}.parquet")
        facts = {"rows": len(rows), "digest": digest_of(repr(rows)), "labels": dict.fromkeys(labels, 1)}
        return PromptSet(name=name, file=f"{name}.parquet", longest=1, **facts)

    inputs = Inputs(
        model=StartingModel(folder=Path("/model"), digest="model", stop_ids=()),
        train=prompt_set("train", prompts or [prompt(row) for row in range(100)]),
        eval=(prompt_set("test", [prompt(0, source="test")]),),
        warnings=(),
    )
    for folder, output in ((checked, inputs.model_dump(mode="json")), (trained, {"step": len(steps)})):
        facts = {"fingerprint": "f", "reads": {}, "files": {}, "metrics": {}, "code": "code", "finished": 0}
        Manifest(stage=folder.parent.name, output=output, **facts).write(folder / MANIFEST)
    for step, samples in enumerate(steps, 1):
        SampleFiles(trained).write(TRAINED, step, to_table(samples))
    if code:
        write_text(trained / "code/0/reward.py", code)
    if evaluated:
        write_table(to_table(evaluated), scored / "test.parquet")
        run.record.progress.eval = (score_set("test", "conditions", scored / "test.parquet", None),)
    run.save()
    return run
