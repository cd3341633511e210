"""A first recipe for the user's data and this machine's devices."""

import re
from collections.abc import Sequence
from pathlib import Path

from reprise.artifacts.data.datasets import Dataset, read_dataset
from reprise.artifacts.errors import InputError
from reprise.artifacts.model_files import locate_model
from reprise.artifacts.recipe.anchoring import anchor_data
from reprise.artifacts.recipe.data import format_of
from reprise.artifacts.recipe.draft import Draft
from reprise.artifacts.recipe.evaluation import EvalSet
from reprise.engines.accelerators import accelerator_names, find_accelerator, host_accelerator
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.accelerators.vendor_tools import ToolError, VisibilityError
from reprise.engines.models.shape import ModelShape, read_outline
from reprise.flows.recipe_files import SHIPPED, read_recipe

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BUILT_IN = "builtin:word-problems"
_ROWS_READ = 10_000
_MOST_HELD_OUT = 500
_PROMPTS, _SAMPLES = 8, 8
_HELD_OUT_NAME = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])", re.IGNORECASE)
_TRAIN_NAME = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
_WORDS = re.compile(r"(?<![\\a-zA-Z])[^\W\d_]{3,}")


def starter(data: str | None, overrides: Sequence[str], directory: Path) -> Draft:
    draft = Draft(overrides)
    draft.put("model.path", _MODEL, "A folder, or a name on the hub")
    if path := data or draft.values.get("data.train.path") or _training_file(directory):
        draft.put("data.train.path", path)
    else:
        draft.put(
            "data.train.path", f"{_BUILT_IN}/train", "No data was found. Yours needs a prompt and an answer in each row"
        )
        draft.put("eval.sets.0.path", f"{_BUILT_IN}/held-out")
    recipe = draft.recipe(directory)
    start = read_dataset(recipe.data.sources[0].model_copy(update={"limit": _ROWS_READ}))
    _put_held_out(draft, start, directory)
    _put_reward(draft, start.summary["answer"].to_pylist())
    is_mapped = isinstance(read_outline(locate_model(recipe.model.path, config_only=True)), ModelShape)
    if start.has_images or not is_mapped:
        draft.put("train.backend", "fsdp", "It trains any model that transformers has")
    draft.put("train.steps", 50, "Each step trains on `prompts` times `samples` answers")
    draft.put("train.optimizer.learning_rate", "1.0e-5", "For a model of several billion parameters, try 1.0e-6")
    draft.put("rollout.prompts", _PROMPTS)
    draft.put("rollout.samples", _SAMPLES, "Answers to each prompt, which are compared")
    draft.put("rollout.max_new_tokens", 256, "A model that thinks first needs thousands")
    if read_recipe(str(SHIPPED / "parts" / "site-only.yaml"), [], directory).pool.kind == "local":
        _put_devices(draft)
    return draft


def _data_files(folder: Path) -> list[Path]:
    return sorted(each for each in folder.glob("*") if format_of(each.name) and each.is_file())


def _training_file(directory: Path) -> str | None:
    files = [each.name for each in _data_files(directory) if not _HELD_OUT_NAME.search(each.name)]
    files = [name for name in files if _TRAIN_NAME.search(name)] or files
    if files[1:]:
        raise InputError(f"{', '.join(files[:5])} could each be the data. Name one: reprise init {files[0]}")
    return next(iter(files), None)


def _put_held_out(draft: Draft, start: Dataset, directory: Path) -> None:
    source = start.source
    if "eval.sets.0.path" in draft.values:
        return
    same = {"config", "revision", "prompt_column", "prompt_template", "answer_column", "image_column", "templated"}
    shared = source.model_dump(include=same, exclude_defaults=True)
    for key, value in shared.items():
        draft.put(f"eval.sets.0.{key}", value)
    written = str(draft.values["data.train.path"])
    if source.is_one_file:
        own = Path(source.path)
        beside = [
            each
            for each in _data_files(own.parent)
            if _HELD_OUT_NAME.sub("", each.name) == _TRAIN_NAME.sub("", own.name)
        ]
        if beside := [each for each in beside if each != own]:
            return draft.put("eval.sets.0.path", str(Path(written).with_name(beside[0].name)), "Never trained on")
    elif _has_test_split(EvalSet(path=anchor_data(written, directory), limit=1, **shared), start):
        return draft.put("eval.sets.0.path", written, "Its test split")
    if start.rows < 2:
        raise InputError(f"{source.path} has too few rows to hold some out. Add rows, or give a set with --eval.")
    draft.put("eval.sets.0.path", written, "Its first rows. A set of its own is better, if the data is sorted")
    if (not source.is_one_file and Path(source.path).is_dir()) or source.path.startswith("hf:"):
        draft.put("eval.sets.0.split", source.split or "train")
    draft.put("eval.sets.0.limit", min(_MOST_HELD_OUT, max(1, start.rows // 10)))
    draft.put("data.overlap", "drop", "Keeps the rows of `eval.sets` out of training")
    return None


def _has_test_split(held_out: EvalSet, start: Dataset) -> bool:
    """A glob, or a folder without splits, gives the same rows for either use."""
    try:
        return read_dataset(held_out).place(0) != start.place(0)
    except (InputError, ValueError):
        return False


def _put_reward(draft: Draft, answers: list[str]) -> None:
    if any(key.startswith("reward.") for key in draft.values):
        return
    if all(re.fullmatch(r"\(?[A-J]\)?", each.strip()) for each in answers):
        draft.put("reward.name", "multiple_choice", "The answers are letters")
    elif 2 * sum(bool(_WORDS.search(each)) for each in answers) < len(answers):
        draft.put("reward.name", "math", "The answers are numbers or formulas")
    else:
        draft.put("reward.name", "exact", "The answers are text. A function of yours may suit better: file.py:function")


def _put_devices(draft: Draft) -> None:
    host = host_accelerator()
    chosen = draft.values.get("pool.accelerator")
    for name in [chosen] if chosen else accelerator_names():
        accelerator = find_accelerator(name)
        try:
            devices = [] if name == host.name else accelerator.detect()
        except (ToolError, VisibilityError) as error:
            raise InputError(f"{error}\nSee `reprise doctor`, or add pool.accelerator={host.name}.") from None
        except InputError:
            continue
        if devices:
            draft.put("pool.accelerator", name, f"{len(devices)} x {devices[0].name}")
            if devices[0].model:
                draft.put("pool.device", devices[0].model)
            return _share_out(draft, accelerator, len(devices))
    return draft.put("pool.accelerator", host.name, "No other device was found")


def _share_out(draft: Draft, accelerator: Accelerator, devices: int) -> None:
    if any(
        key.startswith(("train.parallel.", "placement.", "rollout.replicas", "rollout.tensor")) for key in draft.values
    ):
        return
    if devices == 1:
        draft.put("placement.colocate", True, "Training and generating take turns on the one device")
        if not accelerator.shared_device_backend:
            draft.put("rollout.sync", "disk")
        return
    answers = draft.values.get("rollout.prompts", _PROMPTS) * draft.values.get("rollout.samples", _SAMPLES)
    copies = max(each for each in range(1, devices // 2 + 1) if answers % each == 0)
    draft.put("train.parallel.data", copies, "Devices that train")
    draft.put("rollout.replicas", devices - copies, "Devices that generate")
