from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from reprise.artifacts.files.model_files import weight_files
from reprise.engines.conversion.directions import to_hugging_face
from tests.flows.records import stage_folder
from tests.released.workspaces import ARCHIVES, BACKENDS, run_on, unpack


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda archive: archive.name)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_stored_checkpoint_gives_the_export_that_its_release_made(archive, backend, tmp_path):
    summary = run_on(unpack(archive, tmp_path), backend).summary()
    (checkpoint,) = stage_folder(summary, "train").glob("checkpoints/step-*")
    (tmp_path / "again").mkdir()
    to_hugging_face(checkpoint, tmp_path / "again", tmp_path / "model")
    folders = tmp_path / "again", Path(summary["model"]), tmp_path / "model"
    again, stored, untrained = (load_file(*weight_files(folder)) for folder in folders)
    torch.testing.assert_close(again, stored, rtol=0, atol=0)
    assert not torch.equal(again["model.norm.weight"], untrained["model.norm.weight"])
