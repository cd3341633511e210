"""Finds what is wrong with a recipe's data, and leaves out the rows that the recipe does not want."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reprise.artifacts.data.row_sets import Mask, Problem, RowSet, counted, sources_in
from reprise.artifacts.data.tokenising import Tokenising
from reprise.artifacts.recipe.data import Action, Data

RefusedAnswers = Callable[[str, Collection[str]], Collection[str]]
"""From a data source and its distinct answers, to those that the reward would not accept."""


def audit(
    data: Data, train: RowSet | None, held_out: Sequence[RowSet], refused: RefusedAnswers, tokenising: Tokenising | None
) -> list[Problem]:
    sets = [train, *held_out] if train else held_out
    for each in sets:
        _note_reading(each, data)
        if tokenising and len(each.kept):
            _note_lengths(each, data, tokenising)
        _note_repeats(each, data, is_held_out=each is not train)
        _note_refused_answers(each, refused)
    if train:
        for each in held_out:
            _note_overlap(train, each, data.overlap)
    for each in sets:
        _note_emptiness(each)
    return [problem for each in sets for problem in each.problems]


def _outcome(key: str, action: Action) -> str:
    return {
        "keep": f"Such rows are kept (`data.{key}`).",
        "drop": f"Such rows are left out (`data.{key}`).",
        "refuse": f"To leave such rows out, set data.{key}=drop.",
    }[action]


def _note_reading(rows: RowSet, data: Data) -> None:
    for dataset in rows.datasets:
        if dataset.broken:
            subject = counted(dataset.broken, "row is", "rows are")
            message = f"{subject} broken. {_outcome('broken_rows', data.broken_rows)}"
            places = tuple(dataset.first_broken)
            rows.problems.append(Problem(rows.name, "broken", dataset.broken, data.broken_rows, message, places))
        for column in dataset.unused:
            message = (
                f"in {dataset.source.path}, the text in column `{column}` is not used in the prompt. "
                f"If the model needs it, write {{{column}}} in a `prompt_template`, beside `path`."
            )
            rows.problems.append(Problem(rows.name, "unused_column", dataset.rows, "keep", message))
        rows.problems += [Problem(rows.name, "note", 0, "keep", note) for note in dataset.notes]


def _note_lengths(rows: RowSet, data: Data, tokenising: Tokenising) -> None:
    tables = (tokens for dataset in rows.datasets for _, tokens in tokenising.of(dataset))
    rows.lengths = np.concatenate([pc.list_value_length(each.column("token_ids")).to_numpy() for each in tables])
    message = (
        f"more than {data.max_prompt_tokens} tokens (`data.max_prompt_tokens`). {_outcome('too_long', data.too_long)}"
    )
    too_long = rows.lengths > data.max_prompt_tokens
    rows.note("too_long", too_long, ("row has", "rows have"), message, data.too_long)


def _repeated(keys: NDArray[np.int64], among: Mask) -> Mask:
    """The rows whose key an earlier one has."""
    repeated, (indices,) = among.copy(), np.nonzero(among)
    repeated[indices[np.unique(keys[indices], return_index=True)[1]]] = False
    return repeated


def _note_repeats(rows: RowSet, data: Data, *, is_held_out: bool) -> None:
    prompts, among = rows.keys("prompt_key"), rows.kept.copy()
    duplicates = _repeated(prompts, among)
    with_new_answer = duplicates & ~_repeated(prompts ^ rows.keys("answer_key"), among)
    conflicting = np.unique(prompts[with_new_answer])
    disputed = counted(len(conflicting), "prompt", "prompts")
    message = f"conflicting answers to {disputed}. {_outcome('conflicts', data.conflicts)}"
    rows.note("conflict", np.isin(prompts, conflicting) & among, ("row gives", "rows give"), message, data.conflicts)

    effect = ", so the interval is too narrow" if is_held_out and data.duplicates == "keep" else ""
    message = f"of an earlier prompt{effect}. {_outcome('duplicates', data.duplicates)}"
    rows.note("duplicate", duplicates, ("row is a duplicate", "rows are duplicates"), message, data.duplicates)
    near = _repeated(rows.keys("wording_key"), among) & ~duplicates
    message = "from an earlier one only in case, spaces, punctuation or system text."
    rows.note("near_duplicate", near, ("row differs", "rows differ"), message)


def _note_refused_answers(rows: RowSet, refused: RefusedAnswers) -> None:
    summaries = [(each, each.summary) for each in rows.datasets]
    sources = pa.chunked_array(
        [part for own, table in summaries for part in sources_in(table, own).chunks], pa.string()
    )
    answers = pa.chunked_array([part for _, table in summaries for part in table["answer"].chunks], pa.string())
    table = pa.table({"source": sources, "answer": answers, "index": np.arange(len(rows.kept))}).filter(rows.kept)
    pairs = table.group_by(["source", "answer"], use_threads=False).aggregate([])
    marked, found = np.zeros_like(rows.kept), []
    for source, distinct in zip(*pairs.group_by("source").aggregate([("answer", "list")]).columns, strict=True):
        if own := sorted(refused(source.as_py(), distinct.as_py())):
            found.append(pa.table({"source": pa.repeat(source, len(own)), "answer": own}))
    if found:
        matches = table.join(pa.concat_tables(found), ["source", "answer"], join_type="left semi")
        marked[matches["index"].to_numpy()] = True
        example = answers[int(marked.argmax())].as_py()[:40]
        message = f"an answer that the reward would not accept even if the model gave it, such as `{example}`."
        rows.note("refused_answer", marked, ("row has", "rows have"), message)


def _shared(rows: RowSet, others: RowSet) -> Mask:
    """The rows whose problem the other set has, with or without instructions around it."""
    columns = ("wording_key", "problem_key")
    theirs = pa.array(np.concatenate([others.keys(column)[others.kept] for column in columns]))
    whole, problem = (pc.is_in(rows.keys(column), theirs).to_numpy(zero_copy_only=False) for column in columns)
    return (whole | problem) & rows.kept


def _note_overlap(train: RowSet, held_out: RowSet, action: Action) -> None:
    outcome = _outcome("overlap", action)
    if action == "keep":
        among = f"of {counted(held_out.kept.sum(), 'row', 'rows')}"
        message = f"with the training set, so the gain is overstated. {outcome}"
        held_out.note("overlap", _shared(held_out, train), (f"{among} overlaps", f"{among} overlap"), message)
    else:
        message = f"with the {held_out.name} set. {outcome}"
        train.note("overlap", _shared(train, held_out), ("row overlaps", "rows overlap"), message, action)


def _note_emptiness(rows: RowSet) -> None:
    if not any(each.action == "refuse" for each in rows.problems):
        for dataset, kept in rows.by_source(rows.kept):
            if not kept.any():
                message = f"no row of {dataset.source.path} is left. Mend the data, or loosen the settings named above."
                rows.problems.append(Problem(rows.name, "empty", dataset.rows, "refuse", message))
