"""The order of the choices: columns, kind of task, held-out sets, phases, lengths, layout and model."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from reprise.artifacts.data.parsing.roles import NoAnswersError
from reprise.artifacts.errors import InputError
from reprise.artifacts.files.model_files import locate_description, locate_model
from reprise.artifacts.recipe.data import BUILT_IN_PREFIX, Source
from reprise.artifacts.recipe.draft import Draft
from reprise.engines.models.config import ModelShape, read_model_config
from reprise.engines.rewards.golds import needs_gold
from reprise.flows.init import columns, held_out, training, tuning
from reprise.flows.init.hardware import Hardware, find_hardware, put_layout
from reprise.flows.init.held_out import put_held_out
from reprise.flows.init.kinds import Sample, find_kind, has_working, put_brevity, put_task
from reprise.flows.init.training import put_lengths

_BUILT_IN = f"{BUILT_IN_PREFIX}word-problems"


def starter(data: str | None, overrides: Sequence[str], directory: Path) -> Draft:
    draft = Draft(overrides)
    _put_data(draft, data, directory)
    table = columns.Table(_source(draft, directory))
    sample = _read(draft, table, directory)
    kind = find_kind(draft, sample)
    is_worked = has_working(sample) or bool(sample.source.response_template)
    if kind == "math" and not is_worked and columns.put_solution(draft, sample.source, table):
        sample, is_worked = Sample.of(_source(draft, directory)), True
    if not draft.is_fixed("data.train.prompt_column") and not draft.is_fixed("data.train.prompt_template"):
        columns.require_whole_prompt(list(sample.dataset.unused), draft.values["data.train.path"], sample.source, table)
    course = training.Course.of(draft, kind == "math" or not sample.has_answers, is_worked)
    put_task(draft, sample, kind, course.has_sft)
    draft.put("promote.name", held_out.task_name(sample.source), "In the registry, and for `reprise serve`")
    rows = put_held_out(draft, sample.source, sample.dataset.rows, directory, generates=course.has_rl)

    hardware = find_hardware(draft, directory)
    # The candidates share a tokenizer, so the smallest stands for all until the lengths are known.
    draft.put("model.path", tuning.HOST_MODEL if hardware.is_host else tuning.DEVICE_MODELS[-1])
    folder = locate_description(draft.recipe(directory, "model.", "data.").model.path)
    if (
        sample.dataset.has_images
        or not isinstance(read_model_config(folder), ModelShape)
        or draft.has("train.lora.rank")
    ):
        draft.put("train.backend", "fsdp", "It trains adapters, and any model that transformers has")
    tokens = put_lengths(draft, sample, kind, folder, hardware.is_host)
    put_brevity(draft, sample, kind)
    training.put_course(draft, course, rows, hardware.is_host)
    put_layout(draft, hardware, course.sft_keys, course.has_rl)
    _put_model(draft, hardware, directory)
    model = read_model_config(locate_model(draft.recipe(directory).model.path, config_only=True))
    training.put_rates(draft, course, model)
    if hardware.is_host:
        training.put_host_budget(draft, course, rows * tokens, model)
        training.put_host_validation(draft, course, rows)
    return draft


def _put_data(draft: Draft, data: str | None, directory: Path) -> None:
    if draft.has("data.train.0.", "phases."):
        raise InputError("`init` starts from one source, and chooses the phases. Add others to the recipe afterwards.")
    if path := data or draft.values.get("data.train.path") or held_out.training_file(directory):
        return draft.put("data.train.path", path)
    draft.put(
        "data.train.path", f"{_BUILT_IN}/train", "No data was found. Yours needs a prompt and an answer in each row"
    )
    return draft.put("eval.sets.0.path", f"{_BUILT_IN}/held-out")


def _source(draft: Draft, directory: Path) -> Source:
    return draft.recipe(directory, "data.").data.sources[0]


def _read(draft: Draft, table: columns.Table, directory: Path) -> Sample:
    columns.put_prompt(draft, _source(draft, directory), table)
    source = _source(draft, directory)
    try:
        return Sample.of(source, partial(needs_gold, draft.recipe(directory, "data.", "reward.").reward))
    except NoAnswersError as error:
        raise InputError(f"{error} Name that here, as in reward.name=mine.py:score.") from None
    except InputError as error:
        if columns.are_named(source) or "_column" not in str(error):
            raise
        if not columns.put_two_columns(draft, table):
            raise columns.unclear_columns(str(error), draft.values["data.train.path"], source, table) from None
    return Sample.of(_source(draft, directory))


def _put_model(draft: Draft, hardware: Hardware, directory: Path) -> None:
    if hardware.is_host or draft.is_fixed("model.path"):
        return draft.put("model.path", tuning.HOST_MODEL, "Small enough for a CPU. Or a folder, or a name on the hub")
    for name in tuning.DEVICE_MODELS:
        draft.put("model.path", name, "The largest of its kind that these devices can train in full")
        if hardware.fits(draft.recipe(directory)):
            return None
    return draft.put("model.path", tuning.DEVICE_MODELS[-1], "The smallest of its kind. `reprise plan` says if it fits")
