"""Where the members of a process group meet. Needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rendezvous:
    host: str
    port: int
    size: int
    backend: str

    @property
    def group(self) -> str:
        return f"reprise_weights_{self.host}_{self.port}"
