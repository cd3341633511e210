"""Our calls to MindSpeed-MM, which is replaced here. trainers/test_mindspeed_mm.py has its real source."""

import json
import os
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch

from reprise.artifacts.errors import InputError
from reprise.engines.accelerators import find_accelerator
from reprise.engines.accelerators.npu import mindspeed_mm
from reprise.engines.trainers.fsdp.layers import stacks_of


class TransposedExperts(torch.nn.Module):
    num_experts = 3

    def __init__(self):
        super().__init__()
        self.down_proj = torch.nn.Parameter(torch.empty(3, 2, 5, device="meta"))

    def forward(self, states):
        return states @ self.down_proj


@pytest.fixture(autouse=True)
def _unchanged_process():
    with patch.dict(os.environ), patch.dict(sys.modules):
        yield


def build(folder, model_type, precision="bfloat16"):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return find_accelerator("npu").vendors_skeleton(folder, precision)


@pytest.mark.parametrize(("precision", "delta_rule"), [("bfloat16", "triton"), ("float32", "eager")])
def test_the_hub_builds_qwen3_5_and_its_experts_keep_the_layout_of_the_files(tmp_path, precision, delta_rule):
    model = torch.nn.ModuleDict({"layer": torch.nn.ModuleDict({"mlp": torch.nn.Module()})})
    model.layer.mlp.experts, model.tie_weights, hub = TransposedExperts(), MagicMock(), MagicMock()
    hub.build.return_value = model
    modules = {
        "models.modelhub": SimpleNamespace(ModelHub=hub),
        "params.model_args": SimpleNamespace(ModelArguments=dict),
        "params.feature_args": SimpleNamespace(FeatureArguments=dict),
    }
    sys.modules.update({f"mindspeed_mm.fsdp.{name}": each for name, each in modules.items()})
    flags = []
    with patch.object(mindspeed_mm, "import_module", lambda _: flags.append(os.getenv("NON_MEGATRON")) or MagicMock()):
        assert build(tmp_path, "qwen3_5_moe", precision) is model

    arguments, _, training = hub.build.call_args.args
    assert (arguments["model_id"], arguments["gdn_implementation"]) == ("qwen3_5_moe", delta_rule)
    assert (set(flags), training.init_model_with_meta_device, model.training) == ({"true"}, True, False)
    model.tie_weights.assert_called_once_with()

    (stack,) = stacks_of(model)
    assert (stack.down_proj.shape, stack.down_proj.is_meta) == ((3, 5, 2), True)
    stack.down_proj, states = torch.nn.Parameter(torch.randn(3, 5, 2)), torch.randn(4, 2)
    outputs = stack(states, seq_mask=None), torch.einsum("ti,eoi->eto", states, stack.down_proj)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), stack.down_proj) for each in outputs))


def test_without_mindspeed_mm_only_its_models_are_refused(tmp_path):
    sys.modules["mindspeed_mm"] = None
    assert build(tmp_path, "qwen3") is None
    with pytest.raises(InputError, match=r"lack the module `mindspeed_mm.*reprise image build"):
        build(tmp_path, "qwen3_5")
