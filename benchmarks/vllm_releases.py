"""Writes the table of flags of the vLLM that `import vllm` finds, for `rollout.raw`."""

from reprise.engines.accelerators import host_accelerator
from reprise.engines.inference.flags import FlagTable, number_of
from reprise.engines.inference.vllm.backend import TABLES

if __name__ == "__main__":
    host_accelerator().prepare_transformers()
    import vllm

    from reprise.engines.inference.vllm.launch import installed_command_line

    path = TABLES / f"{'.'.join(map(str, number_of(vllm.__version__)))}.json"
    path.write_text(FlagTable(flags=installed_command_line()[1]).text())
    print(path)
