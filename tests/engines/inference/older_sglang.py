"""An accelerator that runs the devices' releases of SGLang on a CPU: slowly, without seeds, and freeing no memory."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec

from reprise.engines.accelerators.cpu.accelerator import Cpu


class MissingKernels(MetaPathFinder, Loader):
    """Whatever is imported from these packages exists, and fails when it is called."""

    def find_spec(self, name, *_):
        # SGLang has a fallback for the one that is no kernel.
        if name.partition(".")[0] == "sgl_kernel" and name != "sgl_kernel.scalar_type":
            return ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        def attribute(name):
            if name.startswith("__"):
                raise AttributeError(name)

            def kernel(*_, **__):
                raise NotImplementedError(f"{module.__name__}.{name}")

            return kernel

        module.__getattr__ = attribute


class OlderSglang(Cpu):
    name = "older-sglang"

    def sglang_flags(self, releases_memory):
        """It overlaps its passes, as on a device."""
        return ["--device=cpu", "--attention-backend=torch_native", "--sleep-on-idle"]

    def sglang_environment(self, ranks):
        # Triton hands out the pages of the cache.
        return {**super().sglang_environment(ranks), "TRITON_INTERPRET": "1"}

    def prepare_sglang(self):
        self.prepare_transformers()
        sys.meta_path.append(MissingKernels())

    def verify_sglang(self):
        pass
