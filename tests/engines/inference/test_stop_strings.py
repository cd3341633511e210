"""Stop strings over a scripted generator, with SmolLM2's tokenizer."""

import asyncio
import random

import pytest

from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.engines.inference.base import Completion, Sampling
from reprise.engines.inference.stop_strings import StopStrings

END, PROMPT = 2, [1, 500, 600]


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return Tokenizer(smollm)


def reply(tokenizer, script, strings, budget=500):
    """Gives the completion, its text, and how many tokens each request made."""
    made = []

    async def generate(context, sampling, seed):
        start = len(context) - len(PROMPT)
        assert list(context) == [*PROMPT, *script[:start]]
        ids = script[start : start + sampling.max_new_tokens]
        ids = ids[: next((place + 1 for place, each in enumerate(ids) if each in sampling.stop_ids), None)]
        made.append(len(ids))
        experts = b"ee" * (len(context) + len(ids) - 1)
        return Completion(ids, [-each for each in ids], [7] * len(ids), ids[-1] not in sampling.stop_ids, experts)

    stops = StopStrings(strings, tokenizer)
    return *asyncio.run(stops.complete(generate, PROMPT, Sampling(budget, 1, (END,)), 0)), made


@pytest.mark.parametrize("seed", range(60))
def test_a_reply_is_what_a_check_after_each_token_would_give(tokenizer, seed):
    source = random.Random(seed)
    text = "".join(source.choices(["one", " two", "\n", "\n\n", "</a>.", "答案", "é", " 12", "Q:"], k=60))
    script, budget = [*tokenizer.encode([text])[0], END], source.choice([5, 16, 17, 60, 500])
    strings = [text[(start := source.randrange(len(text))) : start + source.randint(1, 14)], "never"]
    strings = source.choice([strings, strings, [*strings, "o\n"], ["never"], []])
    for count in range(1, min(budget, len(script)) + 1):
        said = tokenizer.decode(script[:count])
        if places := [said.index(each) for each in strings if each in said]:
            break

    completion, text, _ = reply(tokenizer, script, strings, budget)
    assert (list(completion.token_ids), text) == (script[:count], said[: min(places, default=None)])
    assert (list(completion.logprobs), list(completion.versions)) == ([-each for each in script[:count]], [7] * count)
    assert completion.cut_off == (not places and script[count - 1] != END)
    assert completion.experts == b"ee" * (len(PROMPT) + count - 1)


@pytest.mark.parametrize("length", [1, 100, 3000])
def test_generation_ends_soon_after_the_string_in_few_requests(tokenizer, length):
    (script,) = tokenizer.encode([" a" * length + " STOP" + " b" * 9000])
    _, text, made = reply(tokenizer, script, [" STOP"], budget=9000)
    assert text == " a" * length and sum(made) <= 1.5 * length + 16 and len(made) <= 15


def test_a_special_token_can_be_a_stop_string(tokenizer):
    (script,) = tokenizer.encode(["yes<|im_start|>no<|im_end|>"])
    completion, text, _ = reply(tokenizer, script, ["<|im_start|>"])
    assert (list(completion.token_ids), text, completion.cut_off) == (script[:2], "yes", False)
