import pytest

from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.errors import InputError
from reprise.artifacts.files.documents import read_table
from reprise.artifacts.recipe.sections.evaluation import HarnessTask
from reprise.engines.evaluation.harness import Harness
from reprise.engines.evaluation.requests import HarnessResult
from tests.engines.evaluation.harness_tasks import ROWS, write_task

pytestmark = pytest.mark.integration  # the tiny models come from the engine environment
END = 1


@pytest.fixture(scope="module")
def tokenizer(tiny_models):
    return Tokenizer(tiny_models / "qwen3")


@pytest.fixture
def load(tmp_path, tokenizer):
    def load(kind, rows=ROWS, changes=None, system=None, new_tokens=1, **settings):
        file = write_task(tmp_path, kind, rows, **changes or {})
        return Harness(HarnessTask(task=str(file), **settings), tokenizer, system, context=60, new_tokens=new_tokens)

    return load


def graded(harness, results, folder):
    harness.grade(results, folder / "stored.parquet")
    return read_table(folder / "stored.parquet").to_pydict()


def test_prompts_have_the_training_template_once_and_the_same_examples_each_time(load, tokenizer):
    harness = load("write", system="say 1", few_shot=1)
    words = " ".join(tokenizer.render([{"role": "system", "content": "say 1"}]).split()[:-1])
    (start,), (end,) = tokenizer.encode([words]), tokenizer.encode(["<user> say 0 <end> <assistant>"])
    context = list(harness.requests[0].context)
    assert (context[: len(start)], context[-len(end) :], len(context)) == (start, end, len(start) + 7 + len(end))
    assert load("write", system="say 1", few_shot=1).digest == harness.digest
    assert list(load("write", chat=False).requests[0].context) == tokenizer.encode(["say 0"])[0]


def test_a_choice_keeps_its_tokens_where_it_touches_the_prompt(load, tokenizer):
    requests = load("choose", limit=1).requests
    assert [list(each.continuation) for each in requests] == tokenizer.encode(ROWS[0]["choices"])
    assert {each.context for each in requests} == {tuple(tokenizer.encode(["<user> say 0 <end> <assistant>"])[0])}


def test_the_digest_follows_the_golds_and_the_grading(load):
    strict = {"metric_list": [{"metric": "exact_match", "ignore_case": True}]}
    others = [load("write", [row | {"choices": ["1"]} for row in ROWS]), load("write", changes=strict)]
    assert len({each.digest for each in [load("write"), *others]}) == 3


def test_a_response_ends_at_the_tasks_stop_and_is_graded_by_its_metric(load, tokenizer, tmp_path):
    ids = tokenizer.encode(["0", "1 9 2 3", "2 2 2 2"])
    results = [
        HarnessResult(0, [*ids[0], END]),
        HarnessResult(0, ids[1], cut_off=True),
        HarnessResult(0, ids[2], cut_off=True),
    ]
    stored = graded(load("write", limit=3), results, tmp_path)
    assert (stored["response"], stored["reward"]) == (["0", "1", "2 2 2 2"], [1, 1, 0])
    assert stored["cut_off"] == [False, False, True]


@pytest.mark.parametrize(
    ("new_tokens", "settings", "room"),
    [(2, {}, 4), (30, {}, 30), (500, {}, 55), (30, {"chat": False}, 4), (30, {"max_new_tokens": 9}, 9)],
)
def test_a_chat_model_has_the_room_that_the_recipes_sets_give_it(load, new_tokens, settings, room):
    assert load("write", limit=1, new_tokens=new_tokens, **settings).requests[0].new_tokens == room


def test_a_task_that_wants_only_the_first_tokens_gets_them_whatever_the_room(load, tokenizer, tmp_path):
    harness = load("write", limit=1, new_tokens=30, changes={"generation_kwargs": {"until": ["9"], "max_gen_toks": 1}})
    stored = graded(harness, [HarnessResult(0, tokenizer.encode(["0 1 2 3"])[0], cut_off=True)], tmp_path)
    assert (stored["response"], stored["reward"], stored["cut_off"]) == (["0"], [1], [False])


def test_a_response_is_tokenised_only_if_the_task_wants_its_first_tokens(load, tokenizer, tmp_path, monkeypatch):
    harness, response, encode, encoded = load("write", limit=1), tokenizer.encode(["7 7 7"])[0], tokenizer.encode, []
    monkeypatch.setattr(tokenizer, "encode", lambda texts, **more: encoded.extend(texts) or encode(texts, **more))
    assert graded(harness, [HarnessResult(0, [*response, END])], tmp_path)["response"] == ["7 7 7"]
    assert encoded and "7 7 7" not in encoded


def test_a_continuation_is_right_only_if_it_is_the_greedy_one(load, tmp_path):
    harness = load("go-on", limit=2)
    results = [HarnessResult(-1, harness.requests[0].continuation), HarnessResult(-0.1, [END])]
    assert graded(harness, results, tmp_path)["reward"] == [1, 0]


@pytest.mark.parametrize(
    ("kind", "settings", "advice"),
    [
        ("go-on", {"metric": "perplexity"}, "has acc: set `metric`"),
        ("write", {"metric": "exact_match,strict"}, "Put one of none in `metric`"),
        ("write", {"few_shot": 9}, "Lower its `few_shot`"),
        ("write", {"changes": {"generation_kwargs": {"do_sample": True, "temperature": 1}}}, "samples its responses"),
        ("write", {"changes": {"doc_to_text": "{{ missing }}"}}, "'missing' is undefined"),
        ("write", {"changes": {"unsafe_code": True}}, "marked as unsafe"),
    ],
)
def test_a_task_that_cannot_work_is_refused_when_it_is_loaded(load, kind, settings, advice):
    with pytest.raises(InputError, match=advice):
        load(kind, **settings)
