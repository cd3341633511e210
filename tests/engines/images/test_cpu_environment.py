"""Users' rewards and tools run in the engine environment, with none of Reprise's adaptors."""

import subprocess

from tests.engine_pytest import engine_python

PROGRAM = """import torch
from transformers import AutoModelForCausalLM, AutoProcessor, pipeline
from torchvision.transforms.v2.functional import resize
model = AutoModelForCausalLM.from_pretrained(".")
print(model(torch.tensor([[1, 2]])).logits.shape[1], *resize(torch.ones(3, 8, 8), [4, 4]).shape)
"""


def test_a_plain_program_loads_a_model_of_transformers(tiny_models):
    said = subprocess.check_output([engine_python(), "-I", "-c", PROGRAM], cwd=tiny_models / "llama", text=True)
    assert said.split() == ["2", "3", "4", "4"]
