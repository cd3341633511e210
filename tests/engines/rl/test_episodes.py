"""Episodes over scripted replies, with SmolLM2's tokenizer and template."""

import asyncio
import runpy

import pytest
from transformers import PreTrainedTokenizerFast

from reprise.artifacts.data.tokens.prompts import Prompt
from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.engines.inference.base import Completion, Sampling
from reprise.engines.rl.episodes import Episode, run_episode
from reprise.flows.recipe_files import SHIPPED

STOP = 2
QUESTION = {"role": "user", "content": "Ana has 12 pens and buys 7 more. How many has she?"}
CALCULATOR = runpy.run_path(str(SHIPPED / "calculator.py"))


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return Tokenizer(smollm)


def played(tokenizer, function, replies, budget=200, seconds=5, delay=0, stop=()):
    replies, text = iter(replies), tokenizer.render([QUESTION])
    prompt = Prompt(0, text, tokenizer.encode([text])[0], "19")

    async def complete(context, sampling, seed):
        assert context[: len(prompt.token_ids)] == prompt.token_ids
        await asyncio.sleep(delay)
        ids = [*tokenizer.encode([next(replies)])[0], STOP][: sampling.max_new_tokens]
        return Completion(ids, [-1.0] * len(ids), [0] * len(ids), cut_off=ids[-1] != STOP)

    episode = Episode(prompt, complete, tokenizer, Sampling(budget, 1, (STOP,)), "seed", stop)
    result = asyncio.run(run_episode(function, episode, seconds))
    return prompt.token_ids, episode.transcript, result


@pytest.mark.parametrize("first", ["It is 12 + 7", "12 + 7" + " and" * 40], ids=["ends", "is cut off"])
def test_the_calculators_episode_has_the_tokens_of_the_whole_chat_and_marks_those_of_the_tool(tokenizer, smollm, first):
    prompt_ids, transcript, result = played(tokenizer, CALCULATOR["solve"], [first, "19 pens"])
    first_ids = [*tokenizer.encode([first])[0], STOP][:32]
    chat = [
        QUESTION,
        {"role": "assistant", "content": tokenizer.decode([token for token in first_ids if token != STOP])},
        {"role": "user", "content": "The calculator gives 19. What is the answer?"},
        {"role": "assistant", "content": "19 pens"},
    ]
    expected = PreTrainedTokenizerFast.from_pretrained(smollm).apply_chat_template(chat).input_ids
    assert [*prompt_ids, *transcript.token_ids] == expected[:-1]  # the template ends with a new line
    written = [token for place, token in enumerate(transcript.token_ids) if place not in transcript.masked_positions]
    assert written == [*first_ids, *tokenizer.encode(["19 pens"])[0], STOP]
    assert (len(transcript.logprobs), transcript.reply, transcript.cut_off, result) == (
        len(written),
        "19 pens",
        False,
        None,
    )


@pytest.mark.parametrize(
    ("text", "result"),
    [
        ("1 + 1, no: 3 x 4", "12"),
        ("7/2", "3.5"),
        ("0.1+0.2", "0.3"),
        ("1 / 0", "no result"),
        ("__import__('os')", None),
    ],
)
def test_the_calculator(text, result):
    assert CALCULATOR["calculate"](text) == result


@pytest.mark.parametrize("budget", range(1, 40, 3))
def test_an_endless_episode_ends_with_its_budget_on_a_token_of_the_models_and_with_its_own_reward(tokenizer, budget):
    async def endless(episode):
        while await episode.generate():
            episode.add("user", "More")
        return -5 * episode.out_of_tokens

    _, transcript, reward = played(tokenizer, endless, ["a b c"] * 99, budget)
    assert (transcript.cut_off, transcript.reply[0], reward) == (True, "a", -5)
    assert len(transcript.logprobs) + len(transcript.masked_positions) == len(transcript.token_ids) <= budget
    assert len(transcript.token_ids) - 1 not in transcript.masked_positions


def test_a_turn_that_a_stop_string_ends_is_closed_by_the_template(tokenizer, smollm):
    async def twice(episode):
        episode.add("user", await episode.generate())
        await episode.generate()

    prompt_ids, transcript, _ = played(tokenizer, twice, ["12 + 7 = 20", "19 = 12 + 7"], stop=[" ="])
    turns = [("assistant", "12 + 7 ="), ("user", "12 + 7"), ("assistant", "19 =")]
    chat = [QUESTION, *({"role": role, "content": content} for role, content in turns)]
    expected = PreTrainedTokenizerFast.from_pretrained(smollm).apply_chat_template(chat).input_ids
    assert [*prompt_ids, *transcript.token_ids] == expected[:-2]  # the last turn is not closed
    written = [token for place, token in enumerate(transcript.token_ids) if place not in transcript.masked_positions]
    assert (tokenizer.decode(written), STOP in written) == ("12 + 7 =19 =", False)
    assert (len(transcript.logprobs), transcript.reply, transcript.cut_off) == (len(written), "19", False)


def test_only_the_time_between_turns_is_bounded(tokenizer):
    async def rewarding(episode):
        return len(await episode.generate())

    async def hanging(episode):
        await episode.generate()
        await asyncio.sleep(600)

    assert played(tokenizer, rewarding, ["four"], seconds=0.2, delay=0.5)[2] == 4
    with pytest.raises(TimeoutError, match="tool_timeout_seconds"):
        played(tokenizer, hanging, ["four"], seconds=0.2)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("pass", "ended without"),
        ("episode.add('user', 'hi')", "call `generate` before `add`"),
        ("await asyncio.gather(episode.generate(), episode.generate())", "one reply at a time"),
        ("[await episode.generate() for _ in range(9999)]", "out_of_tokens"),
        ("raise SystemExit(3)", r"called exit\(3\)"),
        ("raise asyncio.CancelledError", "CancelledError"),
    ],
)
def test_misuse_is_an_ordinary_error(tokenizer, body, message):
    names = {"asyncio": asyncio}
    exec(f"async def function(episode): {body}", names)
    with pytest.raises(RuntimeError, match=message):
        played(tokenizer, names["function"], ["a", "b"], budget=8)
