"""What an engine environment holds. Its digest names every build of it."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

from reprise.artifacts.digests import digest_of
from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.schema import Image

_SPECS = Path(__file__).parent / "specs"


@dataclass(frozen=True)
class EnvironmentSpec:
    pythons: tuple[str, ...]
    torch: str
    torch_build: str
    """The name of the wanted build among PyTorch's own."""
    pinned: tuple[str, ...]
    """Installed without their declared dependencies, so the list is complete in itself."""
    imports: tuple[str, ...]
    """Modules that a finished build must be able to import."""
    extra: tuple[str, ...] = ()

    @property
    def digest(self) -> str:
        return digest_of(asdict(self))[:16]


def _cpu() -> EnvironmentSpec:
    return EnvironmentSpec(
        pythons=("3.11", "3.12"),
        torch="torch==2.13.0",
        torch_build="cpu",
        pinned=("sglang==0.5.21", *(_SPECS / "cpu.txt").read_text().splitlines()),
        imports=("ray", "torch", "triton"),
    )


def environment_spec(accelerator: str, image: Image) -> EnvironmentSpec:
    specs = {"cpu": _cpu}
    if accelerator not in specs:
        raise InputError(f"There is no engine environment for `{accelerator}`. Use one of: {', '.join(specs)}.")
    return replace(specs[accelerator](), extra=image.packages)
