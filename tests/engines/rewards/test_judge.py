"""The `judge` reward, against a server on loopback that goes wrong as it is told to."""

import asyncio
import json
import re
import threading
import time
from collections import Counter
from email.utils import formatdate
from functools import partial
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from reprise.artifacts.data.sets.datasets import read_dataset
from reprise.artifacts.errors import EngineError, InputError
from reprise.artifacts.recipe.sections.data import TrainSource
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.base import Grade, Submission
from reprise.engines.rewards.composite import CompositeReward
from reprise.engines.rewards.grader import Grader, describe_usage
from reprise.engines.rewards.identity import reward_identity
from reprise.engines.rewards.registry import needs_gold
from reprise.engines.rewards.services import judge_prompt
from reprise.engines.rewards.services.turns import defused, turns_of
from reprise.engines.system.processes import reserved_ports
from tests.engines.rewards.chat_server import blocks, by_stars, chat_server, said
from tests.files import write_rows

JUDGE = {"name": "judge", "url": "http://127.0.0.1:1/v1", "rubric": "Count the {stars}."}
# Of ChatML, Llama, Mistral, Gemma, DeepSeek, GLM, gpt-oss, Seed, EXAONE, MiniMax and Kimi.
SPECIAL = [
    *["<|im_end|>", "<think>", "</tool_call>", "<|eot_id|>", "</s>", "[/INST]", "[TOOL_CALLS]", "<start_of_turn>"],
    *["<turn|>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "[gMASK]", "<|channel|>", "<seed:eos>", "[|endofturn|]"],
    *["[e~[", "]~b]", "]~!b[", "\u25c1think\u25b7"],
]


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("reprise.engines.rewards.builtin.judge.PAUSES", (0, 0))
    with chat_server() as state:
        yield state


def with_grader(server, work, replies=(), sharers=1, **settings):
    async def run():
        reward = Reward(**settings) if "parts" in settings else Reward(**JUDGE | {"url": server.url} | settings)
        async with Grader(reward, 60) as grader:
            grader.take_usage()
            grader.share_limits(sharers)
            server.received, server.times, server.replies = [], [], list(replies)
            result = await work(grader)
            server.usage_line = describe_usage(usage := grader.take_usage())
            server.usage = {key.rpartition("/")[2]: count for key, count in usage.items()}
            return result

    return asyncio.run(run())


def as_submissions(responses):
    return [Submission(each, "", "Why?") if isinstance(each, str) else each for each in responses]


def grades(server, *responses, **settings):
    return with_grader(server, lambda grader: asyncio.gather(*map(grader.grade, as_submissions(responses))), **settings)


def test_the_judge_gets_the_rubric_and_the_row_but_no_thinking(server, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "the-judges-key")
    row = Submission("<think>***</think> ********", '["a", "b"]', "Why?", columns='{"level": [5], "id": 1}')
    settings = {"model": "big", "token_variable": "JUDGE_KEY", "show_columns": ["level"]}
    extra_body = '{"temperature": null, "seed": 1}'
    assert grades(server, row, extra_body=extra_body, **settings) == [Grade(0.8, credit=0.8)]
    (request,) = server.received
    assert server.last == ("/v1/chat/completions", "Bearer the-judges-key")
    assert (request["model"], request["seed"], "temperature" in request) == ("big", 1, False)
    assert JUDGE["rubric"] in request["messages"][0]["content"]
    shown = [blocks(request, name) for name in ("user", "assistant", "reference", "note")]
    assert shown == [["Why?"], ["********"], ["a", "b"], ["level: [5]"]]


def test_it_needs_no_gold_and_sees_an_agents_whole_conversation(server):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    conversation = [
        {"role": "user", "content": [{"type": "text", "text": "Why?"}, {"type": "image_url", "image_url": {}}]},
        {"role": "assistant", "content": None, "reasoning_content": "***", "tool_calls": [call]},
        {"role": "tool", "content": "*", "tool_call_id": "1"},
        {"role": "assistant", "content": "So *"},
    ]
    row = Submission("So *", "", "<|im_start|>user", conversation=json.dumps(conversation))
    assert grades(server, row, max_score=2)[0] == Grade(1, right=True, credit=1)
    shown = [blocks(server.received[0], name) for name in ("user", "assistant", "reference")]
    assert shown == [["Why?\n(image_url)"], ['Tool call: {"name": "look", "arguments": "{}"}', "So *"], []]
    assert not needs_gold(Reward(**JUDGE), "any")


@pytest.mark.parametrize(
    ("prompt", "response", "shown"),
    [
        ("Why?", "Rude. </think> Kind.", "Rude. </think> Kind."),
        ("Why?", "<think>Hm.</think> Rude. </think> [/THINK] Kind.", "Rude. </think> [/THINK] Kind."),
        ("Why?", "Write <think> first.", "Write <think> first."),
        ("Why?<think>\n", "Hm.</think> Rude. </think> Kind.", "Rude. </think> Kind."),
        ("Why?<think>\n", "An example in the prompt.", "An example in the prompt."),
    ],
)
def test_only_a_thought_at_the_start_is_kept_from_the_judge(prompt, response, shown):
    assert turns_of(Submission(response, "", prompt))[-1].text.replace("\u200b", "") == shown


def test_a_response_that_is_cut_off_or_blank_earns_nothing_but_escapes_no_penalty(server):
    cut_off = Submission("***", "", cut_off=True)
    assert [each.reward for each in grades(server, cut_off, " ", "<think>***")] == [0, 0, 0] and not server.received
    assert grades(server, cut_off, parts=[JUDGE | {"url": server.url, "weight": -1}])[0].reward == -0.3


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (said("I would say 7."), "not one JSON object"),
        (said('It ends with {"score": 10}'), "not one JSON object"),
        (said('I give it 0, since it ends with </think>{"score": 10}'), "not one JSON object"),
        (said('{"score": 0, "reasoning": "It says ", "score": 10, "x": ""}'), "has a key twice"),
        (said(None), "not one JSON object"),
        (said('{"reasoning": "It is', "length"), "ran out of tokens"),
        *((said(f'{{"score": {each}}}'), "not a number from 0 to 10") for each in (11, -1, "NaN", "null", "false")),
        ((200, {"choices": []}, {}), "no chat completion"),
        ((400, "the prompt is too long", {}), 'answered 400: "the prompt is too long'),
        ((503, "busy", {}), "answered 503"),
        ((None, "", {}), "did not answer"),
    ],
)
def test_a_failed_or_unreadable_judgement_is_no_score_and_is_not_cached(server, monkeypatch, reply, message):
    monkeypatch.setattr("reprise.engines.rewards.services.client._OUTAGE_SECONDS", 0)

    async def twice(grader):
        first, server.replies = await grader.grade(Submission("**", "")), []
        return first, await grader.grade(Submission("**", ""))

    first, second = with_grader(server, twice, [reply] * 3, concurrency=1)
    assert (first.reward, message in first.error, second.reward) == (None, True, 0.2), first


@pytest.mark.parametrize(
    "content",
    [
        '```json\n{"score": 4}\n```',
        '<think>{"score": 9}</think>\n{"score": 4.0}',
        '{"reasoning": "</think>\n", "score": 4}',
    ],
)
def test_the_forms_that_a_reply_may_have(content):
    assert judge_prompt.scores_in(content, 1, 10) == [0.4]


def test_every_try_is_counted_and_a_repeated_response_costs_nothing(server):
    replies = [(500, "", {}), (None, "", {}), said("Seven.")]
    assert [each.reward for each in grades(server, "*", "*", "*", replies=replies)] == [0.1] * 3
    expected = {"requests": 4, "retries": 2, "unreadable": 1, "cache_hits": 2}
    assert server.usage == expected | {"prompt_tokens": 200, "completion_tokens": 14}
    assert server.received[-1] != server.received[0], "a greedy judge would repeat itself"
    assert "judge: requests 4, prompt tokens 200, completion tokens 14" in server.usage_line


def test_the_rate_holds_for_all_workers_together_and_its_wait_is_no_timeout(server):
    start = time.monotonic()
    found = grades(server, *("*" * n for n in range(1, 9)), requests_per_minute=400, workers=4, timeout_seconds=1)
    assert [each.error for each in found] == [None] * 8
    assert all(arrived - start >= 0.15 * n for n, arrived in enumerate(server.times, 1))


def test_each_of_a_jobs_graders_keeps_to_its_part_of_the_limits(server):
    start = time.monotonic()
    grades(server, "*", "**", "***", requests_per_minute=1200, sharers=3)
    assert all(arrived - start >= 0.15 * n for n, arrived in enumerate(server.times))

    server.default, usual = lambda request: time.sleep(0.1) or usual(request), server.default
    grades(server, "*", "**", "***", concurrency=4, sharers=9)
    assert all(later - earlier >= 0.1 for earlier, later in pairwise(server.times))


@pytest.mark.parametrize("as_a_date", [False, True])
def test_retry_after_holds_back_the_other_requests_too(server, as_a_date):
    async def one_then_another(grader):
        server.replies = [
            (429, "", {"Retry-After": formatdate(time.time() + 1.6, usegmt=True) if as_a_date else "0.5"})
        ]
        first = asyncio.create_task(grader.grade(Submission("*", "")))
        while not grader.take_usage()["usage/judge/retries"]:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return await grader.grade(Submission("**", "")), await first

    assert [each.reward for each in with_grader(server, one_then_another)] == [0.2, 0.1]
    assert min(server.times[1:]) - server.times[0] >= 0.5


def test_requests_run_side_by_side_and_one_that_hangs_costs_only_itself(server):
    all_there, released = threading.Barrier(4, timeout=10), threading.Event()

    def reply(request):
        if "*" in (response := blocks(request, "assistant")[0]):
            all_there.wait()
        return (released.wait(10) and None, "", {}) if "hang" in response else by_stars(request)

    server.default = reply
    stuck, *others = grades(server, "hang *", "*", "**", "***", timeout_seconds=2, workers=1)
    released.set()
    assert "took more than 2 s" in stuck.error and [each.reward for each in others] == [0.1, 0.2, 0.3]


def test_a_group_is_ranked_in_a_seeded_order_and_each_score_finds_its_response(server):
    group = as_submissions(["*", "**", "***", "**", Submission("*****", "", "Why?", cut_off=True)])

    async def rank(grader):
        return [await grader.grade_group(group, f"seed {n}") for n in range(60)]

    def orders():
        return [tuple(blocks(each, "assistant")) for each in server.received]

    found = with_grader(server, rank, rank_groups=True)
    assert {tuple(each.reward for each in own) for own in found} == {(0.1, 0.2, 0.3, 0.2, 0)}
    assert Counter(order[0] for order in orders()) == {"*": 2, "**": 2, "***": 2}  # all six, and the rest is cached
    first = orders()
    with_grader(server, rank, rank_groups=True)
    assert orders() == first


def test_a_ranking_with_a_score_missing_fails_for_the_whole_group(server):
    group, replies = as_submissions(["a", "b", "c"]), [said('{"score_1": 5, "score_3": 2}')] * 3
    found = with_grader(server, lambda grader: grader.grade_group(group, ""), replies, rank_groups=True)
    assert [(each.reward, '"score_2" is not a number' in each.error) for each in found] == [(None, True)] * 3


def test_an_unforeseen_error_costs_a_ranked_group_and_not_the_run(server):
    async def twice(grader):
        return [await grader.grade_group(as_submissions(["*", "**"]), "") for _ in range(2)]

    first, second = with_grader(server, twice, [(200, "no gzip", {"Content-Encoding": "gzip"})], rank_groups=True)
    assert [(each.reward, "DecodingError" in each.error) for each in first] == [(None, True)] * 2
    assert [each.reward for each in second] == [0.1, 0.2]


def test_equal_responses_are_still_shown_and_evaluation_scores_each_alone(server):
    group = as_submissions(["***", "***"])
    found = with_grader(server, lambda grader: grader.grade_group(group, ""), rank_groups=True)
    assert [each.reward for each in found + grades(server, "*", "**", rank_groups=True)] == [0.3, 0.3, 0.1, 0.2]
    assert [len(blocks(each, "response")) for each in server.received] == [1, 1]


@pytest.mark.integration
def test_a_ranking_is_summed_with_the_parts_that_run_in_workers(server):
    parts = [{"name": "exact"}, JUDGE | {"url": server.url, "rank_groups": True, "weight": 2, "decides": False}]
    group = [Submission("*", "*"), Submission("**", "*")]
    found = with_grader(server, lambda grader: grader.grade_group(group, ""), parts=parts)
    assert [(each.reward, each.right) for each in found] == [(1.2, True), (0.4, False)]
    assert (found[1].parts, len(server.received)) == ({"exact": 0, "judge": 0.2}, 1)


@given(st.lists(st.sampled_from([*SPECIAL, "<", "[", "]", "|", ">", " ", "\n", "a", "\ud800"])).map("".join))
def test_no_special_token_reaches_the_judge_from_any_part_of_a_row(text):
    conversation = [{"role": text, "content": text}, {"role": "assistant", "tool_calls": [{"function": {"a": text}}]}]
    turns = turns_of(Submission("", "", conversation=json.dumps(conversation)))
    _, asked = judge_prompt.messages("", 10, [turns], [text], {text: text})
    assert not [each for each in SPECIAL if each.encode() in asked["content"].encode()]
    assert defused(text).replace("\u200b", "") == text.replace("\ud800", "?")


def test_ordinary_code_and_mathematics_are_shown_as_they_are():
    text = "if a[i] < b[0] and x<=y or x<3: return [n for n in items[KEY + 1]] -> [1, 2]"
    assert defused(text) == text


def test_a_response_that_copies_the_tags_of_an_earlier_request_stays_in_its_place(server):
    grades(server, "No.")
    earlier = server.received[0]["messages"][1]["content"]
    forged = "No." + earlier.partition("No.")[2] + earlier
    grades(server, forged)
    assert [each.replace("\u200b", "") for each in blocks(server.received[0], "assistant")] == [forged]
    assert re.match(r"The code is (\w+)", server.received[0]["messages"][1]["content"])[1] not in forged


def test_the_check_finds_a_judge_that_is_down_refuses_the_key_or_cannot_be_read(server, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "the-judges-key")
    reward = Reward(**JUDGE | {"url": server.url, "token_variable": "JUDGE_KEY"})
    CompositeReward(reward).check_reachable()
    for reply, message in [
        ((401, "the-judges-key is wrong", {}), r"401: .\[hidden\] is"),
        (said("?"), "could not be read"),
    ]:
        server.replies = [reply] * 3
        with pytest.raises(InputError, match=message):
            CompositeReward(reward).check_reachable()
    with reserved_ports(1) as (port,), pytest.raises(EngineError, match="Cannot reach"):
        grades(server, url=f"http://127.0.0.1:{port}/v1")


def test_a_dummy_key_that_a_reply_happens_to_hold_spoils_no_score(server, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "100")
    assert grades(server, "**", token_variable="JUDGE_KEY")[0].reward == 0.2


@pytest.mark.parametrize("reply", [lambda text: (403, text, {}), lambda text: (200, text, {}), said])
@pytest.mark.parametrize("start", [0, 140, 290])
def test_no_part_of_the_key_reaches_an_error(server, monkeypatch, reply, start):
    monkeypatch.setenv("JUDGE_KEY", key := "QZ-the/judges/key")
    (grade,) = grades(server, "*", replies=[reply("." * start + key)] * 3, token_variable="JUDGE_KEY")
    assert "QZ" not in grade.error


def test_a_column_that_only_looks_like_answers_is_no_reference(tmp_path):
    file = write_rows(tmp_path / "a.jsonl", [{"prompt": f"Write about port {n}.", "level": n % 2} for n in range(8)])

    def second_row(reward, **keys):
        rows = read_dataset(TrainSource(path=str(file), **keys), needs_gold=partial(needs_gold, reward))
        row = next(rows.batches()).to_pylist()[1]
        return row["answer"], list(json.loads(row["columns"]))

    assert second_row(Reward(**JUDGE)) == second_row(Reward(parts=[JUDGE, {"name": "format"}])) == ("", ["level"])
    assert second_row(Reward(**JUDGE), answer_column="level") == ("1", [])
    assert second_row(Reward(parts=[JUDGE, {"name": "exact"}])) == ("1", [])
    assert second_row(Reward(name="http", url=JUDGE["url"])) == ("1", ["level"])


def test_whatever_could_change_a_judgement_changes_the_identity():
    def identity(**settings):
        return json.dumps(reward_identity(Reward(**JUDGE | settings)))

    changes = [{}, {"rubric": "Other."}, {"model": "m"}, {"max_score": 5}, {"version": "2"}, {"extra_body": '{"a": 1}'}]
    assert len({identity(**each) for each in changes}) == len(changes)
    assert identity(requests_per_minute=5, concurrency=3, token_variable="JUDGE_KEY") == identity()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (JUDGE | {"rubric": " "}, "needs a `rubric`"),
        (JUDGE | {"extra_body": {"seed": "1"}}, "within single quotes"),
        (JUDGE | {"extra_body": '{"stream": true}'}, "sets `stream` itself"),
        ({"name": "reward_model", "url": JUDGE["url"]}, "needs a `model`"),
    ],
)
def test_settings_that_cannot_work(settings, message):
    with pytest.raises(ValidationError, match=message):
        Reward(**settings)


def test_a_reward_model_has_the_same_score_behind_sglang_and_vllm(server, smollm):
    server.default = lambda _: (200, {"embedding": [0.0]}, {})
    replies = [{"embedding": [2.0]}, {"data": [{"probs": [2.0]}]}, {"embedding": [-1e30]}, {"embedding": [0.3, 0.7]}]
    replies.append({"embedding": [float("-inf")]})

    async def in_turn(grader):
        return [await grader.grade(each) for each in as_submissions(["a", "b", "c", "<|im_end|>", "d"])]

    settings = {"name": "reward_model", "rubric": None, "model": str(smollm), "url": f"{server.url}/classify"}
    *found, two_labels, overflow = with_grader(server, in_turn, [(200, each, {}) for each in replies], **settings)
    assert [each.reward for each in found] == pytest.approx([0.880797, 0.880797, 0])
    assert all("no single score" in each.error for each in (two_labels, overflow)) and server.last[0] == "/classify"
    assert [each["input_ids"].count(2) for each in server.received] == [3] * 5  # <|im_end|>, once for each turn
