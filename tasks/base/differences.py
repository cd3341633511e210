"""Compares two runs from what they have stored: their settings, data, code and software, and their paired results."""

import difflib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.atomic import files_under
from reprise.artifacts.files.documents import open_table, read_table, reading
from reprise.artifacts.formats.differences import ChangedProblem, DataChange, Differences, Pair, PairedSet, RowCounts
from reprise.artifacts.formats.outputs import SetScore, Usage
from reprise.artifacts.formats.problems import Problem, mean_scores, problems_by_key
from reprise.artifacts.recipe.keys import flatten
from reprise.artifacts.redaction import without_secrets
from reprise.artifacts.store.code import code_version
from reprise.artifacts.store.results import phases_of
from reprise.artifacts.store.runs import Run
from reprise.artifacts.store.usage import usage_of
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.evaluation.measures import gain_interval
from reprise.engines.pools.base import DeviceRequest

_OF_A_ROW = ("text", "messages", "images", "answer", "source", "columns", "response_ids")


def differences_of(first: Run, second: Run, workspace: Workspace, examples: int) -> Differences:
    """`examples` is the most problems to quote of those won on a set, and of those lost."""
    for run in (first, second):
        if not phases_of(run)[-1].inputs:
            raise InputError(f"The latest attempt of run {run.id} has not passed its check stage. Retry it first.")
    settings = _unequal(_settings(first), _settings(second))
    before, after = ({score.name: score for score in run.record.progress.eval} for run in (first, second))
    paired = [_paired(first, second, before[name], after[name], examples) for name in before if name in after]
    sets = [each for each in paired if each]
    totals = [sum(_usage(run).values(), Usage()).model_dump() for run in (first, second)]
    return Differences(
        runs=(first.id, second.id),
        changed=list(settings),
        settings=settings,
        data=list(_data_changes(first, second)),
        code=_code_diff(first, second),
        software=_unequal(_software(first, workspace), _software(second, workspace)),
        eval=sets,
        unpaired=sorted((before.keys() | after.keys()) - {each.name for each in sets}),
        usage={name: (totals[0][name], totals[1][name]) for name in totals[0]},
    )


def _usage(run: Run) -> dict[str, Usage]:
    """A run that is going on, or that an earlier release made, has none in its record."""
    return run.record.progress.usage or usage_of(run, DeviceRequest.of(run.recipe).devices)


def _unequal(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Pair]:
    def shown(value: Any) -> Any:
        return without_secrets(value) if isinstance(value, str) else value

    keys = [key for key in sorted(first.keys() | second.keys()) if first.get(key) != second.get(key)]
    return {key: (shown(first.get(key)), shown(second.get(key))) for key in keys}


def _settings(run: Run) -> dict[str, Any]:
    """The last phase's settings have the plain keys."""
    settings = run.record.recipe.resolved().model_dump(mode="json", exclude={"accelerators"})
    settings["phases"] = settings["phases"][:-1]
    return {key: value for key, value in flatten(settings).items() if value not in ({}, [])}


def _software(run: Run, workspace: Workspace) -> dict[str, Any]:
    first, last = phases_of(run)[0], phases_of(run)[-1]
    checked, made, image = last.manifest("check"), last.manifest("train"), last.manifest("image")
    reads, code = checked.reads if checked else {}, made.code if made else checked and checked.code
    return {
        "starting model": first.inputs and first.inputs.model.digest[:12],
        "forked from": run.record.fork and run.record.fork.title,
        "built-in rewards": reads.get("reward.code"),
        "Reprise": code and f"{code_version(workspace.code / code) or ''} ({code})".strip(),
        "image": image and (image.output["image"] or image.output["digest"]),
        **{key.removeprefix("engines."): value for key, value in reads.items() if key.startswith("engines.")},
    }


def _code_diff(first: Run, second: Run) -> str:
    def sources(run: Run) -> dict[str, list[str]]:
        found = {}
        for phase in phases_of(run):
            for file in files_under(root / "code") if (root := phase.folder("train")) else ():
                if root and file.suffix == ".py":
                    name = "/".join(file.relative_to(root / "code").parts[1:])
                    found[name] = without_secrets(file.read_text("utf-8", "replace")).splitlines()
        return found

    before, after, lines = sources(first), sources(second), list[str]()
    for name in sorted(before.keys() | after.keys()):
        titles = f"{first.id}/{name}", f"{second.id}/{name}"
        lines += difflib.unified_diff(before.get(name, []), after.get(name, []), *titles, lineterm="")
    return "\n".join(lines)


def _data_changes(first: Run, second: Run) -> Iterator[DataChange]:
    def sets(run: Run) -> dict[str, tuple[Path, str, bool]]:
        return {
            name if phase.is_last else f"{name} ({phase.name})": (file, own.digest, bool(own.labels))
            for phase in phases_of(run)
            if (inputs := phase.inputs)
            for (name, file), own in zip(phase.prompt_files().items(), inputs.sets, strict=True)
            if phase.is_last or not name.startswith("eval/")
        }

    before, after = sets(first), sets(second)
    for name in before | after:
        sides = [each.get(name) for each in (before, after)]
        if len({side and side[1] for side in sides}) > 1:
            old, new = (_rows(side[0]) if side else Counter() for side in sides)
            change = _data_change(name, old, new, has_labels=any(side and side[2] for side in sides))
            if change.added or change.removed or change.changed:  # else the order or the template differs
                yield change


Rows = Counter[tuple[int, int, str, str]]
"""How many rows have each prompt, target, source and answer. The first two are hashes."""


def _rows(file: Path) -> Rows:
    rows: Rows = Counter()
    with reading(file):
        table = open_table(file)
        for batch in table.iter_batches(columns=[name for name in _OF_A_ROW if name in table.schema_arrow.names]):
            for row in batch.to_pylist():
                # Unlike the text, the messages do not depend on the model's chat template.
                asked = row["text"] if row.get("messages", "[]") == "[]" else row["messages"]
                # Other columns count only where they are all that the reward gets: ids are often renumbered.
                target = row["answer"] or row.get("columns"), *row.get("response_ids", ())
                rows[
                    hash((asked, *row.get("images", ()))), hash(target), row.get("source", ""), row["answer"][:200]
                ] += 1
    return rows


def _data_change(name: str, before: Rows, after: Rows, has_labels: bool) -> DataChange:
    """A row whose source alone differs, as when its file is renamed, is the same row."""

    def only_in(rows: Rows, others: Rows) -> list[tuple[int, int, str, str]]:
        left, unmatched = Counter(row[:2] for row in others.elements()), []
        for row in rows.elements():
            left[row[:2]] -= 1
            if left[row[:2]] < 0:
                unmatched.append(row)
        return unmatched

    gone, new = only_in(before, after), only_in(after, before)
    both = Counter(row[0] for row in gone) & Counter(row[0] for row in new)
    total, by_source, by_label = (
        Counter[str](),
        defaultdict[str, Counter[str]](Counter),
        defaultdict[str, Counter[str]](Counter),
    )
    for rows, alone, paired in ((gone, "removed", None), (new, "added", "changed")):
        left = both.copy()
        for prompt, _, source, label in rows:
            left[prompt] -= 1
            if kind := alone if left[prompt] < 0 else paired:
                for counts in (total, by_source[source], by_label[label]):
                    counts[kind] += 1
    return DataChange(
        name=name,
        rows=(before.total(), after.total()),
        by_source={source: RowCounts(**counts) for source, counts in sorted(by_source.items())},
        by_label={label: RowCounts(**counts) for label, counts in sorted(by_label.items()) if has_labels},
        **total,
    )


def _paired(first: Run, second: Run, old: SetScore, new: SetScore, examples: int) -> PairedSet | None:
    folders = [phases_of(run)[-1].folder("evaluate") or run.folder for run in (first, second)]
    files = folders[0] / old.answers, folders[1] / new.answers
    keyed: list[dict[Hashable, Problem]] = [problems_by_key(file) for file in files]
    # A task of lm-evaluation-harness has only numbers for its problems.
    shared = [
        key for key in keyed[0] if key in keyed[1] and (isinstance(key, tuple) or old.conditions == new.conditions)
    ]
    if not shared:
        return None
    before, after = ([each[key] for key in shared] for each in keyed)
    means, tables = [mean_scores(each, if_failed=0) for each in (before, after)], list(map(read_table, files))

    def cell(side: int, column: str, place: int) -> Any:
        return tables[side][column][place].as_py() if column in tables[side].column_names else None

    def quoted(index: int, is_won: bool) -> ChangedProblem:
        """With the better run's best response, and the other's worst."""
        picks = (min, max) if is_won else (max, min)
        places = [
            pick(side[index], key=lambda each: each.score or 0).place
            for pick, side in zip(picks, (before, after), strict=True)
        ]
        old_text, new_text = (without_secrets(cell(side, "response", place) or "") for side, place in enumerate(places))
        return ChangedProblem(
            prompt=without_secrets(cell(1, "prompt", places[1]) or ""),
            answer=without_secrets(after[index][0].gold),
            scores=(means[0][index], means[1][index]),
            responses=(old_text, new_text),
        )

    def length(side: int, problems: list[Problem]) -> float:
        return fmean(len(cell(side, "logprobs", each.place) or ()) for problem in problems for each in problem)

    # A problem with a response that got no reward is neither won nor lost.
    graded = [
        index for index in range(len(shared)) if all(each.score is not None for each in (*before[index], *after[index]))
    ]
    ranked = sorted(graded, key=lambda index: -abs(means[1][index] - means[0][index]))
    won, lost = ([index for index in ranked if sign * (means[1][index] - means[0][index]) > 0] for sign in (1, -1))
    old_cut, new_cut = (fmean(each.cut_off for problem in side for each in problem) for side in (before, after))
    return PairedSet(
        name=new.name,
        problems=len(shared),
        same_conditions=old.conditions == new.conditions,
        scores=(fmean(means[0]), fmean(means[1])),
        **gain_interval(before, after)._asdict(),
        won=len(won),
        lost=len(lost),
        won_problems=tuple(quoted(index, is_won=True) for index in won[:examples]),
        lost_problems=tuple(quoted(index, is_won=False) for index in lost[:examples]),
        lengths=(length(0, before), length(1, after)),
        cut_off=(old_cut, new_cut),
    )
