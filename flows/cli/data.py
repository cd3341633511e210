"""`reprise data check`: runs the check stage's data checks alone. It needs a model only to count tokens."""

import json
import os
from argparse import Namespace
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from textwrap import indent
from typing import Any, NamedTuple

from reprise.artifacts.data.parsing.messages import Reply
from reprise.artifacts.data.parsing.roles import NoAnswersError
from reprise.artifacts.data.sets.row_sets import DataIssue, RowSet, counted
from reprise.artifacts.data.tokens.loss_masks import masked_text
from reprise.artifacts.data.tokens.tokenising import DatasetTokenizer
from reprise.artifacts.files.chat_template import with_chat_template
from reprise.artifacts.files.model_files import locate_tokenizer
from reprise.artifacts.recipe.load import build_recipe, with_source_keys
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.models.config import read_model_config
from reprise.flows.cli.outcome import Outcome
from reprise.flows.init.columns import Table
from reprise.flows.recipe_files import SHIPPED, read_recipe
from reprise.tasks.base.user_functions import UserFunctions
from reprise.tasks.checks.data import RecipeData, under, unfit_held_out

_EXAMPLES_SHOWN = 5
# A recipe must name a model and an evaluation set, and a data file comes with neither.
_NOT_GIVEN = "builtin:none"


class _Checked(NamedTuple):
    result: dict[str, Any]
    lines: list[str]
    refusals: list[str]


def data(arguments: Namespace) -> Outcome:
    recipe, remark = _recipe(arguments), ""
    has_reward = _is_recipe(arguments.file) or any(each.startswith("reward") for each in arguments.overrides)
    if not has_reward and Table(source := recipe.data.sources[0]).has_tests(source):
        recipe, remark = _recipe(arguments, "reward.name=code"), "the rows have tests, so use reward.name=code."
    try:
        phases = _check_phases(recipe, arguments.show)
    except NoAnswersError:
        if has_reward:
            raise
        phases = _check_phases(_recipe(arguments, "reward.name=format"), arguments.show)
        remark = "the rows have no answers, so use a reward that needs none, such as `judge`."
    if remark:
        note = DataIssue("train", "note", 0, "keep", remark)
        phases[""].result["problems"].append(asdict(note))
        phases[""].lines.insert(1, str(note))
    result, lines, refusals = list(phases.values())[-1].result, [], []
    if "" not in phases:
        result = result | {"phases": [{"phase": name, **each.result} for name, each in phases.items()]}
    for name, each in phases.items():
        lines += [f"Phase {name}", *(indent(line, "  ") for line in each.lines)] if name else each.lines
        refusals += [f"Phase {name}, {line}" if name else line for line in each.refusals]
    refusal = "\n".join(refusals)
    result |= {"state": "failed", "error": refusal} if refusal else {"state": "completed"}
    return Outcome(
        result, "\n".join(lines), refusal and f"A run would refuse this data.\n{refusal}", int(bool(refusal))
    )


def _check_phases(recipe: Recipe, show: bool) -> dict[str, _Checked]:
    phases = recipe.each_phase()
    return {name: _check_phase(each, list(phases.values()), show) for name, each in phases.items()}


def _check_phase(recipe: Recipe, phases: list[Recipe], show: bool) -> _Checked:
    UserFunctions(recipe, sections=("reward",))
    held_out = [each for each in recipe.eval.sets if each.path != _NOT_GIVEN]
    checked = RecipeData(
        recipe.data,
        held_out,
        recipe.validation.sets,
        supervised=recipe.algorithm.is_supervised,
        reward=recipe.reward,
        phases=phases,
    )
    tokenising = context = None
    if recipe.model.path != _NOT_GIVEN:
        workspace = Workspace.from_environment()
        model = with_chat_template(locate_tokenizer(recipe.model.path), recipe.model.chat_template, workspace.templates)
        tokenising = DatasetTokenizer(model, recipe.data, workspace)
        if (recipe.algorithm.is_supervised or len(checked.datasets) > 1) and (model / "config.json").is_file():
            context = read_model_config(model).max_positions
    sets, problems = checked.audited(recipe.reward, tokenising, context)
    summaries = {key: _summary(rows) for key, rows in sets.items()}
    if context:
        problems += unfit_held_out(recipe, sets, model)
    result = summaries["train"] | {"problems": [asdict(each) for each in problems]}
    result |= {use: list(under(use, summaries)) for use in ("validation", "eval")}
    lines = [
        "validation set " * (key.startswith("validation/") and each["name"] != "validation") + _describe_set(each)
        for key, each in summaries.items()
    ]
    lines += map(_describe_problem, problems)
    if show:
        result["examples"] = _examples(sets["train"], tokenising)
        lines += [json.dumps(each, ensure_ascii=False, indent=2) for each in result["examples"]]
    return _Checked(result, lines, [str(each) for each in problems if each.action == "refuse"])


def _is_recipe(name: str) -> bool:
    is_shipped = (SHIPPED / f"{name}.yaml").is_file() and not os.path.exists(name)  # noqa: PTH110 (Path's may raise)
    return is_shipped or name.lower().endswith((".yaml", ".yml"))


def _recipe(arguments: Namespace, *more: str) -> Recipe:
    name, overrides = arguments.file, [*arguments.overrides, *more]
    if arguments.model:
        overrides.append(f"model.path={arguments.model}")
    if _is_recipe(name):
        return read_recipe(name, overrides, Path.cwd())
    settings = {
        "model": {"path": _NOT_GIVEN},
        "data": {"train": {"path": name}},
        "eval": {"sets": [{"path": _NOT_GIVEN}]},
    }
    in_full = [with_source_keys(each) for each in overrides]
    return build_recipe(settings, in_full, Path.cwd())


def _summary(rows: RowSet) -> dict[str, Any]:
    lengths = rows.token_lengths
    return {
        "name": rows.name,
        "rows": rows.rows,
        "usable": int(rows.kept.sum()),
        "held_out": rows.held_out,
        "labels": rows.labels,
        "digest": rows.digest,
        "tokens": lengths and lengths.model_dump(),
        "longest_example": rows.longest_example,
        "sources": [
            {"name": dataset.source.title, "path": dataset.source.path, "rows": dataset.rows, "usable": int(kept.sum())}
            for dataset, kept in rows.by_source(rows.kept)
        ],
    }


def _examples(rows: RowSet, tokenising: DatasetTokenizer | None) -> list[dict[str, Any]]:
    """The first usable examples of each source, for `--show`."""
    examples = []
    for dataset, kept in rows.by_source(rows.kept):
        batches = tokenising.of(dataset) if tokenising else ((batch, None) for batch in dataset.batches())
        everything = (
            (example, tokens and tokens.slice(index, 1))
            for batch, tokens in batches
            for index, example in enumerate(batch.to_pylist())
        )
        usable = (each for each, is_kept in zip(everything, kept, strict=True) if is_kept)
        for example, tokens in islice(usable, _EXAMPLES_SHOWN):
            shown = {
                "messages": json.loads(example["messages"]),
                "answer": example["answer"],
                "source": example["source"] or dataset.source.title,
                "columns": json.loads(example["columns"]),
            }
            if example["reply"]:
                shown["reply"] = Reply(*json.loads(example["reply"])).message
            if tokenising and tokens:
                (row,) = tokens.to_pylist()
                shown["text"] = row["text"]
                if example["reply"]:
                    spans = masked_text(tokenising.tokenizer, row["response_ids"], row["loss_mask"])
                    shown["response"] = [{"text": text, "loss": loss} for text, loss in spans]
            examples.append(shown)
    return examples


def _describe_set(summary: dict[str, Any]) -> str:
    line = "{name}: {rows} rows, {usable} usable".format(**summary)
    if summary["held_out"]:
        line += f", {summary['held_out']} held out by `share`"
    if counts := summary["labels"].values():
        line += f", {counted(len(counts), 'label', 'labels')} with {min(counts)} to {max(counts)} rows each"
    line += f", digest {summary['digest']:.12}"
    if summary["tokens"]:
        line += "; prompts of {min} to {max} tokens, median {median}, 95th percentile {p95}".format(**summary["tokens"])
    if summary["longest_example"]:
        line += f"; up to {summary['longest_example']} tokens with the response"
    return line


def _describe_problem(problem: DataIssue) -> str:
    return "\n".join([f"{problem.set}: {problem.message}", *(f"  {place}" for place in problem.places)])
