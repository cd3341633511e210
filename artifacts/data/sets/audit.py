"""The data checks: broken and long rows, duplicates, conflicting answers, and overlap with held-out sets."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reprise.artifacts.data.sets.datasets import OVERLAP_KEYS, Dataset
from reprise.artifacts.data.sets.dedup import Mask, Numbers
from reprise.artifacts.data.sets.labels import is_free_text
from reprise.artifacts.data.sets.row_sets import DataIssue, Kind, RowSet, counted, sources_in
from reprise.artifacts.data.tokens.tokenising import DatasetTokenizer
from reprise.artifacts.recipe.sections.data import Action, Data

_LABELS_SHOWN = 5

RefusedAnswers = Callable[[str, Collection[str]], Collection[str]]
"""From a data source and its distinct answers, to those that the reward would not accept."""


def audit(
    data: Data,
    train: RowSet | None,
    validation: Sequence[RowSet],
    held_out: Sequence[RowSet],
    refused: RefusedAnswers,
    tokenising: DatasetTokenizer | None,
    context: int | None,
    other_validation: Sequence[RowSet] = (),
) -> list[DataIssue]:
    """Checks all sets, marks the rows that are left out, and gives the problems that were found.

    Only training loses rows to the recipe's limits. A held-out set is scored whole, or refused. `context` is the
    model's context length, which bounds an SFT row. `other_validation` are the validation sets of other phases.
    """
    sets = [*filter(None, [train]), *validation, *held_out]
    if train:
        _drop_shares(train, [*validation, *other_validation, *held_out])
        for each in held_out:
            _drop_overlap(train, each, "training", data.overlap)
        for each in (*validation, *other_validation):
            _drop_overlap(train, each, "training")
    for each in validation:
        _drop_shares(each, held_out)
        for other in held_out:
            _drop_overlap(each, other, "validation")
    for each in sets:
        _note_reading(each, data)
        _note_missing_answers(each, data)
        if tokenising and len(each.kept):
            _measure(each, tokenising)
            _note_lost_parts(each, tokenising)
            if each is train:
                _note_lengths(each, data, context)
        _note_repeats(each, data, is_training=each is train)
        if not each.is_supervised:
            _note_refused_answers(each, refused)
    if train:
        for each in (*validation, *held_out):
            _note_missing_labels(train, each)
    for each in sets:
        _note_emptiness(each)
    return [problem for each in sets for problem in each.problems]


def _drop_shares(rows: RowSet, others: Sequence[RowSet]) -> None:
    """Leaves out the rows that another set's `share` takes. The user asked for that, so it is not reported."""
    for dataset in (dataset for each in others for dataset in each.datasets):
        if dataset.reserved is not None:
            taken = _among(rows, dataset, dataset.reserved)
            rows.held_out += int(taken.sum())
            rows.kept &= ~taken


def _drop_overlap(rows: RowSet, other: RowSet, use: str, action: Action = "drop") -> None:
    """Leaves out the rows that the other set has too (decontamination). `use` is what `rows` are for."""
    shared = np.zeros_like(rows.kept)
    for dataset, kept in other.by_source(other.kept):
        shared |= _among(rows, dataset, dataset.summary.filter(kept))
    outcome = f"Such rows are left out of {use}." if action == "drop" else "To leave them out, set data.overlap=drop."
    rows.note("overlap", shared, ("row overlaps", "rows overlap"), f"with the {other.name} set. {outcome}", action)


def _among(rows: RowSet, other: Dataset, theirs: pa.Table) -> Mask:
    """The rows that have one of those problems, whatever instructions or template stand around it.

    Where either set has a question's problem in the system message, rows with different ones are different problems.
    """
    keys = np.concatenate([theirs[column].to_numpy() for column in OVERLAP_KEYS])
    systems = np.tile(theirs["system_key"].to_numpy(), len(OVERLAP_KEYS))

    def has(dataset: Dataset, own: Numbers, own_systems: Numbers) -> Mask:
        matches = _is_in(own, keys)
        if len(needing := np.concatenate([dataset.keys_needing_system, other.keys_needing_system])):
            both_have_one = (own_systems != 0) & ~_is_in(own, keys[systems == 0])
            return matches & ~(_is_in(own, needing) & both_have_one & ~_is_in(own ^ own_systems, keys ^ systems))
        return matches

    found = np.zeros_like(rows.kept)
    for dataset, part in rows.by_source(found):  # each mask is a view of the whole
        summary = dataset.summary
        for column in OVERLAP_KEYS:
            part |= has(dataset, summary[column].to_numpy(), summary["system_key"].to_numpy())
        of_turns, turn_keys, turn_systems = np.array(dataset.earlier_turns, np.int64).reshape(-1, 3).T
        same = [of_turns[has(dataset, turn_keys, turn_systems)], *dataset.numbers_of(other, theirs["row"].to_numpy())]
        part |= np.isin(summary["row"].to_numpy(), np.concatenate(same))
    return found & rows.kept


def _is_in(own: Numbers, keys: Numbers) -> Mask:
    return pc.is_in(own, pa.array(keys)).to_numpy(zero_copy_only=False)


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
            action, outcome = data.on_broken_rows(dataset.source)
            message, places = f"{subject} broken. {outcome}", tuple(dataset.first_broken)
            rows.problems.append(DataIssue(rows.name, "broken", dataset.broken, action, message, places))
        if dataset.joined:
            message = (
                f"in {dataset.source.path}, the prompt has the question with `{'`, `'.join(dataset.joined)}`. "
                "For another form, give a `prompt_template`, beside `path`."
            )
            rows.remark(message)
        for column in dataset.unused:
            message = (
                f"in {dataset.source.path}, the text in column `{column}` is not used in the prompt. "
                f"If the model needs it, write {{{column}}} in a `prompt_template`, beside `path`."
            )
            rows.problems.append(DataIssue(rows.name, "unused_column", dataset.rows, "keep", message))
        for note in dataset.notes:
            rows.remark(note)


def _note_missing_answers(rows: RowSet, data: Data) -> None:
    """A reward that can do without answers may yet use them. A data source has them in all its rows, or in none."""
    marked = np.zeros_like(rows.kept)
    for dataset, own in rows.by_source(marked):  # each mask is a view of the whole
        summary = dataset.summary
        is_blank = pc.equal(summary["answer"], "")
        if pc.any(is_blank).as_py():
            answered = summary["source"].filter(pc.invert(is_blank)).unique()
            own |= pc.and_(is_blank, pc.is_in(summary["source"], answered)).to_numpy()
    action, outcome = data.on_broken_rows(rows.datasets[0].source)
    message = f"no answer, though others have. If the reward needs none, set `answer_column: none`. {outcome}"
    rows.note("broken", marked & rows.kept, ("row has", "rows have"), message, action)


def _measure(rows: RowSet, tokenising: DatasetTokenizer) -> None:
    columns = ["token_ids", *["response_ids"] * rows.is_supervised]
    tables = (tokens for dataset in rows.datasets for _, tokens in tokenising.of(dataset))
    lengths = np.hstack([[pc.list_value_length(each[name]).to_numpy() for name in columns] for each in tables])
    rows.lengths, rows.response_lengths = lengths[0], lengths[1] if rows.is_supervised else None


def _note_lengths(rows: RowSet, data: Data, context: int | None) -> None:
    def note(too_long: Mask, what: str) -> None:
        message = f"{what}. {_outcome('too_long', data.too_long)}"
        rows.note("too_long", too_long & rows.kept, ("row has", "rows have"), message, data.too_long)

    prompts, responses = rows.lengths, rows.response_lengths
    assert prompts is not None
    note(prompts > data.max_prompt_tokens, f"more than {data.max_prompt_tokens} tokens (`data.max_prompt_tokens`)")
    if responses is not None:
        most = data.max_response_tokens
        note(responses > most, f"a response of more than {most} tokens (`data.max_response_tokens`)")
        if context:
            note(prompts + responses > context, f"more tokens than the model's context of {context}")


def _note_lost_parts(rows: RowSet, tokenising: DatasetTokenizer) -> None:
    if any(each.has_tool_calls for each in rows.datasets) and "tool_calls" not in tokenising.tokenizer.template:
        message = "the model's chat template leaves out the prompts' tool calls. Use a model whose template has them."
        rows.remark(message)
    if any(each.has_thinking for each in rows.datasets) and "reasoning_content" not in tokenising.tokenizer.template:
        message = (
            "the model's chat template leaves out `reasoning_content`, so it is not learnt. "
            "To train on it, put it in the content, between <think> and </think>."
        )
        rows.remark(message)


def _repeated(keys: NDArray[np.int64], among: Mask) -> Mask:
    """The rows whose key an earlier one has."""
    repeated, (indices,) = among.copy(), np.nonzero(among)
    repeated[indices[np.unique(keys[indices], return_index=True)[1]]] = False
    return repeated


def _conflicting(rows: RowSet) -> Mask:
    """In a supervised set, responses in free text can differ and all be right."""
    prompts, among = rows.keys("prompt_key"), rows.kept.copy()

    def disputed() -> Mask:
        with_new_answer = _repeated(prompts, among) & ~_repeated(prompts ^ rows.keys("answer_key"), among)
        return np.isin(prompts, prompts[with_new_answer]) & among

    if rows.is_supervised:
        among = disputed()
        for dataset, own in rows.by_source(among):  # each mask is a view of the whole
            if own.any() and not dataset.labels:
                own[own.copy()] = [not is_free_text(each) for each in dataset.summary["answer"].filter(own).to_pylist()]
    return disputed()


def _note_repeats(rows: RowSet, data: Data, *, is_training: bool) -> None:
    def note(kind: Kind, marked: Mask, subject: tuple[str, str], what: str, key: str, held_out: str) -> None:
        action: Action = getattr(data, key) if is_training else "keep"
        rows.note(kind, marked, subject, f"{what}. {_outcome(key, action) if is_training else held_out}", action)

    prompts, conflicting = rows.keys("prompt_key"), _conflicting(rows)
    what = f"conflicting answers to {counted(len(np.unique(prompts[conflicting])), 'prompt', 'prompts')}"
    subject = ("row gives", "rows give")
    note("conflict", conflicting, subject, what, "conflicts", "All are scored, so fix the wrong ones.")
    among = rows.kept.copy()
    duplicates, subject = _repeated(prompts, among), ("row repeats", "rows repeat")
    note("duplicate", duplicates, subject, "an earlier prompt", "duplicates", "They count as samples of one problem.")
    systems = rows.keys("system_key") * np.concatenate([each.needs_system for each in rows.datasets])
    near = _repeated(rows.keys("wording_key") ^ systems, among) & ~duplicates
    message = "from an earlier one only in case, spaces, punctuation or system text."
    rows.note("near_duplicate", near, ("row differs", "rows differ"), message)


def _note_refused_answers(rows: RowSet, refused: RefusedAnswers) -> None:
    names = [part for each in rows.datasets for part in sources_in(each.summary, each).chunks]
    sources, answers = pa.chunked_array(names, pa.string()), rows.answers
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
        if example:
            rows.note("refused_answer", marked, ("row has", "rows have"), message)
        else:
            message = "no answer, which the reward needs. Remove `answer_column: none`, or use another reward."
            rows.note("refused_answer", marked, ("row has", "rows have"), message, "refuse")


def _note_missing_labels(train: RowSet, rows: RowSet) -> None:
    def plain(label: str) -> str:
        return label.casefold().replace("_", " ").rstrip(".")

    known = set(map(plain, train.labels)) if rows.labels else set()
    if known and (missing := [label for label in rows.labels if plain(label) not in known]):
        marked = pc.is_in(rows.answers, pa.array(missing)).to_numpy() & rows.kept
        names = ", ".join(missing[:_LABELS_SHOWN]) + ", ..." * (len(missing) > _LABELS_SHOWN)
        message = f"a label that no training row has: {names}. Add training rows, or fix its spelling."
        rows.note("missing_label", marked, ("row has", "rows have"), message)


def _note_emptiness(rows: RowSet) -> None:
    if any(each.action == "refuse" for each in rows.problems):
        return
    overlapping = sum(each.rows for each in rows.problems if each.kind == "overlap")
    for dataset, kept in rows.by_source(rows.kept):
        if not kept.any():
            remedy = ". Fix the data, or change the settings named above."
            if overlapping >= len(kept) > 0:
                remedy = ", since a held-out set has them all. Give that set a `share`, such as 0.1, or other rows."
            message = f"no row of {dataset.source.path} is left{remedy}"
            rows.problems.append(DataIssue(rows.name, "empty", dataset.rows, "refuse", message))
