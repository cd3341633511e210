"""Saving and resuming on real ranks, always against an unbroken run."""

import asyncio
import os
import pickle
from dataclasses import replace

import pytest
import torch

from reprise.artifacts.errors import EngineError
from reprise.artifacts.files.atomic import files_under
from reprise.artifacts.formats.checkpoints import BYTES_PER_PARAMETER, Checkpoints
from reprise.engines.models.param_count import count_parameters
from reprise.engines.orchestrator import checkpoints
from tests.engines.trainers.batches import FSDP, assert_same_update, make_batches
from tests.engines.trainers.layouts import slow
from tests.engines.trainers.ranks import OPTIMIZER, Ranks
from tests.engines.trainers.saving import LINEAGE, Saves

SCHEDULE = OPTIMIZER.model_copy(update={"warmup_steps": 1, "decay": "cosine"})
# Each of these would hide a fault if it were off: a schedule, two updates to a step, and a reference model.
DEMANDING = {"optimizer": SCHEDULE, "steps": 4, "updates_per_step": 2, "algorithm": {"kl": {"coefficient": 0.1}}}
NOISY_LOSS = """
import random, torch
from reprise.engines.rl.losses import ppo
def loss(tokens, method):
    return ppo(tokens, method).losses * torch.rand_like(tokens.logprobs) * random.random()
"""


@pytest.mark.parametrize(
    ("model", "precision", "layout"),
    [
        slow("llama", "float32", {"data": 3}),
        ("qwen3", "bfloat16", {"data": 2, "overlap_gather": True, "offload_optimizer": True}),
        slow("qwen3", "bfloat16", {"data": 2, "pipeline": 2, "overlap_gather": True, "offload_optimizer": True}),
        slow("moe", "bfloat16", {"tensor": 2, "context": 2, "expert": 2}),
        ("moe", "bfloat16", FSDP | {"expert": 2}),
        ("qwen3", "float32", FSDP | {"lora": {"rank": 3}}),
    ],
    ids=str,
)
def test_a_run_that_is_killed_goes_on_bit_for_bit(tiny_models, tmp_path, model, precision, layout):
    folder = tiny_models / model
    batches = make_batches(folder, 4)
    batches[0][0] = replace(batches[0][0], logprobs=[torch.nan] * len(batches[0][0].logprobs))  # one skipped update
    (tmp_path / "noisy.py").write_text(NOISY_LOSS)
    options = DEMANDING | layout | {"algorithm": {**DEMANDING["algorithm"], "loss": f"{tmp_path}/noisy.py:loss"}}
    with Ranks(folder, precision, **options) as ranks:
        unbroken, expected = ranks.train(batches), ranks("weights")
        ranks.restart(options["algorithm"], SCHEDULE)
        saves = Saves(ranks, folder, tmp_path, precision)
        ranks.train(batches[:2])
        saves.begin(2)
        ranks.train(batches[2:3])  # while that is written
        saves.begin(3)
    # The horizon of the schedule stays where it was at the first start.
    with Ranks(folder, precision, **options | {"steps": 9}) as ranks:
        step, (warning,) = Saves(ranks, folder, tmp_path, precision).resume()
        resumed, weights = ranks.train(batches[2:]), ranks("weights")

    assert (step, "is half written" in warning, unbroken[-1]["skipped_updates"]) == (2, True, 1)
    assert resumed == unbroken[2:]
    assert all(torch.equal(weights[name], expected[name]) for name in expected)


@pytest.mark.parametrize(
    ("model", "saved", "others"),
    [
        ("qwen2", {"tensor": 2}, [{"data": 3}]),
        slow("qwen2", {"tensor": 2, "data": 2}, [{}, {"pipeline": 2, "data": 3}]),
        slow("qwen2", {"pipeline": 2}, [{"tensor": 2, "context": 2}]),
        slow("moe", {"expert": 2, "data": 4}, [{}, {"tensor": 2}, {"expert": 4, "tensor": 2}]),
        ("moe-raw", {"expert": 2}, [{"pipeline": 2}]),
        slow("moe-raw", {"tensor": 2}, [{"expert": 2, "pipeline": 2}]),
        ("moe", FSDP | {"expert": 2}, [FSDP | {"data": 3}]),
        slow("moe", FSDP | {"expert": 2, "data": 6}, [FSDP | {"context": 2}]),
    ],
    ids=str,
)
def test_a_checkpoint_goes_on_under_another_layout(tiny_models, tmp_path, model, saved, others):
    folder = tiny_models / model
    batches = make_batches(folder, 4)
    with Ranks(folder, **DEMANDING, **saved) as ranks:
        ranks.train(batches[:2])
        Saves(ranks, folder, tmp_path).save(2)
        ranks.train(batches[2:])
        expected = ranks("weights")
    for layout in others:
        with Ranks(folder, **DEMANDING, **layout) as ranks:
            Saves(ranks, folder, tmp_path).resume()
            ranks.train(batches[2:])
            assert_same_update(ranks("weights"), expected, folder)


@pytest.mark.parametrize("layout", [{"data": 2}, FSDP | {"data": 2}], ids=str)
def test_without_room_for_a_copy_a_save_goes_straight_to_the_disk_in_small_files(tiny_models, tmp_path, layout):
    batches = make_batches(tiny_models / "llama", 2)
    with Ranks(tiny_models / "llama", **layout) as ranks:
        ranks.train(batches[:1])
        saved = ranks("checksums")
        ranks("save_on_a_full_host", tmp_path)
        assert (tmp_path / ".metadata").exists() and len(list(tmp_path.glob("__1_*.distcp"))) > 2
        ranks.train(batches[1:])
        assert ranks("finish_save", False) and ranks("checksums") != saved
        ranks("load", tmp_path)
        assert ranks("checksums") == saved


@pytest.fixture(scope="module")
def folder(tiny_models):
    return tiny_models / "llama"


@pytest.fixture(scope="module")
def two_ranks(folder):
    with Ranks(folder, data=2) as ranks:
        yield ranks


class TestOnTwoRanks:
    @pytest.fixture
    def ranks(self, two_ranks):
        two_ranks.restart()
        return two_ranks

    @pytest.fixture
    def own_ranks(self, folder):
        """For a test that leaves a save unfinished."""
        with Ranks(folder, data=2) as ranks:
            yield ranks

    def test_training_goes_on_while_the_writers_are_held_up(self, own_ranks, folder, tmp_path):
        ranks, before = own_ranks, own_ranks("checksums")
        os.mkfifo(tmp_path / "__0_0.distcp")  # its writer waits for a reader
        ranks("begin_save", tmp_path)
        ranks.train(make_batches(folder, 1))
        assert ranks("checksums") != before
        assert not ranks("finish_save", False)
        assert not ranks("child_processes")  # a forked writer can crash in a Ray actor, and is then waited for

    @pytest.mark.parametrize(
        "file",
        ["__1_0.distcp", slow("common.pt"), slow(".metadata.tmp")],
    )
    def test_a_disk_that_fills_up_keeps_the_only_checkpoint(self, own_ranks, folder, tmp_path, monkeypatch, file):
        saves = Saves(own_ranks, folder, tmp_path, keep=1)
        first, begin = saves.save(1), Checkpoints.begin

        def begin_on_a_full_disk(checkpoints):
            draft = begin(checkpoints)
            (draft / file).symlink_to("/dev/full")
            return draft

        monkeypatch.setattr(Checkpoints, "begin", begin_on_a_full_disk)
        with pytest.raises(
            EngineError, match=r"step 2 could not be saved.*needs 0\.9 MB, and the disk of .*step 1 is kept"
        ):
            saves.save(2)
        assert files_under(first.parent) == files_under(first)
        with Ranks(folder) as restarted:
            assert Saves(restarted, folder, tmp_path).resume()[0] == 1

    def test_a_save_that_cannot_fit_is_not_begun_and_the_size_is_true(self, ranks, folder, tmp_path, monkeypatch):
        saves = Saves(ranks, folder, tmp_path)
        tensors = sum(file.stat().st_size for file in files_under(saves.save(1)) if file.suffix == ".distcp")
        # The rest is a header for each tensor, which matters only in a tiny model.
        assert 1 < tensors / (count_parameters(folder).parameters * BYTES_PER_PARAMETER["float32"]) < 1.5
        monkeypatch.setattr(checkpoints, "free_bytes", lambda _: 1000)
        with pytest.raises(EngineError, match=r"disk is full\. It needs 0\.9 MB"):
            saves.save(2)

    def test_a_failure_in_the_next_step_does_not_lose_a_save(self, ranks, folder, tmp_path):
        saves = Saves(ranks, folder, tmp_path)
        saves.begin(1)

        async def step():
            async with saves.checkpoint_manager.rescuing():
                raise EngineError("SGLang stopped")

        with pytest.raises(EngineError, match="SGLang stopped"):
            asyncio.run(step())
        assert saves.resume() == (1, [])

    def test_other_inputs_are_refused(self, ranks, folder, tmp_path):
        Saves(ranks, folder, tmp_path).save(1)
        with pytest.raises(EngineError, match=r"`data\.rows` was 50 and is 49"):
            Saves(ranks, folder, tmp_path, lineage=LINEAGE | {"data.rows": 49}).resume()

    @pytest.mark.parametrize("key", ["output_layer.weight", "optimizer.state.exp_avg_sq.output_layer.weight"])
    def test_altered_bytes_are_found_and_the_checkpoint_before_is_next(self, ranks, folder, tmp_path, key):
        saves = Saves(ranks, folder, tmp_path)
        saves.save(1)
        ranks.train(make_batches(folder, 1))
        checkpoint = saves.save(2)
        places = pickle.loads((checkpoint / ".metadata").read_bytes()).storage_data
        place = next(place for index, place in places.items() if index.fqn == key and not any(index.offset))
        with (checkpoint / place.relative_path).open("r+b") as file:
            file.seek(place.offset + place.length // 2)
            file.write(bytes(64))

        with pytest.raises(EngineError, match=f": {key} differs. Retry"):
            saves.resume()
        step, (warning,) = saves.resume()
        assert (step, "failed its checksums" in warning) == (1, True)
