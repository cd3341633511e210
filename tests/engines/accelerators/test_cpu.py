import pytest

from reprise.engines.accelerators.cpu.accelerator import Cpu


@pytest.mark.parametrize(
    ("flags", "precision"),
    [("sse2 avx2 f16c", "float32"), ("avx2 avx512f", "float32"), ("avx512_bf16", "bfloat16"), ("amx_bf16", "bfloat16")],
)
def test_bfloat16_is_chosen_only_with_instructions_for_it(tmp_path, flags, precision):
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nflags\t\t: fpu {flags}\n")
    assert Cpu(tmp_path / "cpuinfo").fastest_precision() == precision
