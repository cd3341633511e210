"""A conversion outside a run: checks its input here, then has the engine environment do the work."""

import os
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel

from reprise.artifacts.errors import EngineError, InputError
from reprise.artifacts.files.atomic import files_under
from reprise.artifacts.files.disk import amount, describe_room, free_bytes
from reprise.artifacts.files.documents import DamagedError
from reprise.artifacts.files.model_files import locate_weights
from reprise.artifacts.files.tensor_files import TensorType, stored_tensors
from reprise.artifacts.formats import checkpoints
from reprise.artifacts.formats.checkpoints import Checkpoint
from reprise.artifacts.recipe.limits import MOST_DEVICES, require_at_most
from reprise.artifacts.recipe.sections.image import Image
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.artifacts.recipe.sections.train import Parallel
from reprise.artifacts.store.code import store_code
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.accelerators import host_accelerator
from reprise.engines.images.spec import environment_spec
from reprise.engines.images.virtualenv import ensure_environment
from reprise.engines.models.config import read_family_config, require_tensors
from reprise.engines.models.layouts import require_layout
from reprise.engines.system.processes import last_error, last_line, run_to_end
from reprise.engines.trainers.backends import backend_that_wrote

_SECONDS = 24 * 3600


class Converted(BaseModel):
    tensors: int
    bytes: int
    seconds: float
    dir: Path

    def describe(self) -> str:
        return f"Wrote {self.tensors} tensors, {amount(self.bytes)}, in {self.seconds:.1f} s: {self.dir}"


def convert_folder(name: str, target: Path, to: str, ranks: Mapping[str, int]) -> Converted:
    layout, target = _layout(ranks, to), Path(os.path.abspath(target))  # noqa: PTH100 (it drops `..`)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists already. Give a new or empty folder.")
    if os.path.ismount(target.resolve()):
        raise InputError(f"{target} is a mount point, which a finished result cannot replace. Give a folder inside it.")
    source, needed = _checkpoint(name) if to == "hf" else _model(name, layout)
    if free_bytes(target) < needed:
        raise InputError(f"The result does not fit. {describe_room(target, needed)} Make room, or write elsewhere.")

    target = target.resolve()
    draft = target.with_name(f".{target.name}.unfinished-{uuid.uuid4().hex[:8]}")
    try:
        draft.mkdir(parents=True)
        seconds = _in_engine_environment([to, str(source), str(draft), layout.model_dump_json()])
        draft.rename(target)
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}. Give another folder.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)

    tensors = len(stored_tensors(target if to == "hf" else source))
    size = sum(file.stat().st_size for file in files_under(target))
    return Converted(tensors=tensors, bytes=size, seconds=seconds, dir=target)


def _layout(given: Mapping[str, int], to: str) -> Parallel:
    for key, value in given.items():
        if value < 1:
            raise InputError(f"`--{key}` is {value}. Give 1 or more.")
        require_at_most(f"`--{key}`", value, MOST_DEVICES)
        if value > 1 and to == "hf":
            raise InputError(f"`--{key}` is for `--to megatron`. Leave it out: a checkpoint of any layout can be read.")
    return Parallel(**given)


def _model(name: str, layout: Parallel) -> tuple[Path, int]:
    """The folder, and the bytes that its conversion takes."""
    if (Path(name) / checkpoints.FOLDER).is_dir():
        raise InputError(f"{name} is a checkpoint already, which any layout can load. Did you mean `--to hf`?")
    folder = locate_weights(name)
    require_layout(read_family_config(folder), layout, prefix="--")
    return folder, sum(tensor.bytes for tensor in require_tensors(folder).values())


def _checkpoint(name: str) -> tuple[Path, int]:
    folder = Path(name).absolute()
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give a run's `checkpoints/step-N`.")
    try:
        checkpoints.read_origin(folder)
        backend = backend_that_wrote(folder)
        # Without a state, it takes at least the room of the smaller precision.
        precision = Checkpoint.open(folder).state.precision if Checkpoint.was_trained(folder) else "bfloat16"
    except DamagedError as error:
        raise InputError(f"{error} Use another checkpoint.") from None
    return folder, TensorType((backend.parameters_in_export(folder),), precision).bytes


def _in_engine_environment(arguments: list[str]) -> float:
    workspace, accelerator = Workspace.from_environment(), host_accelerator()
    log = workspace.logs / f"convert-{uuid.uuid4().hex[:8]}.log"
    spec = environment_spec(Pool(accelerator=accelerator.name), Image())
    python = ensure_environment(spec, workspace.images, log, print).python
    # Each tensor is new memory, and with huge pages it costs 512 times fewer faults.
    own = {"PYTHONPATH": str(store_code(workspace)), "THP_MEM_ALLOC_ENABLE": "1"}
    variables = {**os.environ, **accelerator.environment(busy_processes=os.cpu_count() or 1), **own}
    code = run_to_end(
        [str(python), "-m", "reprise.engines.conversion.directions", *arguments], log, variables, _SECONDS
    )
    if code == InputError.exit_code:
        raise InputError(last_line(log))
    if code:
        raise EngineError(f"The conversion failed: {last_error(log)}", log)
    seconds = float(last_line(log))
    log.unlink()
    return round(seconds, 2)
