"""What only FSDP trains: models without a weight map, and adapters. Each goes all the way to its export."""

import shutil
from functools import partial

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import DeviceMesh

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.atomic import files_under
from reprise.artifacts.files.tensor_files import stored_tensors
from reprise.engines.conversion.directions import to_hugging_face
from reprise.engines.trainers.fsdp.weights import RowShard
from tests import reference
from tests.engines.trainers import papers
from tests.engines.trainers.batches import FSDP, TEXT, make_batches, worst_error
from tests.engines.trainers.layouts import slow
from tests.engines.trainers.ranks import OPTIMIZER, Ranks
from tests.engines.trainers.saving import Saves


def trained_and_exported(folder, batches, scratch, **options):
    """The export has the tensors of the starting model's files, and the values that a generator is sent."""
    with Ranks(folder, **FSDP, **options) as ranks:
        ranks.train(batches)
        checkpoint, sent = Saves(ranks, folder, scratch).save(len(batches)), ranks("weights")
    to_hugging_face(checkpoint, export := scratch / "export")
    written = load_file(next(export.glob("*.safetensors")))
    assert written.keys() == stored_tensors(folder).keys()
    assert all(torch.equal(written[name], sent[name]) for name in sent)
    return checkpoint, export


def assert_moved_alike(export, expected, folder):
    before, ours = (dict(reference.load(each).named_parameters()) for each in (folder, export))
    moves = [{name: (each[name] - before[name]).detach() for name in expected} for each in (ours, expected)]
    error, name = worst_error(*moves)
    print(f"update error {error:.1e}")
    assert error < 1e-3, name


def assert_trains_as_with_plain_autograd(folder, scratch, **options):
    batches, model = make_batches(folder, 2), reference.load(folder)
    reference.train(model, [partial(papers.grpo, batch=batch) for batch in batches], OPTIMIZER)
    _, export = trained_and_exported(folder, batches, scratch, **options)
    assert_moved_alike(
        export, {name: each for name, each in model.named_parameters() if ".visual." not in name}, folder
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3.5", {"context": 2, "recompute": "selective"}),
        slow("qwen3.5-moe", {"expert": 2, "micro_batch_tokens": 60, "recompute": "full"}),
        ("mixtral", {"expert": 2}),
        ("gemma2", {"data": 2, "recompute": "full"}),
        slow("gpt2", {}),
    ],
    ids=str,
)
def test_a_model_without_a_weight_map_trains_as_with_plain_autograd(unmapped_models, tmp_path, name, options):
    assert_trains_as_with_plain_autograd(unmapped_models / name, tmp_path, **options)


def test_linear_attention_carries_no_state_from_one_packed_sequence_to_the_next(unmapped_models):
    folder = unmapped_models / "qwen3.5"
    (batch,), model = make_batches(folder, 1), reference.load(folder)
    alone = torch.cat([papers.scores(model, each) for each in batch])
    with Ranks(folder, role="reference worker", **FSDP) as worker:
        assert reference.largest_difference(worker.score(batch), alone) < 1e-4

    # transformers, given the same row with positions that start anew, does leak. So this test can fail.
    texts = [each.prompt_ids + each.response_ids for each in batch[:2]]
    positions = torch.cat([torch.arange(len(text)) for text in texts])[None]
    packed = model(torch.tensor([texts[0] + texts[1]]), position_ids=positions, use_cache=False).logits
    assert (
        reference.largest_difference(packed[:, len(texts[0]) :].detach(), model(torch.tensor(texts[1:])).logits) > 1e-2
    )


def test_a_tensor_that_transformers_does_not_build_is_exported_as_it_was(unmapped_models, tmp_path):
    folder = shutil.copytree(unmapped_models / "qwen3.5", tmp_path / "model")
    extra = {"mtp.fc.weight": torch.randn(4, 4).bfloat16()}
    save_file(load_file(folder / "model.safetensors") | extra, folder / "model.safetensors")
    _, export = trained_and_exported(folder, [], tmp_path)
    assert torch.equal(load_file(next(export.glob("*.safetensors")))["mtp.fc.weight"], extra["mtp.fc.weight"])


def test_with_two_ranks_each_holds_half(tiny_models):
    folder, held = tiny_models / "llama", []
    for data in (1, 2):
        with Ranks(folder, data=data, **FSDP) as ranks:
            ranks.train(make_batches(folder, 1))
            held.append(ranks("bytes_held"))
    assert held[1] / held[0] == pytest.approx(0.5, abs=0.02)


def test_offloaded_state_is_described_to_a_checkpoint_where_it_lies():
    """torch's own way copies it to the mesh's device, and a resume would fill that copy."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        values, mesh = torch.ones(3, 2), DeviceMesh.from_group(dist.group.WORLD, "meta")
        assert RowShard(None, mesh, values.shape).spread(values).to_local().data_ptr() == values.data_ptr()
    finally:
        dist.destroy_process_group()


class TestAdapters:
    LORA = {"rank": 4, "alpha": 8, "targets": ["q_proj", "down_proj"]}

    def test_training_and_both_exports_agree_with_peft(self, tiny_models, tmp_path):
        from peft import PeftModel

        folder = tiny_models / "qwen3"
        batches, start = make_batches(folder, 3), reference.load(folder)
        options = {"lora": self.LORA, "algorithm": {"kl": {"coefficient": 0.5}}}
        _, untrained = trained_and_exported(folder, [], tmp_path / "before", **options)
        checkpoint, export = trained_and_exported(folder, batches, tmp_path, data=2, recompute="full", **options)

        def loss(model, batch):
            gaps = [papers.scores(model, each) - papers.scores(start, each).detach() for each in batch]
            return papers.grpo(model, batch) - 0.5 * papers.over_sequences([(-gap).exp() + gap - 1 for gap in gaps])

        theirs = PeftModel.from_pretrained(reference.load(folder), untrained / "adapter", is_trainable=True)
        reference.train(theirs, [partial(loss, batch=batch) for batch in batches], OPTIMIZER)
        merged = dict(theirs.merge_and_unload().named_parameters())
        adapted = {name: merged[name] for name in merged if name.split(".")[-2] in self.LORA["targets"]}
        assert_moved_alike(export, adapted, folder)

        loaded = PeftModel.from_pretrained(reference.load(folder), export / "adapter")
        scores = [
            reference.logprobs(each, TEXT[:1], TEXT[1:]).detach() for each in (reference.load(export), loaded, start)
        ]
        assert reference.largest_difference(*scores[:2]) < 1e-4 < 1e-2 < reference.largest_difference(*scores[1:])
        stored = sum(file.stat().st_size for file in files_under(checkpoint) if file.suffix == ".distcp")
        assert stored < (folder / "model.safetensors").stat().st_size / 2

    def test_the_export_refuses_another_starting_model(self, tiny_models, tmp_path):
        folder = shutil.copytree(tiny_models / "qwen3", tmp_path / "model")
        checkpoint, _ = trained_and_exported(folder, [], tmp_path, lora={"rank": 2})
        tensors = load_file(folder / "model.safetensors")
        save_file(tensors | {"model.norm.weight": tensors["model.norm.weight"] + 1}, folder / "model.safetensors")
        with pytest.raises(InputError, match=r"model\.norm\.weight in .* is not what was trained on"):
            to_hugging_face(checkpoint, tmp_path / "again")
        shutil.rmtree(folder)
        with pytest.raises(InputError, match="Put the starting model back"):
            to_hugging_face(checkpoint, tmp_path / "again")
