"""Drafts the recipe, in order: columns, phases, reward, held-out sets, token limits, steps, layout, model."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from reprise.artifacts.data.parsing.roles import NoAnswersError
from reprise.artifacts.errors import InputError
from reprise.artifacts.files.chat_template import with_chat_template
from reprise.artifacts.files.model_files import locate_description, locate_model
from reprise.artifacts.recipe.draft import RecipeDraft
from reprise.artifacts.recipe.sections.data import BUILT_IN_PREFIX, Source
from reprise.artifacts.recipe.sections.train import Train
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.models.config import read_model_config
from reprise.engines.rewards.registry import needs_gold
from reprise.engines.trainers.backends import TRAINERS, backend_for
from reprise.flows.init import columns, training, tuning
from reprise.flows.init.hardware import Hardware, find_hardware, put_layout
from reprise.flows.init.held_out import put_held_out, task_name, training_file
from reprise.flows.init.kinds import (
    CODE_REASON,
    DataSample,
    Kind,
    find_kind,
    has_worked_solutions,
    put_brevity,
    put_task,
)

_BUILT_IN = f"{BUILT_IN_PREFIX}word-problems"


def draft_recipe(data: str | None, overrides: Sequence[str], directory: Path) -> RecipeDraft:
    """Each `put_` function writes some keys, and leaves alone those that the user has overridden."""
    draft = RecipeDraft(overrides)
    _put_data(draft, data, directory)
    table = columns.Table(_source(draft, directory))
    if not draft.has("reward.name", "reward.parts") and table.has_tests(_source(draft, directory)):
        draft.put("reward.name", "code", CODE_REASON)
    sample = _read(draft, table, directory)
    kind = find_kind(draft, sample)
    has_solutions = (kind != "code" and has_worked_solutions(sample)) or bool(sample.source.response_template)
    if kind == "math" and not has_solutions and columns.put_solution(draft, sample.source, table):
        sample, has_solutions = DataSample.of(_source(draft, directory)), True
    if not draft.is_fixed("data.train.prompt_column") and not draft.is_fixed("data.train.prompt_template"):
        columns.require_whole_prompt(list(sample.dataset.unused), draft.values["data.train.path"], sample.source, table)
    phases = training.Phases.of(draft, kind in ("math", "code") or not sample.has_answers, has_solutions)
    training.put_algorithms(draft, phases)
    put_task(draft, sample, kind, phases.has_sft, directory)
    draft.put("promote.name", task_name(sample.source), "The model's name in the registry, and for `reprise serve`")
    rows = put_held_out(draft, sample.source, sample.dataset.rows, directory, generates=phases.has_rl)

    hardware = find_hardware(draft, directory)
    # The candidates share a tokenizer, so the smallest stands for all until the lengths are known.
    draft.put("model.path", tuning.HOST_MODEL if hardware.is_host else tuning.DEVICE_MODELS[-1])
    named = draft.recipe(directory, "model.", "data.").model
    folder = with_chat_template(
        locate_description(named.path), named.chat_template, Workspace.from_environment().templates
    )
    _put_trainer(draft, sample, folder, directory)
    row_tokens = training.put_token_limits(draft, sample, kind, folder, hardware.is_host, directory)
    put_brevity(draft, sample, kind)
    training.put_steps(draft, phases, rows, hardware.is_host, directory)
    put_layout(draft, hardware, phases, directory)
    _put_model(draft, hardware, kind, directory)
    model = read_model_config(locate_model(draft.recipe(directory).model.path, config_only=True))
    training.put_learning_rates(draft, phases, model)
    if hardware.is_host and phases.has_sft:
        training.shorten_sft_for_a_cpu(draft, phases, rows, row_tokens, model, directory)
    return draft


def _put_data(draft: RecipeDraft, data: str | None, directory: Path) -> None:
    if draft.has("data.train.0.", "phases."):
        raise InputError(
            "`reprise init` takes one data source, and chooses the phases itself. "
            "Add more sources or phases to the recipe afterwards."
        )
    if path := data or draft.values.get("data.train.path") or training_file(directory):
        return draft.put("data.train.path", path)
    draft.put("data.train.path", f"{_BUILT_IN}/train", "Built-in data, since no data file was found in this folder")
    return draft.put("eval.sets.0.path", f"{_BUILT_IN}/held-out")


def _source(draft: RecipeDraft, directory: Path) -> Source:
    return draft.recipe(directory, "data.").data.sources[0]


def _read(draft: RecipeDraft, table: columns.Table, directory: Path) -> DataSample:
    """Names the columns in the draft where the data layer cannot find them by itself."""
    columns.put_prompt(draft, _source(draft, directory), table)
    source = _source(draft, directory)
    # Options such as reward.labels are valid only once the reward is chosen.
    sections = ("data.", "reward.") if draft.has("reward.name", "reward.parts") else ("data.",)
    try:
        return DataSample.of(source, partial(needs_gold, draft.recipe(directory, *sections).reward))
    except NoAnswersError as error:
        problem, data = str(error).partition(" Name the column")[0], draft.values["data.train.path"]
        raise InputError(f"{problem}\n{columns.to_a_judge(data)}") from None
    except InputError as error:
        if columns.are_named(source) or "_column" not in str(error):
            raise
        if not columns.put_two_columns(draft, table):
            raise columns.unclear_columns(str(error), draft.values["data.train.path"], source, table) from None
    return DataSample.of(_source(draft, directory))


def _put_trainer(draft: RecipeDraft, sample: DataSample, model: Path, directory: Path) -> None:
    """The default back end, unless the model, the data's images or an override such as LoRA needs another."""
    default = TRAINERS[Train().backend]
    of_others = {key for each in TRAINERS.values() if each is not default for key in each.own_keys}
    keys = of_others & draft.recipe(directory).train.model_dump(exclude_defaults=True).keys()
    if sample.dataset.has_images:
        keys.add("freeze_vision")
    if (trainer := backend_for(read_model_config(model), keys)) is not default:
        draft.put("train.backend", trainer.name, f"{default.title} does not support this model, data or settings")


def _put_model(draft: RecipeDraft, hardware: Hardware, kind: Kind, directory: Path) -> None:
    if hardware.is_host or draft.is_fixed("model.path"):
        advice = (
            "For code it is likely too weak, so give a larger one"
            if kind == "code"
            else "Or give a folder or a Hub name"
        )
        return draft.put("model.path", tuning.HOST_MODEL, f"Small enough for a CPU. {advice}")
    for name in tuning.DEVICE_MODELS:
        draft.put("model.path", name, "The largest of its family that these devices can train without LoRA")
        if hardware.fits(draft.recipe(directory)):
            return None
    return draft.put(
        "model.path", tuning.DEVICE_MODELS[-1], "The smallest of its family. `reprise plan` says if it fits"
    )
