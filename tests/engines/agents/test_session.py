"""Whatever an agent does with its history, the trainer gets each sampled token once, after its true context."""

import asyncio
import json
from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.formats.rollouts import Sample, from_table, to_table
from reprise.engines.agents.session import Session
from reprise.engines.chat.openai import ApiError, ChatRequest
from reprise.engines.inference.base import Sampling
from reprise.engines.trainers.micro_batches import prompt_groups
from tests.engines.agents.policies import END, TEMPLATES, TOOLS, Policy, with_template

CALL = '<tool_call>\n{"name":"add",  "arguments":{"b":2,"a":1}}\n</tool_call>'
REPLIES = ["Yes.", " é 7\n", "", "<think>\nHm.\n</think>\n\nNo.", CALL, f"<think>\nSo.\n</think>\n\nWait.\n{CALL}"]
QUESTION = [{"role": "user", "content": "What is 1 + 2?"}]


@pytest.fixture(scope="module", params=TEMPLATES)
def folder(request, smollm, tmp_path_factory):
    with_template(smollm, folder := tmp_path_factory.mktemp("template"), request.param)
    return folder


@pytest.fixture(scope="module")
def tokenizers(folder):
    return Tokenizer(folder), PreTrainedTokenizerFast.from_pretrained(folder)


@pytest.fixture(scope="module")
def plain(smollm, tmp_path_factory):
    return with_template(smollm, tmp_path_factory.mktemp("plain"), "plain")


def session_of(policy, tokens=10_000, longest_prompt=10_000, seed="seed"):
    return Session(policy, policy.tokenizer, Sampling(tokens, 0.7, (END,), with_experts=True), seed, (), longest_prompt)


async def ask(session, messages, **options):
    _, responses = await session.respond(ChatRequest(messages=messages, **options))
    return [each.message for each in responses]


def followed_up(messages, reply):
    """As a client sends it back, which has parsed the arguments and written them again."""
    reply = json.loads(json.dumps(reply))
    for call in reply.get("tool_calls", ()):
        call["function"]["arguments"] = json.dumps(json.loads(call["function"]["arguments"]), sort_keys=True, indent=1)
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "3"} for call in reply.get("tool_calls", ())]
    return [*messages, reply, *(results or [{"role": "user", "content": "Go on."}])]


def as_stored(transcript):
    own = transcript.token_ids, transcript.logprobs, transcript.versions, transcript.masked_positions
    rest = {"experts": transcript.experts, "sequence_starts": transcript.sequence_starts}
    return from_table(to_table([Sample(0, 0, "", "", "", 1.0, False, transcript.prompt_ids, *own, **rest)]))[0]


def trained(samples):
    """For each token with loss: all that the trainer reads before it, itself, its log-probability and its version."""
    logprobs, versions = (
        [each for sample in samples for each in getattr(sample, name)] for name in ("logprobs", "versions")
    )
    found = []
    for group in prompt_groups(samples, range(len(samples))):
        for response in group.responses:
            tokens = [*group.prompt, *response.token_ids]
            assert response.experts == array("i", tokens[:-1]).tobytes()
            for index, place in enumerate(response.scored, response.start):
                found.append((logprobs[index], versions[index], tokens[: len(group.prompt) + place + 1]))
    assert len(found) == len(logprobs)
    return sorted(found)


def sampled(calls):
    return sorted(
        (own.logprobs[place], own.versions[place], [*prompt, *own.token_ids[: place + 1]])
        for prompt, own, *_ in calls
        for place in range(len(own.token_ids))
    )


MOVES = st.tuples(
    st.sampled_from(
        ["go on", "go on", "go on", "again", "choices", "short", "retry", "give up", "edit", "forget", "new"]
    ),
    st.integers(0, 3),
    st.sampled_from(REPLIES),
)


async def play(policy, moves):
    """Each move starts from one of the latest histories. Gives the transcript, and the calls that the agent saw."""
    session, histories, seen = session_of(policy), [QUESTION], []
    for move, back, reply in moves:
        policy.replies, before = [reply], len(policy.sampled)
        messages = histories[-1 - min(back * (move == "again"), len(histories) - 1)]
        if move == "edit":
            messages = [each | {"content": "Cut."} if index == back else each for index, each in enumerate(messages)]
        elif move == "forget":
            messages = [*QUESTION, *messages[1:][2 * back :]]
        elif move == "new":
            messages = [{"role": "system", "content": f"You are helper {back}."}, *QUESTION]
        options = {
            "tools": TOOLS,
            "n": 2 if move == "choices" else 1,
            "max_tokens": 1 + back if move == "short" else None,
        }
        if move in ("retry", "give up"):
            policy.may_go_on.clear()
            waiting = asyncio.create_task(ask(session, messages, **options, user=str(before)))
            await asyncio.sleep(0)
            waiting.cancel()
            policy.may_go_on.set()
            await asyncio.wait([waiting, *session._tasks])
        if move != "give up":
            replies = await ask(session, messages, **options, user=str(before))
            histories += [followed_up(messages, each) for each in replies]
            seen += policy.sampled[before:]
            assert len(policy.sampled) - before == len(replies)  # a retry samples nothing anew
    return session.close(), seen


@settings(max_examples=40)
@given(episodes=st.lists(st.lists(MOVES, max_size=7), min_size=1, max_size=2))
def test_each_sampled_token_is_trained_once_after_the_tokens_that_it_followed(tokenizers, episodes):
    async def play_all():
        policy = Policy(tokenizers[0])
        return [await play(policy, [("go on", 0, "Well."), *moves]) for moves in episodes]

    played = asyncio.run(play_all())
    samples = [as_stored(transcript) for transcript, _ in played]
    assert trained(samples) == sampled([call for _, seen in played for call in seen])
    assert [each.inserted_tokens for each in samples] == [0] * len(episodes)


@settings(max_examples=15)
@given(replies=st.lists(st.sampled_from(REPLIES[:4]), min_size=1, max_size=4))
def test_the_model_reads_what_transformers_renders_of_the_messages(tokenizers, replies):
    tokenizer, reference = tokenizers

    async def talk():
        policy, messages = Policy(tokenizer, *replies), QUESTION
        session = session_of(policy)
        for _ in replies:
            (reply,) = await ask(session, messages, tools=TOOLS)
            expected = reference.apply_chat_template(messages, TOOLS, tokenize=False, add_generation_prompt=True)
            assert reference.decode(policy.sampled[-1].prompt) == expected
            messages = followed_up(messages, reply)

    asyncio.run(talk())


def test_a_loop_of_tool_calls_is_one_sequence_though_the_client_reformats_them(tokenizers):
    tokenizer = tokenizers[0]
    opened = tokenizer.render(QUESTION).endswith("<think>\n")
    thinks = "<think>" in tokenizer.template and not tokenizer.render(QUESTION).endswith("</think>\n\n")
    call = f"{'' if opened else '<think>' + chr(10)}So.\n</think>\n\n{CALL}" if thinks else CALL

    async def talk():
        session, messages = session_of(Policy(tokenizer, call)), QUESTION
        for _ in range(3):
            (reply,) = await ask(session, messages, tools=TOOLS)
            assert json.loads(reply["tool_calls"][0]["function"]["arguments"]) == {"a": 1, "b": 2}
            messages = followed_up(messages, reply)
        return session.close()

    transcript = asyncio.run(talk())
    assert transcript.sequence_starts == [0]
    (conversation,) = transcript.conversations
    assert [each["role"] for each in conversation] == ["user", "assistant", "tool", "assistant", "tool", "assistant"]


def test_a_call_that_the_agent_has_changed_is_read_as_changed(plain):
    async def talk():
        session = session_of(policy := Policy(plain, CALL))
        (reply,) = await ask(session, QUESTION, tools=TOOLS)
        messages = followed_up(QUESTION, reply)
        messages[1]["tool_calls"][0]["function"]["arguments"] = '{"a": 5}'
        await ask(session, messages, tools=TOOLS)
        return plain.decode(policy.sampled[-1].prompt), session.close()

    read, transcript = asyncio.run(talk())
    assert '{"a": 5}' in read and '"b"' not in read
    assert len(transcript.sequence_starts) == len(transcript.conversations) == 2


@pytest.mark.parametrize("value", ['"\\ud83d"', "NaN", "[" * 1500], ids=["surrogate", "nan", "deep"])
def test_a_call_that_no_client_could_send_back_stays_text(plain, value):
    written = f'<tool_call>{{"name": "add", "arguments": {{"a": {value}}}}}</tool_call>'

    async def talk():
        return await ask(session_of(Policy(plain, written)), QUESTION, tools=TOOLS)

    assert asyncio.run(talk()) == [{"role": "assistant", "content": written}]


def test_an_agent_that_shortens_its_history_after_a_refusal_is_not_cut_off(plain):
    async def talk():
        session = session_of(Policy(plain, "Yes."), longest_prompt=40)
        await ask(session, QUESTION)
        with pytest.raises(ApiError):
            await ask(session, QUESTION * 9)
        await ask(session, QUESTION)
        return session.close()

    assert not asyncio.run(talk()).cut_off


def test_a_tokenizer_that_puts_a_space_before_a_text_puts_none_after_a_reply(smollm, tmp_path):
    with_template(smollm, tmp_path, "plain")
    settings = json.loads((file := tmp_path / "tokenizer.json").read_text())
    space = {"type": "Metaspace", "replacement": " ", "prepend_scheme": "first", "split": False}
    settings["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [space, settings["pre_tokenizer"]]}
    file.write_text(json.dumps(settings))

    async def talk():
        session = session_of(policy := Policy(tokenizer := Tokenizer(tmp_path), ""))
        await ask(session, messages := followed_up(QUESTION, *await ask(session, QUESTION)))
        assert [policy.sampled[-1].prompt] == tokenizer.encode([tokenizer.render(messages)])
        assert session.close().sequence_starts == [0]

    asyncio.run(talk())


def test_the_recipes_stop_strings_apply_and_a_last_reply_may_be_cut_off(plain):
    async def talk(**options):
        session = Session(Policy(plain, "Yes. No."), plain, Sampling(99, 1, (END,)), "seed", ["."], 99)
        await ask(session, QUESTION, **options)
        return (transcript := session.close()).reply, transcript.cut_off

    assert asyncio.run(talk()) == ("Yes", False)
    assert asyncio.run(talk(max_tokens=2)) == ("Ye", True)


def test_waiting_for_the_generator_is_no_hang_and_ends_with_the_episode(plain):
    async def wait():
        session = session_of(policy := Policy(plain, "Yes."))
        policy.may_go_on.clear()
        asking = asyncio.create_task(ask(session, QUESTION))
        await asyncio.sleep(0)
        idle = asyncio.create_task(session.activity.until_idle_for(0.01))
        await asyncio.sleep(0.1)
        assert not idle.done()
        session.close()
        await asyncio.wait_for(idle, 10)
        assert asking.cancelled()

    asyncio.run(wait())


def test_the_recipe_decides_the_sampling_and_the_seed_follows_the_prompt(plain):
    async def seeds(order, seed="seed"):
        session = session_of(policy := Policy(plain, "Yes."), seed=seed)
        for text in order:
            await ask(session, [{"role": "user", "content": text}], temperature=0, top_p=0.1, seed=1)
        assert {(each.sampling.temperature, each.sampling.top_p) for each in policy.sampled} == {(0.7, 1)}
        return {each.seed for each in policy.sampled}

    first = asyncio.run(seeds("aab"))
    assert len(first) == 3 and first == asyncio.run(seeds("baa"))
    assert first.isdisjoint(asyncio.run(seeds("aab", "other")))


@pytest.mark.parametrize(
    ("limits", "key"),
    [({"tokens": 7}, "rollout.max_new_tokens"), ({"longest_prompt": 40}, "rollout.agent.max_prompt_tokens")],
)
def test_an_episode_that_outgrows_a_limit_is_refused_and_cut_off(plain, limits, key):
    async def talk():
        session, messages = session_of(Policy(plain, "Yes."), **limits), QUESTION
        with pytest.raises(ApiError, match=key) as refusal:
            for _ in range(5):
                messages = followed_up(messages, *await ask(session, messages))
        assert refusal.value.body["error"]["code"] == "context_length_exceeded"
        return session.close()

    transcript = asyncio.run(talk())
    assert transcript.cut_off and len(transcript.logprobs) == limits.get("tokens", 10)
