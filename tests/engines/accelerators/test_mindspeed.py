"""The trainer's own tests on MindSpeed's real layers and patches, with torch_npu's kernels replaced.

MINDSPEED_SOURCE is a checkout of the commit that the Ascend specs pin.
"""

import json
import os
import subprocess

import pytest
from uv import find_uv_bin

from reprise.engines.images.sources import uv_environment
from tests.engine_pytest import ROOT, engine_python, engine_variables, tool_folders


@pytest.mark.slow
@pytest.mark.skipif("MINDSPEED_SOURCE" not in os.environ, reason="needs a checkout of MindSpeed in MINDSPEED_SOURCE")
def test_every_layout_and_checkpoint_holds_on_mindspeeds_layers(tmp_path):
    install = [find_uv_bin(), "pip", "install", "--python", engine_python(), "--target", tmp_path, "--no-deps", "scipy"]
    subprocess.run(install, check=True, env=uv_environment(os.environ))
    variables = engine_variables(*tool_folders(), tmp_path, os.environ["MINDSPEED_SOURCE"])
    tests = [f"tests/engines/trainers/test_{name}.py" for name in ("layouts", "checkpoints", "placement")]
    variables["MINDSPEED_SETTINGS"] = json.dumps({"bias_activation_fusion": True, "moe_grouped_gemm": True})
    assert subprocess.run([engine_python(), "-m", "pytest", *tests], cwd=ROOT, env=variables).returncode == 0
