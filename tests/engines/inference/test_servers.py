"""Real servers of both back ends against transformers: with a tiny random model and, in the slow tests, SmolLM2."""

import asyncio
import math
import os
import pickle
import random
import socket
import subprocess
import sys
from contextlib import nullcontext
from datetime import timedelta

import httpx
import psutil
import pytest
import torch
import transformers

from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.errors import EngineError
from reprise.engines.inference import process
from reprise.engines.inference.backends import GENERATORS
from reprise.engines.inference.base import GeneratorSettings, Sampling
from reprise.engines.inference.stop_strings import StopStrings
from reprise.engines.models.flops import Work
from reprise.engines.serving.host import HostSettings
from reprise.engines.system.concurrency import together
from tests import reference
from tests import tiny_models as tiny
from tests.engines.inference.serving import serving
from tests.engines.sync.one_rank import OneRank
from tests.vllm_builds import server_variables
from tests.watching import descendants, eventually, listening_addresses, with_command

TIMEOUT = timedelta(seconds=240)
QUESTIONS = ["Why is the sky blue?", "Hi!", "Tell a long story about a lighthouse keeper, her cat and a storm."]
RAW = {
    "sglang": {
        "max_prefill_tokens": "3k",
        "log-level-http": "error",
        "gc-threshold": ("800", "12"),
        "enable-mixed-chunk": "false",
    },
    "vllm": {"block_size": "64", "max-num-batched-tokens": "1k"},
}
SCHEDULERS = {"sglang": "sglang::scheduler", "vllm": "VLLM::EngineCore"}
# Without an end-of-text token, at which SGLang would stop whatever the request says.
TINY = tiny.SHAPE | {"eos_token_id": None, "head_dim": 32, "max_position_embeddings": 512}


def settings_for(model, folder, **more):
    return GeneratorSettings(model, "cpu", "float32", 504, 4096, 1, TIMEOUT.seconds, folder / "server.log", **more)


async def group(generator, prompt, sampling, seeds):
    if len(seeds) > 1:
        await generator.prefill(prompt)
    return await asyncio.gather(*(generator.complete(prompt, sampling, seed) for seed in seeds))


@pytest.fixture(scope="module")
def wait():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture(scope="module")
def tiny_llama(tmp_path_factory):
    tiny.save_all(folder := tmp_path_factory.mktemp("tiny"), {"llama": transformers.LlamaConfig(**TINY)})
    return folder / "llama"


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((backend, model), id=f"{backend}-{model}", marks=marks)
        for model, marks in [("tiny_llama", ()), ("smollm", pytest.mark.slow)]
        for backend in GENERATORS
    ],
)
def generator(request, tmp_path_factory):
    """The tests that change its weights put the model's own back."""
    (backend, model), logs = request.param, tmp_path_factory.mktemp("server")
    folder = request.getfixturevalue(model)
    with serving(settings_for(folder, logs, releases_memory=True, raw=RAW[backend], backend=backend)) as ready:
        yield ready()


@pytest.fixture(scope="module")
def backend(generator):
    return generator._settings.backend


@pytest.fixture(scope="module")
def folder(generator):
    return generator._settings.model


@pytest.fixture(scope="module")
def model(folder):
    return reference.load(folder)


@pytest.fixture(scope="module")
def is_tiny(model):
    return model.config.vocab_size == tiny.VOCABULARY


@pytest.fixture(scope="module")
def long(is_tiny):
    """A response of this length takes long enough for an update to interrupt it."""
    return 360 if is_tiny else 48


@pytest.fixture(scope="module")
def prompts(folder, is_tiny):
    if is_tiny:
        return [random_prompt(length) for length in (12, 3, 30)]
    tokenizer = Tokenizer(folder)
    return tokenizer.encode([tokenizer.render([{"role": "user", "content": text}]) for text in QUESTIONS])


def random_prompt(length, seed=0):
    """Its first token is its own, so it shares nothing in the prefix cache with a prompt of another length or seed."""
    return [6 + (length + seed) % 95, *random.Random(f"{length} {seed}").choices(range(6, 101), k=length - 1)]


def error_of(completion, model, prompt, temperature=1.0, start=0):
    expected = reference.logprobs(model, prompt, completion.token_ids, temperature)
    return reference.largest_difference(completion.logprobs[start:], expected[start:])


def test_greedy_responses_of_an_uneven_batch_equal_transformers(wait, generator, model, prompts):
    endless = [reference.greedy(model, prompt, 24) for prompt in prompts]
    stop_ids = (2, next(token for token in endless[0] if token not in endless[2]))
    completions = wait(together(generator.complete(prompt, Sampling(24, 0, stop_ids), 0) for prompt in prompts * 2))
    for prompt, tokens, completion in zip(prompts * 2, endless * 2, completions, strict=True):
        end = next((place + 1 for place, token in enumerate(tokens) if token in stop_ids), None)
        assert (list(completion.token_ids), completion.cut_off) == (tokens[:end], end is None)
        assert error_of(completion, model, prompt) < 1e-3
    assert {completion.cut_off for completion in completions} == {True, False}


def test_a_stop_string_ends_a_response_early(wait, generator, model, prompts, folder):
    tokenizer, sampling = Tokenizer(folder), Sampling(140, 0, ())
    expected = reference.greedy(model, prompts[2], 35)
    whole = tokenizer.decode(expected)
    stop = tokenizer.decode(expected[10:])[1:]  # it spans three requests
    generator.take_work()
    completion, text = wait(StopStrings([stop], tokenizer).complete(generator.complete, prompts[2], sampling, 0))
    assert (list(completion.token_ids), text + stop, completion.cut_off) == (expected, whole, False)
    assert error_of(completion, model, prompts[2]) < 1e-3 and generator.take_work().logits < 60


def test_sampled_logprobs_are_at_the_sampling_temperature(wait, generator, model, prompts):
    for completion in wait(group(generator, prompts[0], Sampling(12, 0.6, (2,)), range(6))):
        assert error_of(completion, model, prompts[0], temperature=0.6) < 1e-3


@pytest.mark.parametrize("cut", [{"top_k": 3}, {"top_p": 0.5}], ids=str)
def test_a_cut_narrows_the_choice_and_leaves_the_logprobs_whole(wait, generator, model, prompts, cut):
    completions = wait(group(generator, prompts[2], Sampling(12, 1.3, (2,), **cut), range(6)))
    assert len({tuple(completion.token_ids) for completion in completions}) > 1
    for completion in completions:
        assert error_of(completion, model, prompts[2], temperature=1.3) < 1e-3
        probabilities = reference.distributions(model, prompts[2], completion.token_ids, 1.3).probs
        likelier = probabilities > probabilities.gather(1, torch.tensor([*completion.token_ids])[:, None])
        assert likelier.sum(1).max() < cut.get("top_k", math.inf)
        assert (probabilities * likelier).sum(1).max() < cut.get("top_p", 1) + 1e-3


def test_scores_a_given_text(wait, generator, model, prompts):
    expected = reference.logprobs(model, prompts[0][:1], prompts[0][1:])
    for _ in range(2):  # the second time, the text is in the cache
        assert reference.largest_difference(wait(generator.logprobs(prompts[0])), expected) < 1e-3


def test_a_seed_fixes_its_response_whatever_shares_the_batch(wait, generator, prompts):
    shared = wait(group(generator, prompts[2], Sampling(8, 1.5, (2,)), [5, 6, 7]))
    (alone,) = wait(group(generator, prompts[2], Sampling(8, 1.5, (2,)), [6]))
    assert alone.token_ids == shared[1].token_ids
    assert len({tuple(completion.token_ids) for completion in shared}) == 3


def test_a_seed_fixes_its_response_when_its_prompt_is_read_in_pieces(wait, generator):
    """Together, the prompts are more than vLLM reads in one pass. It samples after each piece, and drops the token."""
    prompts, sampling = [random_prompt(170, seed) for seed in range(9)], Sampling(2, 2.0, ())
    shared = wait(together(generator.complete(prompt, sampling, 5) for prompt in prompts))
    alone = [wait(generator.complete(prompt, sampling, 5)) for prompt in prompts]
    assert [each.token_ids for each in shared] == [each.token_ids for each in alone]


def test_the_rest_of_a_response_does_not_get_the_noise_of_its_start(wait, generator):
    """At this temperature, the same noise would often pick the same token."""
    prompt, sampling = [1, 50, 60], Sampling(1, 2.0, ())

    async def repeats(seed):
        first = await generator.complete(prompt, sampling, seed)
        return (await generator.complete([*prompt, *first.token_ids], sampling, seed)).token_ids == first.token_ids

    assert sum(wait(together(map(repeats, range(16))))) <= 1


def test_a_group_reads_its_prompt_once(wait, generator, backend):
    generator.take_work()
    wait(group(generator, random_prompt(97), Sampling(2, 1.0, ()), range(4)))
    # SGLang reads it ahead, and each response then its last token. vLLM shares the whole blocks of 64.
    passes = [(0, 97), *[(96, 98)] * 4] if backend == "sglang" else [(0, 98), *[(64, 98)] * 3]
    positions = [position for start, end in passes for position in range(start + 1, end + 1)]
    assert generator.take_work() == Work(tokens=len(positions), pairs=sum(positions), logits=4 * 2)


def test_a_group_that_an_update_interrupts_reads_its_prompt_once_more(wait, generator, folder, model, long):
    prompt = random_prompt(129)

    async def update_while_generating():
        running = asyncio.create_task(group(generator, prompt, Sampling(long, 1.0, ()), range(4)))
        await group(generator, prompt, Sampling(3, 0, ()), [0, 1])
        await generator.begin_update()
        await generator.load(folder, version=0)
        generator.take_work()
        await generator.end_update()
        return await running

    completions = wait(update_while_generating())
    assert 129 < generator.take_work().tokens <= 129 + 4 * long
    assert max(error_of(each, model, prompt) for each in completions) < 1e-3


def test_an_update_over_gloo_reaches_running_and_later_requests(
    wait, generator, folder, model, prompts, long, tmp_path
):
    """Keys and values of the old weights must be gone, from running requests and from the prefix cache."""
    updated, prompt = reference.load(folder), prompts[2]
    changed = {
        name: tensor.data for name, tensor in updated.named_parameters() if "layers.1." in name or "embed" in name
    }
    torch.manual_seed(0)
    for tensor in changed.values():
        tensor += 0.1 * tensor.std() * torch.randn_like(tensor)
    trainer = OneRank(changed, tmp_path)

    async def update_while_generating():
        await trainer.connect(generator, 1)
        running = asyncio.create_task(group(generator, prompt, Sampling(long, 0, ()), [0]))
        await group(generator, prompt, Sampling(4, 0, ()), [0])
        await generator.begin_update()
        await trainer.send(generator, version=1)
        await generator.end_update()
        return [*await running, *await group(generator, prompt, Sampling(8, 1.0, ()), range(6))]

    try:
        interrupted, *later = wait(update_while_generating())
        assert listening_addresses([psutil.Process(), *descendants()]) == {"127.0.0.1"}
    finally:
        wait(generator.load(folder, version=0))
        trainer.close()

    switch = interrupted.versions.index(1)
    assert switch > 0
    assert list(interrupted.versions) == [0] * switch + [1] * (long - switch)
    old = reference.logprobs(model, prompt, interrupted.token_ids[:switch])
    assert reference.largest_difference(interrupted.logprobs[:switch], old) < 1e-3
    assert error_of(interrupted, updated, prompt, start=switch) < 1e-3
    for completion in later:
        assert set(completion.versions) == {1}
        assert error_of(completion, updated, prompt) < 1e-3 < error_of(completion, model, prompt)
    (restored,) = wait(group(generator, prompt, Sampling(8, 0, ()), [0]))
    assert error_of(restored, model, prompt) < 1e-3


def test_released_memory_is_free_and_a_response_goes_on_after_an_update_from_disk(
    wait, backend, generator, folder, model, prompts, long, is_tiny
):
    (scheduler,) = with_command(SCHEDULERS[backend])

    async def release_while_generating():
        running = asyncio.create_task(generator.complete(prompts[2], Sampling(long, 0, ()), 0))
        await generator.complete(prompts[2], Sampling(4, 0, ()), 0)
        held = scheduler.memory_info().rss
        await generator.release_memory()
        await generator.ping()
        freed = held - scheduler.memory_info().rss
        await generator.begin_update()
        await generator.load(folder, version=7)
        await generator.end_update()
        return await running, freed

    try:
        completion, freed = wait(release_while_generating())
    finally:
        wait(generator.load(folder, version=0))
    # A tiny model's weights are less than a process's memory varies by.
    assert backend == "vllm" or is_tiny or freed > 0.95 * 4 * model.num_parameters()
    assert (completion.versions[0], completion.versions[-1], len(completion.versions)) == (0, 7, long)
    assert error_of(completion, model, prompts[2]) < 1e-3


def test_every_route_demands_the_key_which_is_in_no_command_line_or_log(wait, backend, generator):
    url, key = str(generator._http.base_url).rstrip("/"), generator._settings.key
    if backend == "sglang":
        paths = wait(generator._request("GET", "/openapi.json")).json()["paths"]
        routes = [(method, path) for path, methods in paths.items() for method in methods]
        assert {("get", "/health_generate"), ("post", "/update_weights_from_disk")} < set(routes)
    else:
        names = ("generate", "abort", "ping", "pause", "resume", "sleep", "wake", "ranks")
        routes = [("post", f"/{name}") for name in names]
    with httpx.Client(base_url=url, trust_env=False) as stranger:
        for headers in ({}, {"Authorization": f"Bearer {key[:-1]}"}):
            asked = [*routes, ("get", "/health"), ("get", "/metrics")]
            assert {stranger.request(*each, headers=headers).status_code for each in asked} == {401}
    wait(generator.ping())
    assert not with_command(key) and key not in generator._settings.log.read_text() + repr(generator._settings)
    assert key not in HostSettings(settings=generator._settings).model_dump_json()
    if backend == "vllm":
        with pytest.raises(EngineError, match="The ranks take only join_trainer"):
            wait(generator.post("/ranks", method="check_health", arguments={}))


def test_raw_settings_reach_the_server_and_replace_defaults(wait, backend, generator):
    if backend == "vllm":
        log = generator._settings.log.read_text()
        assert "max_num_batched_tokens=1000" in log
        # Requests of eight blocks of 64. The cache has the recipe's tokens, and 128 more.
        assert f"for 512 tokens per request: {(4096 + 128) / 512:.2f}x" in log
        return
    used = wait(generator._request("GET", "/server_info")).json()
    assert [used[key.replace("-", "_")] for key in RAW[backend]] == [3000, "error", [800, 12], False]
    assert used["dist_timeout"] == TIMEOUT.seconds


@pytest.mark.slow
@pytest.mark.parametrize("name", GENERATORS)
def test_a_server_whose_port_is_taken_says_so(name, tiny_models, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr(process, "reserved_ports", lambda *_: nullcontext([taken.getsockname()[1]]))
        settings = settings_for(tiny_models / "llama", tmp_path, backend=name)
        with serving(settings) as ready, pytest.raises(EngineError, match="stopped while starting"):
            ready()


@pytest.mark.slow
@pytest.mark.parametrize("name", GENERATORS)
def test_a_server_that_cannot_start_gives_its_own_error(name, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "no-such-architecture"}')
    expected = pytest.raises(EngineError, match=r"stopped while starting: .*no-such-architecture")
    with serving(settings_for(tmp_path, tmp_path, backend=name)) as ready, expected as raised:
        ready()
    assert raised.value.log == tmp_path / "server.log"


@pytest.mark.slow
@pytest.mark.parametrize("name", GENERATORS)
def test_a_call_fails_at_once_when_the_scheduler_dies_under_it(name, tiny_models, tmp_path):
    before = set(descendants())

    async def kill_during_an_update(generator):
        (scheduler,) = set(with_command(SCHEDULERS[name])) - before
        await generator.begin_update()
        scheduler.suspend()
        asyncio.get_running_loop().call_later(1, scheduler.kill)
        await generator.load(tiny_models / "qwen3", version=1)

    expected = pytest.raises(EngineError, match="stopped during")  # and not that it gave no answer in time
    with serving(settings_for(tiny_models / "qwen3", tmp_path, backend=name)) as ready, expected:
        asyncio.run(kill_during_an_update(ready()))


@pytest.mark.slow
@pytest.mark.parametrize("name", GENERATORS)
def test_the_server_ends_when_its_owner_is_killed(name, tiny_models, tmp_path):
    script = (
        "import pickle, sys, time; from reprise.engines.inference.backends import GENERATORS;"
        f"server = GENERATORS[{name!r}].server(pickle.load(sys.stdin.buffer), '127.0.0.1'); time.sleep(600)"
    )
    before, variables = set(descendants()), {**os.environ, **server_variables(name), "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, env=variables) as owner:
        owner.stdin.write(pickle.dumps(settings_for(tiny_models / "llama", tmp_path, backend=name)))
        owner.stdin.close()
        try:
            eventually(lambda: with_command(SCHEDULERS[name], owner.pid))
        finally:
            owner.kill()
    eventually(lambda: set(descendants()) <= before, seconds=30)
