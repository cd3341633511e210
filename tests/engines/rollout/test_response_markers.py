"""What a reward is given of a response, with a tokenizer that calls the markers of thoughts and tools special."""

import asyncio
from types import SimpleNamespace

import pytest
import tokenizers

from reprise.artifacts.data.tokens.prompts import Prompt
from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.artifacts.recipe.sections.rollout import Rollout
from reprise.engines.inference.base import Completion, Sampling
from reprise.engines.rewards.composite import CompositeReward
from reprise.engines.rollout.sampler import Sampler

SPECIAL = ["<|end|>", "<|pad|>", "<think>", "</think>", "[THINK]", "[/THINK]", "<tool_call>", "</tool_call>"]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    made = tokenizers.Tokenizer(tokenizers.models.BPE({chr(32 + n): n for n in range(95)}, []))
    made.decoder = tokenizers.decoders.Fuse()
    made.add_special_tokens(SPECIAL)
    made.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder)


def sample(tokenizer, reward, prompt, written, stop=(), started=""):
    (script,), scorer = tokenizer.encode([written]), CompositeReward(reward)
    end = tokenizer.ids["<|end|>"]

    async def complete(context, sampling, _):
        ids = script[len(context) - 1 :][: sampling.max_new_tokens]
        return Completion(ids, [0.0] * len(ids), [0] * len(ids), cut_off=ids[-1] != end)

    async def grade(submission):
        return scorer.grade(submission)

    session = SimpleNamespace(complete=complete, finish_response=lambda: None)
    sampler, sampling = (
        Sampler(tokenizer, SimpleNamespace(grade=grade), Rollout(stop=stop)),
        Sampling(len(script), 1, (end,)),
    )
    return asyncio.run(
        sampler.group(session, 0, Prompt(0, prompt + started, [1], "7", started=started), "seed", sampling, 1)
    )[0]


@pytest.mark.parametrize("stop", [(), ("Question:",)])
@pytest.mark.parametrize(
    ("prompt", "written", "right"),
    [
        ("Add.<think>\n", "3 + 4</think>7<|end|>", True),
        ("Add.[THINK]", "3 + 4[/THINK]7<|pad|><|end|>", True),
        ("Add.<think>\n", "7<|end|>", False),
        ("Add.", "<think>7<|end|>", False),
        ("Add.", "7", False),
    ],
)
def test_a_thought_is_told_from_the_final_answer(tokenizer, prompt, written, right, stop):
    assert sample(tokenizer, Reward(name="exact"), prompt, written, stop).right == right


def test_a_tool_call_keeps_its_markers(tokenizer):
    made = sample(tokenizer, Reward(name="format", pattern="<tool_call>"), "Add.", "<tool_call>{}</tool_call><|end|>")
    assert (made.response, made.right) == ("<tool_call>{}</tool_call>", True)


def test_a_turn_that_the_prompt_started_is_graded_whole(tokenizer):
    assert sample(tokenizer, Reward(), "Add.", "7} in 2 steps<|end|>", started=r"\boxed{").right
    assert not sample(tokenizer, Reward(), "Add.", " 7<|end|>", started="<think>I get").right
