"""Both directions, against real Megatron ranks and transformers: a wrong split and its inverse would cancel out."""

import json
import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import GenerationConfig, PreTrainedTokenizerFast

from reprise.artifacts.errors import EngineError
from reprise.artifacts.files.documents import DamagedError
from reprise.artifacts.files.model_files import INDEX, side_files, weight_files
from reprise.artifacts.formats.checkpoints import Checkpoint
from reprise.artifacts.recipe.sections.train import Parallel
from reprise.engines.conversion.directions import to_hugging_face, to_megatron
from reprise.engines.conversion.proof import fits_in_memory, transformers_logprobs
from reprise.engines.models import hugging_face
from reprise.engines.models.probes import require_agreement
from reprise.engines.trainers.megatron import conversion
from tests import reference
from tests.engines.trainers.batches import TEXT, make_batches
from tests.engines.trainers.layouts import slow
from tests.engines.trainers.ranks import Ranks
from tests.engines.trainers.saving import Saves


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    monkeypatch.setattr(hugging_face, "SHARD_BYTES", 100_000)
    monkeypatch.setattr(conversion, "FILE_BYTES", 100_000)


def tensors_of(folder):
    return {name: tensor for file in weight_files(folder) for name, tensor in load_file(file).items()}


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in tensors_of(folder).items()}
    change(tensors)
    (folder / INDEX).unlink(missing_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def assert_same_bits(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(ours[name].view(torch.uint8), tensor.view(torch.uint8)), name


@pytest.mark.parametrize(
    ("model", "written_for", "loaded_by"),
    [
        ("qwen2", {"tensor": 2, "pipeline": 4}, {"tensor": 2}),
        slow("qwen3", {"tensor": 2}, {"pipeline": 2}),
        ("moe", {"tensor": 2, "expert": 2}, {"tensor": 2, "expert": 2}),
        slow("moe-raw", {"tensor": 2}, {"expert": 4}),
    ],
    ids=str,
)
def test_megatron_loads_a_converted_model_and_the_way_back_is_exact(
    tiny_models, tmp_path, model, written_for, loaded_by
):
    folder, checkpoint, back = tiny_models / model, tmp_path / "megatron", tmp_path / "back"
    to_megatron(folder, checkpoint, Parallel(**written_for))
    with Ranks(folder, **loaded_by) as ranks:
        ranks("load_as_megatron_does", checkpoint)
        logprobs = ranks("logprobs", TEXT)
    assert reference.largest_difference(logprobs, reference.logprobs(reference.load(folder), TEXT[:1], TEXT[1:])) < 1e-4

    to_hugging_face(checkpoint, back)
    assert_same_bits(tensors_of(back), tensors_of(folder))
    assert len(weight_files(back)) > 1 < len(list(checkpoint.glob("*.distcp")))
    assert {"generation_config.json", "tokenizer.json", "chat_template.jinja"} <= {
        each.name for each in side_files(back)
    }
    for file in [folder / "config.json", *side_files(folder)]:
        assert (back / file.name).read_bytes() == file.read_bytes()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_round_trip_keeps_odd_values_a_stored_tied_head_and_every_end_token(tiny_models, tmp_path, dtype):
    def change(tensors):
        tensors |= {name: tensor.to(dtype) for name, tensor in tensors.items()}
        tensors["model.layers.0.self_attn.k_proj.weight"][0, :3] = torch.tensor([-0.0, torch.nan, torch.inf])
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()

    folder = shutil.copytree(tiny_models / "qwen3", tmp_path / "model")
    rewrite(folder, change)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tools.jinja").write_text("tools")
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 3]}')
    to_megatron(folder, tmp_path / "megatron", Parallel(tensor=2))
    to_hugging_face(tmp_path / "megatron", tmp_path / "back")
    assert_same_bits(tensors_of(tmp_path / "back"), tensors_of(folder))
    assert GenerationConfig.from_pretrained(tmp_path / "back").eos_token_id == [1, 3]
    assert (tmp_path / "back/additional_chat_templates/tools.jinja").read_text() == "tools"


def test_a_model_without_a_generation_config_gets_one(tiny_models, tmp_path):
    folder = shutil.copytree(tiny_models / "qwen3", tmp_path / "model", ignore=shutil.ignore_patterns("generation_*"))
    to_megatron(folder, tmp_path / "megatron", Parallel())
    to_hugging_face(tmp_path / "megatron", tmp_path / "back")
    assert GenerationConfig.from_pretrained(tmp_path / "back").eos_token_id == 1


def flip_a_bit(checkpoint, weight):
    """Wherever its first values are stored."""
    values = weight[0, :8].contiguous().view(torch.uint8).numpy().tobytes()
    for file in checkpoint.glob("*.distcp"):
        file.write_bytes(file.read_bytes().replace(values, bytes([values[0] ^ 1]) + values[1:]))


class TestADamagedCheckpoint:
    @pytest.fixture
    def checkpoint(self, tiny_models, tmp_path):
        to_megatron(tiny_models / "moe", tmp_path / "megatron", Parallel(tensor=2))
        return tmp_path / "megatron"

    def refused(self, checkpoint, message):
        with pytest.raises(DamagedError, match=message):
            to_hugging_face(checkpoint, checkpoint.with_name("back"))

    @pytest.mark.parametrize(
        ("chunks", "message"), [(2, r"linear_fc2\.weight\[3\] is missing"), (1, "a part of .* is missing")]
    )
    def test_with_an_expert_missing(self, checkpoint, chunks, message):
        metadata = pickle.loads((checkpoint / ".metadata").read_bytes())
        del metadata.state_dict_metadata["decoder.layers.1.mlp.experts.experts.linear_fc2.weight"].chunks[-chunks:]
        (checkpoint / ".metadata").write_bytes(pickle.dumps(metadata))
        self.refused(checkpoint, message)

    @pytest.mark.parametrize(
        ("changes", "message"),
        [({"num_hidden_layers": 1}, r"layers\.1\..* has no place"), ({"head_dim": 16}, "has shape")],
    )
    def test_with_another_models_config(self, checkpoint, changes, message):
        config = checkpoint / "hugging_face/config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
        self.refused(checkpoint, message)

    def test_with_a_file_cut_short(self, checkpoint):
        (checkpoint / "__1_0.distcp").write_bytes((checkpoint / "__1_0.distcp").read_bytes()[:50_000])
        self.refused(checkpoint, r"cannot be read from __1_0\.distcp")

    def test_with_one_bit_changed(self, checkpoint, tiny_models):
        flip_a_bit(checkpoint, tensors_of(tiny_models / "moe")["model.layers.1.mlp.experts.3.up_proj.weight"])
        self.refused(checkpoint, r"linear_fc1\.weight\[3\] is not what was saved")

    def test_whose_metadata_names_anything_but_torchs_records(self, checkpoint):
        (checkpoint / ".metadata").write_bytes(pickle.dumps(json.dumps))
        self.refused(checkpoint, r"refers to json\.dumps")


def swap_q_and_k(tensors):
    """As if the fused rows began with the keys'."""
    q, k = (f"model.layers.1.self_attn.{x}_proj.weight" for x in "qk")
    rows = torch.cat([tensors[k], tensors[q]]).split([len(tensors[q]), len(tensors[k])])
    tensors[q], tensors[k] = (each.clone() for each in rows)


def drop_an_expert(tensors):
    for part in ("gate", "up", "down"):
        del tensors[f"model.layers.0.mlp.experts.2.{part}_proj.weight"]


def repeat_an_expert(tensors):
    name = "model.layers.0.mlp.experts.{}.down_proj.weight"
    tensors[name.format(2)] = tensors[name.format(1)].clone()


def leave_the_padding(tensors):
    tensors["lm_head.weight"] = torch.nn.functional.pad(tensors["lm_head.weight"], (0, 0, 0, 27))


@pytest.fixture(scope="module", params=[slow("float32"), "bfloat16"])
def trained(request, tiny_models, tmp_path_factory):
    folder = tiny_models / "moe"
    with Ranks(folder, request.param, tensor=2, pipeline=2, expert=2) as ranks:
        ranks.train(make_batches(folder, 2))
        saved = Saves(ranks, folder, tmp_path_factory.mktemp("train"), request.param).save(2)
        return Checkpoint.open(saved), ranks("weights")


class TestATrainedCheckpoint:
    def prove(self, export, state):
        conversion.verify_export(export, state)
        logprobs = transformers_logprobs(export, state.probe.token_ids)
        return require_agreement(state.probe, logprobs, state.precision, "The export")

    def test_exports_what_the_ranks_held(self, trained, tmp_path):
        checkpoint, weights = trained
        precision = checkpoint.state.precision
        to_hugging_face(checkpoint.folder, tmp_path)
        assert_same_bits(tensors_of(tmp_path), weights)
        assert self.prove(tmp_path, checkpoint.state) < {"float32": 1e-5, "bfloat16": 0.05}[precision]
        assert json.loads((tmp_path / "config.json").read_text())["dtype"] == precision
        chat = PreTrainedTokenizerFast.from_pretrained(tmp_path).apply_chat_template(
            [{"role": "user", "content": "say"}]
        )
        assert chat["input_ids"] == [2, 5, 1, 3]

    def test_is_refused_with_one_bit_changed(self, trained, tmp_path):
        checkpoint = shutil.copytree(trained[0].folder, tmp_path / "checkpoint")
        flip_a_bit(checkpoint, trained[1]["model.layers.1.mlp.experts.3.up_proj.weight"])
        with pytest.raises(DamagedError, match=r"linear_fc1\.weight\[3\] is not what was saved"):
            to_hugging_face(checkpoint, tmp_path / "export")

    @pytest.mark.parametrize(
        ("fault", "message"),
        [
            (swap_q_and_k, "their log-probabilities differ"),
            (drop_an_expert, r"experts\.2\.down_proj\.weight is missing"),
            (repeat_an_expert, r"linear_fc2\.weight\[2\] differs"),
            (leave_the_padding, r"lm_head\.weight has shape \(128, 64\), not \(101, 64\)"),
        ],
    )
    def test_a_wrong_export_is_caught(self, trained, tmp_path, fault, message):
        to_hugging_face(trained[0].folder, tmp_path)
        rewrite(tmp_path, fault)
        with pytest.raises(EngineError, match=message):
            self.prove(tmp_path, trained[0].state)


def test_only_a_model_that_fits_is_given_to_transformers():
    assert fits_in_memory(1 << 20)
    assert not fits_in_memory(1 << 50)
