"""Each pinned release of SGLang: its source against what Reprise uses, and its real server on a CPU."""

import asyncio
import os
import subprocess
import sys
from dataclasses import replace
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from benchmarks import sglang_releases
from reprise.artifacts.errors import EngineError
from reprise.engines.images.sources import uv_environment
from reprise.engines.inference.base import GeneratorSettings, Sampling
from reprise.engines.inference.sglang.client import SglangGenerator
from reprise.engines.inference.sglang.server import SglangServer
from tests import reference
from tests.engines.sync.one_rank import OneRank

INSTALLED = Path(find_spec("sglang").origin).parent.parent
TIMEOUT = timedelta(seconds=600)
# What each needs besides the CPU's engine environment.
OLDER = {"0.5.10": ["transformers==5.3.0"], "0.5.15": [], "0.5.15.post1": []}
END = 1


def test_the_installed_release_has_all_that_reprise_uses():
    assert sglang_releases.problems_of(INSTALLED) == []


def test_the_check_finds_a_field_that_is_gone():
    source = sglang_releases.Source(INSTALLED)
    source.classes["SamplingParams"].body = []
    assert "/generate has no field sampling_seed" in set(sglang_releases.request_problems(source))


def test_a_group_that_asks_for_two_hours_gets_the_timeout_of_the_recipe(tmp_path):
    """The other rank never comes."""
    script = """
import sys, torch.distributed as dist
from datetime import timedelta
from reprise.engines.system.process_groups import set_timeout_of_all_groups
set_timeout_of_all_groups(timedelta(seconds=1))
dist.init_process_group("gloo", store=dist.FileStore(sys.argv[1]), rank=0, world_size=2, timeout=timedelta(hours=2))
"""
    ended = subprocess.run([sys.executable, "-c", script, tmp_path / "store"], capture_output=True, timeout=120)
    assert b"timeout" in ended.stderr.splitlines()[-1].lower()


@pytest.fixture(scope="module", params=["installed", *OLDER])
def release(request, tmp_path_factory):
    """A folder with its package, which child processes then import."""
    if request.param == "installed":
        yield INSTALLED
        return
    folder = tmp_path_factory.mktemp("sglang")
    # The control plane's uv lies beside this environment.
    uv = next(path for parent in Path(sys.prefix).parents if (path := parent / "bin" / "uv").exists())
    wanted = [f"sglang=={request.param}", *OLDER[request.param]]
    subprocess.run(
        [uv, "pip", "install", "--quiet", "--no-deps", "--python", sys.executable, "--target", folder, *wanted],
        check=True,
        env=uv_environment(os.environ),
    )
    (metadata := folder / "older_sglang-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: older-sglang\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(
        "[reprise.accelerators]\nolder-sglang = tests.engines.inference.older_sglang:OlderSglang\n"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        patch.setattr(sys, "path", [*sys.path, str(folder)])
        yield folder


@pytest.fixture
def accelerator(release):
    return "cpu" if release == INSTALLED else "older-sglang"


def settings_for(accelerator, model, folder, **more):
    return GeneratorSettings(model, accelerator, "float32", 240, 4096, 2, TIMEOUT.seconds, folder / "log", **more)


@pytest.mark.slow
def test_the_source_has_all_that_reprise_uses(release):
    checked = subprocess.run([sys.executable, sglang_releases.__file__, release], stdout=subprocess.PIPE, text=True)
    assert checked.returncode == 0, checked.stdout


@pytest.mark.slow
@pytest.mark.parametrize(("name", "ranks"), [("qwen3", 1), ("moe-raw", 2)])
def test_every_token_is_that_of_its_version(accelerator, name, ranks, tiny_models, tmp_path):
    """From an empty start, through broadcasts, releases of memory and loads from disk, while requests run and wait."""
    # Ascend's pages. The installed release has a compiled kernel for them.
    raw = {"page-size": "128"} if accelerator != "cpu" and ranks == 1 else {}
    settings = settings_for(accelerator, tiny_models / name, tmp_path, tensor=ranks, concurrency=5, raw=raw)
    settings = replace(settings, starts_empty=True, releases_memory=True)
    models = [reference.load(settings.model) for _ in range(7)]
    torch.manual_seed(0)
    for parameter in (each for model in models for each in model.parameters()):
        parameter.data += 0.03 * torch.randn_like(parameter)
    prompts = [list(range(2, 2 + length)) for length in (3, 9, 40)] + [[7] * 130]
    samplings = [Sampling(100, 0, (END,)), Sampling(100, 0.7, (END, 5)), Sampling(30, 1.3, (END,), 0.8, 20)]
    responses = []

    async def keep_generating(generator, prompt, sampling, done):
        while not done.is_set():
            await generator.prefill(prompt)
            responses.append((prompt, sampling, await generator.complete(prompt, sampling, len(responses))))

    async def update(generator, version):
        if version % 2:
            await generator.release_memory()
        await generator.begin_update()
        await generator.ping()
        if version % 3 == 2:
            models[version].save_pretrained(tmp_path / "weights")
            await generator.load(tmp_path / "weights", version)
        else:
            trainer.tensors.update(reference.as_stored(models[version].named_parameters()))
            await trainer.send(generator, version)
        await generator.end_update()
        expected = reference.logprobs(models[version], prompts[1][:1], prompts[1][1:])
        assert reference.largest_difference(await generator.logprobs(prompts[1]), expected) < 1e-3

    async def train(generator):
        await trainer.connect(generator, ranks)
        await update(generator, 0)
        done = asyncio.Event()
        generating = asyncio.gather(*(keep_generating(generator, p, s, done) for p in prompts for s in samplings))
        for version in range(1, len(models)):
            await generator.complete(prompts[0], Sampling(8, 0, (END,)), 0)
            await update(generator, version)
        done.set()
        await generating

    server = SglangServer(settings, "127.0.0.1")
    trainer = OneRank(reference.as_stored(models[0].named_parameters()), tmp_path)
    try:
        asyncio.run(train(SglangGenerator(server.wait_until_ready(), settings)))
    finally:
        server.stop()
        trainer.close()

    assert any(len(set(response.versions)) > 1 for *_, response in responses)
    for prompt, sampling, response in responses:
        tokens = list(response.token_ids)
        assert not set(tokens[:-1]) & set(sampling.stop_ids)
        assert response.cut_off == (tokens[-1] not in sampling.stop_ids)
        assert len(tokens) == sampling.max_new_tokens or (
            len(tokens) < sampling.max_new_tokens and not response.cut_off
        )
        by_version = [reference.logprobs(model, prompt, tokens, sampling.temperature or 1) for model in models]
        expected = torch.stack([by_version[version][place] for place, version in enumerate(response.versions)])
        assert reference.largest_difference(response.logprobs, expected) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"raw": {"sampling-backend": "flashinfer"}}, "`sampling-backend` is pytorch instead of flashinfer"),
        ({"raw": {"mem-fraction-static": "0.01"}, "cache_tokens": 10**9}, "of the 1000000000 tokens of `rollout.cache"),
        ({"raw": {"mem-fraction": "0.5"}}, "Did you mean `mem-fraction-static`"),
    ],
    ids=["overridden", "no room", "unknown"],
)
def test_a_setting_that_does_not_hold_fails_the_start(accelerator, changes, message, tiny_models, tmp_path):
    server = SglangServer(replace(settings_for(accelerator, tiny_models / "qwen3", tmp_path), **changes), "127.0.0.1")
    try:
        with pytest.raises(EngineError, match=message):
            server.wait_until_ready()
    finally:
        server.stop()
