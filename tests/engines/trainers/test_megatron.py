"""Real Megatron-core ranks over gloo, against transformers with plain autograd."""

import os
import pickle
import random
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from reprise.artifacts.checkpoints import Probe
from reprise.artifacts.data.tokenizer import Tokenizer
from reprise.artifacts.errors import EngineError
from reprise.artifacts.model_files import side_files, stored_shapes
from reprise.artifacts.recipe.schema import Algorithm, Optimizer, Parallel, Train
from reprise.artifacts.rollouts import Sample, to_table
from reprise.engines.accelerators import find_accelerator
from reprise.engines.models import hugging_face
from reprise.engines.models.probes import require_agreement
from reprise.engines.models.shape import ModelShape
from reprise.engines.trainers.base import TrainerSettings
from reprise.engines.trainers.megatron.export import read_tensors
from tests import reference
from tests.tiny_models import VOCABULARY
from tests.watching import eventually

TEMPERATURE = 0.7
# A large epsilon keeps rounding in tiny gradients from deciding their updates. The norm is low enough to clip.
OPTIMIZER = Optimizer(learning_rate=1e-2, epsilon=1e-3, weight_decay=0.1, max_grad_norm=0.2)
TEXT = list(range(3, 40, 2))


@pytest.fixture(scope="module")
def run_ranks(tmp_path_factory):
    def run(model, calls, precision="float32", budget=2048, average="sequence", **layout):
        folder, parallel = tmp_path_factory.mktemp("ranks"), Parallel(**layout)
        train = Train(optimizer=OPTIMIZER, parallel=parallel, micro_batch_tokens=budget)
        settings = TrainerSettings(model, "cpu", precision, train, Algorithm(loss_average=average), TEMPERATURE, 0, 240)
        (folder / "plan").write_bytes(pickle.dumps((settings, calls)))
        environment = {**os.environ, **find_accelerator("cpu").environment(busy_processes=1024)}
        command = [sys.executable, "-m", "tests.engines.trainers.rank", folder]
        ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(parallel.ranks)]
        try:
            eventually(lambda: any(rank.poll() for rank in ranks) or all(rank.poll() == 0 for rank in ranks))
            assert [rank.poll() for rank in ranks] == [0] * len(ranks)
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
        return torch.load(folder / "results")

    return run


def make_batches(folder, count=3):
    """Uneven lengths, a group with equal rewards, a one-token prompt, and ratios on both sides of the clip."""
    model, source = reference.load(folder), random.Random(0)

    def tokens(length):
        return [source.randrange(VOCABULARY) for _ in range(length)]

    def sample(group, prompt, reward):
        response = tokens(source.randint(1, 14))
        exact = reference.logprobs(model, prompt, response, TEMPERATURE).tolist()
        noisy = [logprob + source.gauss(0, 0.2) for logprob in exact]
        return Sample(group, group, "", "", "", reward, False, prompt, response, noisy, [0] * len(response))

    rewards = [[1, 0, 0, 0], [1, 1, 1, 1], [0, 1, 1, 0], [1, 1, 0, 1]]
    return [
        [
            sample(group, prompt, reward)
            for group, prompt in enumerate(map(tokens, (9, 5, 1, 16)))
            for reward in rewards[group]
        ]
        for _ in range(count)
    ]


def steps(batches):
    return [("step", to_table(batch)) for batch in batches]


def assert_same_update(weights, expected, folder):
    before = load_file(folder / "model.safetensors")
    assert weights.keys() == before.keys()
    for name, start in before.items():
        assert (weights[name] - expected[name]).norm() < 1e-3 * (expected[name] - start).norm(), name


def test_smollm_agrees_with_transformers(run_ranks, smollm):
    tokenizer, model = Tokenizer(smollm), reference.load(smollm)
    (prompt,) = tokenizer.encode([tokenizer.render([{"role": "user", "content": "Why is the sky blue?"}])])
    response = reference.greedy(model, prompt, 32)
    text = prompt + response

    (logprobs, choices), _ = run_ranks(smollm, [("logprobs", text), ("first_choices", text)])

    assert choices[-32:] == response
    assert reference.largest_difference(logprobs, reference.logprobs(model, text[:1], text[1:])) < 1e-3


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {}),
        ("qwen2", {"budget": 20, "average": "token"}),
        ("qwen3", {"data": 2, "budget": 40}),
        ("qwen2", {"tensor": 2}),
        ("llama", {"pipeline": 2, "budget": 30}),
        ("qwen3", {"tensor": 2, "pipeline": 2, "budget": 40}),
    ],
    ids=str,
)
def test_updates_equal_plain_autograd(run_ranks, tiny_models, architecture, options):
    folder = tiny_models / architecture
    batches, model = make_batches(folder), reference.load(folder)
    expected_logprobs = reference.logprobs(model, TEXT[:1], TEXT[1:])
    expected = reference.train(model, batches, OPTIMIZER, TEMPERATURE, by_token=options.get("average") == "token")

    (logprobs, *metrics), weights = run_ranks(folder, [("logprobs", TEXT), *steps(batches)], **options)

    assert reference.largest_difference(logprobs, expected_logprobs) < 1e-4
    for ours, theirs in zip(metrics, expected, strict=True):
        assert theirs["grad_norm"] > OPTIMIZER.max_grad_norm
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-4)
        assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-5)
        assert 0 < ours["clip_share"] < 1
    assert_same_update(weights, model.state_dict(), folder)
    assert metrics[0]["entropy"] == pytest.approx(mean_entropy(folder, batches[0]), rel=1e-4)


@torch.no_grad()
def mean_entropy(folder, batch):
    model = reference.load(folder)
    logits = [
        model(torch.tensor([each.prompt_ids + each.response_ids])).logits[0, len(each.prompt_ids) - 1 : -1]
        for each in batch
        if each.group != 1  # its rewards are equal, so it is not trained on
    ]
    return torch.distributions.Categorical(logits=torch.cat(logits) / TEMPERATURE).entropy().mean().item()


def test_a_batch_with_nothing_to_learn_and_idle_ranks_has_no_gradient(run_ranks, tiny_models):
    equal_rewards = [sample for sample in make_batches(tiny_models / "llama", 1)[0] if sample.group == 1]
    (metrics,), _ = run_ranks(tiny_models / "llama", steps([equal_rewards]), data=2)
    assert metrics["grad_norm"] == 0


def test_bfloat16_stays_close_resumes_exactly_and_exports(run_ranks, tiny_models, tmp_path):
    folder = tiny_models / "qwen3"
    batches = make_batches(folder, 3)
    expected = reference.train(reference.load(folder), batches[:1], OPTIMIZER, TEMPERATURE)
    calls = [*steps(batches[:1]), ("logprobs", TEXT), ("save", tmp_path), *steps(batches[1:])]

    (first, logprobs, *_), unbroken = run_ranks(folder, calls, "bfloat16")
    _, resumed = run_ranks(folder, [("load", tmp_path), *steps(batches[1:])], "bfloat16")

    assert first["grad_norm"] == pytest.approx(expected[0]["grad_norm"], rel=0.1)
    assert all(torch.equal(resumed[name], unbroken[name]) for name in unbroken)
    hugging_face.write_model(read_tensors(tmp_path, ModelShape.read(folder)), folder, tmp_path / "hf", "bfloat16")
    exported = hugging_face.transformers_logprobs(tmp_path / "hf", TEXT)
    assert require_agreement(Probe(token_ids=TEXT, logprobs=logprobs), exported, "bfloat16", "The export") < 0.05


class TestACheckpointOfTwoTensorRanks:
    @pytest.fixture(scope="class")
    def saved(self, run_ranks, tiny_models, tmp_path_factory):
        """Two steps, a save, and two more."""
        folder, checkpoint = tiny_models / "qwen3", tmp_path_factory.mktemp("checkpoint")
        batches = make_batches(folder, 4)
        calls = [*steps(batches[:2]), ("logprobs", TEXT), ("save", checkpoint), *steps(batches[2:])]
        results, weights = run_ranks(folder, calls, tensor=2)
        probe = Probe(token_ids=TEXT, logprobs=results[2])
        return {
            "model": folder,
            "checkpoint": checkpoint,
            "rest": steps(batches[2:]),
            "weights": weights,
            "probe": probe,
        }

    def test_resumes_bit_for_bit(self, run_ranks, saved):
        # Fails if the parameters come to share one step count, as Megatron's own load leaves them.
        _, weights = run_ranks(saved["model"], [("load", saved["checkpoint"]), *saved["rest"]], tensor=2)
        assert all(torch.equal(weights[name], expected) for name, expected in saved["weights"].items())

    def test_resumes_under_another_layout(self, run_ranks, saved):
        _, weights = run_ranks(saved["model"], [("load", saved["checkpoint"]), *saved["rest"]], pipeline=2)
        assert_same_update(weights, saved["weights"], saved["model"])

    def export(self, saved, folder, change=lambda tensors: None):
        tensors = dict(read_tensors(saved["checkpoint"], ModelShape.read(saved["model"])))
        change(tensors)
        hugging_face.write_model(tensors.items(), saved["model"], folder, "float32")
        logprobs = hugging_face.transformers_logprobs(folder, TEXT)
        return require_agreement(saved["probe"], logprobs, "float32", "The export")

    def test_exports_in_shards_without_padding(self, saved, tmp_path, monkeypatch):
        monkeypatch.setattr(hugging_face, "SHARD_BYTES", 100_000)
        assert self.export(saved, tmp_path / "hf") < 1e-5
        assert len(list((tmp_path / "hf").glob("*.safetensors"))) > 1
        assert stored_shapes(tmp_path / "hf") == stored_shapes(saved["model"])
        for file in side_files(saved["model"]):
            assert (tmp_path / "hf" / file.name).read_bytes() == file.read_bytes()

    def test_an_export_with_swapped_tensors_is_caught(self, saved, tmp_path):
        def swap(tensors):
            key, value = (f"model.layers.1.self_attn.{x}_proj.weight" for x in "kv")
            tensors[key], tensors[value] = tensors[value], tensors[key]

        with pytest.raises(EngineError, match="The export does not hold the trainer's weights"):
            self.export(saved, tmp_path / "hf", swap)
