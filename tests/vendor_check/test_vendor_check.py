import re

import pytest

from tests.vendor_check.definitions import Definitions
from tests.vendor_check.uses import uses_in

VENDOR = {
    "__init__.py": "from .norm import norm\nfrom .layers import *\nfrom ._C.inner import Built",
    "norm.py": "def norm(x, eps=1e-6, *, fused=False): ...",
    "layers.py": "if True:\n    class Linear:\n        def __init__(self, size): ...",
    "_C.cpython-311-x86_64-linux-gnu.so": "",
    "kernels.so": "\0npu::swiglu(Tensor self, int[2] dim=[1, 1], *, bool half=False) -> Tensor\0",
}


@pytest.mark.parametrize(
    ("code", "problem"),
    [
        ("from vendor import norm as n\nn(1, 2, fused=True)", None),
        ("import vendor\nvendor.Linear(size=1).anything, vendor.Built.anything(1), vendor.norm(*more)", None),
        ("import torch\ntorch.ops.npu.swiglu(1, half=True)", None),
        ("def f():\n    from vendor.rope import rope", "vendor.rope.rope is not there"),
        ("import vendor as v\nv.layers.Absent", "vendor.layers.Absent is not there"),
        ("from vendor import norm\nnorm(1, activation=2)", "unexpected keyword argument 'activation'"),
        ("from vendor import Linear\nLinear()", "missing a required argument: 'size'"),
        ("import torch\ntorch.ops.npu.swiglu(1, 2, 3)", "too many positional arguments"),
        ("import torch\ntorch.ops.npu.absent", "operators.absent is not there"),
        ("try:\n    from vendor import absent\nexcept ImportError:\n    pass", None),
        ("if is_hip():\n    from vendor import absent", None),
        ("if not is_hip():\n    from vendor import absent", "vendor.absent is not there"),
        ("from vendor import norm\ndef f(norm):\n    norm(wrong=1)", None),
    ],
)
def test_a_missing_name_or_a_wrong_call_is_found_and_nothing_else(tmp_path, code, problem):
    (folder := tmp_path / "vendor").mkdir()
    for name, text in VENDOR.items():
        (folder / name).write_text(text)
    (file := tmp_path / "user.py").write_text(code)
    definitions = Definitions({"vendor": folder}, [folder / "kernels.so"])
    uses = uses_in(file, "user.py", ["vendor"], re.compile("is_hip"))
    found = [f"{use.name} {each}" for use in uses if (each := definitions.problem(use))]
    assert [problem in each for each in found] == [True] if problem else not found
