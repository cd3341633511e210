"""`reprise init`, which writes only what passes preflight."""

import json
import math
import shlex
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from reprise.artifacts.data.sets.datasets import read_dataset
from reprise.artifacts.files import model_files
from reprise.engines.accelerators.devices import Device
from reprise.engines.accelerators.npu.accelerator import Npu
from reprise.engines.pools.placement import Devices
from reprise.flows.cli import _execute
from reprise.flows.init import tuning
from reprise.flows.recipe_files import read_recipe
from tests.files import write_rows

# Layers, width, the MLP's width, and heads.
QWEN3 = {
    "0.6B": (28, 1024, 3072, 16),
    "1.7B": (28, 2048, 6144, 16),
    "4B": (36, 2560, 9728, 32),
    "8B": (36, 4096, 12288, 32),
}
TEMPLATE = "{% for each in messages %}{{ each.role }}: {{ each.content }}</s>{% endfor %}"


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """The models' shapes, with a tokenizer that has a token for each word. Qwen3's template can think."""
    words = Tokenizer(models.WordLevel({"?": 0, "</s>": 1}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    folders = {}

    def add(name, shape, template, **config):
        folder = folders[name] = tmp_path_factory.mktemp("model")
        keys = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
        config |= dict(zip(keys, shape, strict=True), max_position_embeddings=8192, tie_word_embeddings=True)
        (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 1e-6, "rope_theta": 1e6}))
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template, "eos_token": "</s>"}))
        words.save(str(folder / "tokenizer.json"))

    llama = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_key_value_heads": 3}
    add(tuning.HOST_MODEL, (30, 576, 1536, 9), TEMPLATE, **llama, vocab_size=49152)
    qwen3 = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "num_key_value_heads": 8, "head_dim": 128}
    for size, shape in QWEN3.items():
        thinking = "{% if enable_thinking %}<think>{% endif %}"
        add(f"Qwen/Qwen3-{size}", shape, TEMPLATE + thinking, **qwen3, vocab_size=151936)
    return folders


@pytest.fixture
def init(tmp_path, monkeypatch, hub):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REPRISE_HOME", str(tmp_path / "workspace"))
    monkeypatch.setattr(model_files, "_download", lambda name, *_, **__: hub[name])

    def run(*arguments):
        on_devices = any(each.startswith("pool.accelerator") for each in arguments)
        outcome = _execute(["init", *arguments, *([] if on_devices else ["pool.accelerator=cpu"])])
        return outcome.problem or read_recipe(outcome.data["recipe"], [], Path.cwd())

    return run


def write(name, row, count=40, start=0):
    Path(name).parent.mkdir(exist_ok=True)
    write_rows(Path(name), [row(n) for n in range(start, start + count)])
    return name


def sums(n):
    return {"question": f"What is {n} + {n}?", "answer": 2 * n}


def worked(n):
    return {"question": f"What is {n} + {n}?", "answer": f"Adding a number to itself doubles it.\n#### {2 * n}"}


def tickets(n):
    return {"text": f"Ticket {n} is about my card", "intent": ("no", "null", "a: b, #c", "025")[n % 4]}


def chat(n):
    turns = {"system": "Be kind.", "user": f"Greet guest {n}", "assistant": f"Welcome to the house, guest {n}."}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}


def first_row(source):
    dataset = read_dataset(source, supervised=True)
    row = next(dataset.batches()).to_pylist()[0]
    return json.loads(row["messages"])[-1]["content"], json.loads(row["reply"])[0]["content"]


def algorithms(recipe):
    return [each.algorithm.name for each in recipe.each_phase().values()]


def test_without_data_it_takes_the_built_in_problems(init):
    assert init().data.train.path == "builtin:word-problems/train"
    assert "--force" in init()


@pytest.mark.parametrize(
    ("row", "reward", "phases", "in_prompt"),
    [
        (tickets, "label", ["sft"], "025; a: b, #c; no; null"),
        (lambda n: {"question": f"Essay {n}", "answer": "ABC"[n % 3]}, "label", ["sft"], "A, B, C"),
        (lambda n: {"input": f"Guest {n}", "output": {"name": f"G{n}", "age": n}}, "json", ["sft"], "name, age"),
        (lambda n: {"question": f"{n}? A. x B. y", "answer": "AB"[n % 2]}, "multiple_choice", ["sft"], "letter"),
        (sums, "math", ["grpo"], "\\boxed"),
        (worked, "math", ["sft", "grpo"], None),
        (chat, "f1", ["sft"], None),
        (lambda n: {"english": f"The cat {n} sleeps", "french": f"Le chat {n} dort"}, "f1", ["sft"], None),
    ],
    ids=range(8),
)
def test_the_answers_choose_the_reward_the_phases_and_the_prompt(init, row, reward, phases, in_prompt):
    recipe = init(write("rows.jsonl", row))
    assert (recipe.reward.name, algorithms(recipe)) == (reward, phases)
    assert in_prompt in recipe.data.system_prompt if in_prompt else recipe.data.system_prompt is None
    assert recipe.promote.brevity_counts == (reward in ("label", "json", "multiple_choice"))


@pytest.mark.parametrize("override", ["data.system_prompt=Explain.", "data.template_options.enable_thinking=true"])
def test_brevity_does_not_count_where_the_model_is_asked_for_more(init, override):
    assert not init(write("rows.jsonl", tickets), "--model", "Qwen/Qwen3-0.6B", override).promote.brevity_counts


def test_labels_stay_text_are_listed_once_and_have_room(init):
    recipe = init(write("rows.jsonl", lambda n: tickets(n) | ({"intent": "NO."} if n == 0 else {})))
    assert recipe.reward.labels == ("025", "a: b, #c", "no", "null")
    assert 8 < recipe.rollout.max_new_tokens <= 32


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            lambda n: {"Body": f"Al has {n} figs", "Question": "How many?", "Equation": f"{n} * 1", "Answer": n},
            ("Al has 0 figs\nHow many?", "0 * 1 = 0"),
        ),
        (
            lambda n: {"question": f"Q{n}", "A": "one", "B": "two", "answer": "AB"[n % 2]},
            ("Q0\nA. one\nB. two", "A"),
        ),
        (lambda n: {"question": f"Q{n}", "choices": ["one", "two"], "answer": n % 2}, ("Q0\n0. one\n1. two", "0")),
        (
            lambda n: {"premise": f"P{n}", "hypothesis": "H", "label": ("yes", "no")[n % 2]},
            ("premise: P0\nhypothesis: H", "yes"),
        ),
        (
            lambda n: sums(n) | {"rationale": "Adding a number to itself doubles it."},
            ("What is 0 + 0?", "Adding a number to itself doubles it.\n#### 0"),
        ),
    ],
    ids=range(5),
)
def test_a_problem_in_several_columns_stays_whole(init, row, expected):
    recipe = init(write("rows.jsonl", row))
    assert first_row(recipe.data.train) == expected
    assert recipe.eval.sets[0].prompt_template == recipe.data.train.prompt_template


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        (lambda n: sums(n) | {"the facts": "All the numbers here are whole"}, "All the numbers here are whole What is"),
        (lambda n: {"shop": "x", "what's said": f"It broke after {n} days", "team": "ab"[n % 2]}, "It broke"),
    ],
    ids=range(2),
)
def test_where_it_cannot_tell_the_command_that_it_prints_works(init, row, prompt):
    problem = init(write("my rows.jsonl", row))
    command = next(line for line in problem.splitlines() if line.startswith("  reprise init"))
    assert first_row(init(*shlex.split(command)[2:]).data.train)[0].startswith(prompt)


def test_options_of_any_number(init):
    def row(n):
        return {"question": f"Q{n}", "options": list("uvwxyz" * 2)[: 2 + n % 11], "answer": "ABCDEFGHIJKL"[1 + n % 11]}

    recipe = init(write("rows.jsonl", row))
    assert (recipe.reward.name, first_row(recipe.data.train)) == ("multiple_choice", ("Q0\nA. u\nB. v", "B"))
    assert "L" in recipe.reward.choices


def test_rows_without_answers_take_a_reward_that_needs_none(init):
    write("rows.jsonl", lambda n: {"prompt": f"Describe port {n}.", "rules": ["short"]}, count=200)
    assert "reward.name=mine.py:score" in init()
    Path("mine.py").write_text("def score(response, answer, rules): return len(response) < 99")
    recipe = init("reward.name=mine.py:score")
    assert (algorithms(recipe), recipe.data.train.answer_column) == (["grpo"], None)
    assert recipe.rollout.max_new_tokens == tuning.reasoning_tokens(True, False)


@pytest.mark.parametrize("others", [{}, {"topic": "ports", "language": "en"}])
def test_prompts_alone_lead_to_a_judge(init, others):
    write("rows.jsonl", lambda n: {"prompt": f"Describe port {n}.", **others}, count=200)
    (command,) = [line for line in init().splitlines() if "reward.name=judge" in line]
    recipe = init(*shlex.split(command.replace("HOST:PORT", "127.0.0.1:1"))[2:])
    assert (algorithms(recipe), recipe.reward.name) == (["grpo"], "judge")


@pytest.mark.parametrize(("column", "algorithm"), [("topic", "grpo"), ("response", "sft")])
def test_beside_a_judge_no_column_is_guessed_to_be_what_sft_teaches(init, column, algorithm):
    write("rows.jsonl", lambda n: {"prompt": f"Describe port {n}.", column: "ab"[n % 2]}, count=200)
    assert algorithms(init("reward.name=judge", "reward.url=http://127.0.0.1:1", "reward.rubric=Hm")) == [algorithm]


def test_files_beside_the_data_are_held_out_and_each_has_one_use(init):
    for index, part in enumerate(["train", "test", "dev"]):
        write(f"bank-{part}.jsonl", tickets, count=120, start=120 * index)

    def names(recipe):
        return [Path(each.path).stem for each in (*recipe.eval.sets, *recipe.validation.sets)]

    recipe = init()
    assert (names(recipe), recipe.promote.name, recipe.data.overlap) == (["bank-test", "bank-dev"], "bank", "drop")
    recipe = init("--force", "--eval", "./bank-dev.jsonl")
    assert (names(recipe), recipe.validation.sets[0].share) == (["bank-dev", "bank-train"], 0.1)
    assert "cannot both" in init("--force", "--eval", "bank-dev.jsonl", "--validation", "bank-dev.jsonl")


@pytest.mark.parametrize("data", ["shop/rows.jsonl", "shop", "shop/*.jsonl"])
def test_without_such_files_shares_are_held_out(init, data):
    write("shop/rows.jsonl", tickets, count=200)
    recipe = init(data, "-o", "elsewhere/recipe.yaml")
    sizes = [read_dataset(each).rows for each in (*recipe.eval.sets, *recipe.validation.sets)]
    assert (sizes, recipe.promote.name) == ([pytest.approx(50, abs=15), pytest.approx(20, abs=12)], "shop")


def test_a_folders_test_split_is_used(init):
    write("data/train.jsonl", sums)
    write("data/test.jsonl", sums, count=30, start=40)
    assert read_dataset(init("data").eval.sets[0]).rows == 30


def test_a_cpu_gets_a_time_budget_only_for_much_data(init):
    assert init(write("a.jsonl", chat)).train.max_minutes is None
    long = write("b.jsonl", lambda n: {"prompt": f"Story {n}", "response": "Once more. " * 400}, count=200)
    recipe = init(long, "--force")
    assert recipe.train.max_minutes and recipe.rollout.max_new_tokens > 1200


def test_overrides_hold(init):
    recipe = init(write("rows.jsonl", worked), "algorithm.name=sft", "train.steps=3", "reward.name=exact")
    assert (algorithms(recipe), recipe.steps_for(40), recipe.reward.name) == (["sft"], 3, "exact")


@pytest.mark.parametrize(
    ("overrides", "validations"),
    [
        ("train.epochs=2", 2),
        ("train.epochs=2.5 train.batch_size=8", 3),
        ("train.epochs=3 train.steps=4", None),
        ("train.epochs=2 validation.every=null", None),
        ("train.epochs=8", None),
    ],
)
def test_a_cpu_validates_once_per_epoch_where_that_is_less_often(init, overrides, validations):
    write("rows-train.jsonl", tickets, count=128)
    write("rows-test.jsonl", tickets, start=128)
    write("rows-dev.jsonl", tickets, start=168)
    recipe = init(*overrides.split())
    every = recipe.validation.every
    assert (every and math.ceil(recipe.steps_for(128) / every)) == validations


def test_the_held_out_sets_follow_the_overrides(init):
    recipe = init(write("rows.jsonl", tickets, count=80), "eval.sets.0.share=0.3", "validation.sets.0.share=0.2")
    assert [each.share for each in (*recipe.eval.sets, *recipe.validation.sets)] == [0.3, 0.2]


def test_the_prompt_lists_the_users_labels(init):
    recipe = init(write("rows.jsonl", lambda n: tickets(n) | {"intent": "ab"[n % 2] * 2}), "reward.labels=[aa,bb,cc]")
    assert "aa, bb, cc" in recipe.data.system_prompt


@pytest.mark.parametrize(
    ("override", "backend"),
    [("train.lora.rank=8", "fsdp"), ("train.lora.rank=0", "megatron"), ("train.offload_weights=true", "fsdp")],
)
def test_the_trainer_follows_the_overrides(init, override, backend):
    assert init(write("rows.jsonl", tickets), override).train.backend == backend


def test_the_ranks_divide_an_updates_responses(init, monkeypatch):
    npus(monkeypatch, 8)
    recipe = init(write("rows.jsonl", sums), "pool.accelerator=npu", "rollout.samples=3", "train.updates_per_step=4")
    assert (recipe.train.parallel.data, recipe.rollout.replicas) == (3, 5)


def npus(monkeypatch, count, gib=64):
    monkeypatch.setattr(Npu, "detect", lambda _: [Device(str(n), "Chip", gib, gib, model="910b") for n in range(count)])


@pytest.mark.parametrize(("count", "training"), [(1, 1), (2, 1), (7, 2), (8, 4)])
def test_every_device_gets_work_in_each_phase(init, monkeypatch, count, training):
    npus(monkeypatch, count)
    sft, rl = init(write("rows.jsonl", worked), "pool.accelerator=npu").each_phase().values()
    assert (rl.pool.device, Devices.of(rl).in_use, rl.train.parallel.ranks) == ("910b", count, training)
    assert (sft.train.parallel.ranks, Devices.of(sft).in_use) == (count, count)


@pytest.mark.parametrize(("count", "gib", "size"), [(1, 24, "0.6B"), (1, 64, "1.7B"), (8, 80, "8B")])
def test_the_model_suits_the_memory(init, monkeypatch, count, gib, size):
    npus(monkeypatch, count, gib)
    recipe = init(write("rows.jsonl", tickets), "pool.accelerator=npu")
    assert (recipe.model.path, recipe.data.template_options) == (f"Qwen/Qwen3-{size}", {"enable_thinking": False})
    assert recipe.train.optimizer.learning_rate == tuning.sft_rate(QWEN3[size][1])


def test_a_model_thinks_if_the_data_does(init):
    write("rows.jsonl", lambda n: {"prompt": f"Greet {n}", "response": f"<think>Be kind.</think>Hello, guest {n}"})
    assert init("--model", "Qwen/Qwen3-0.6B").data.template_options == {"enable_thinking": True}


def test_nothing_is_written_that_cannot_run(init):
    write("a.jsonl", sums)
    write("b.jsonl", lambda n: {"x": "1", "y": "2", "z": "3"})
    write("c.jsonl", sums, count=3)
    assert "could each be the data" in init()
    assert "b.jsonl" in init("a.jsonl", "--eval", "b.jsonl")
    assert "too few rows" in init("c.jsonl")
    assert not list(Path().glob("*recipe*"))


def coding(n):
    return {
        "text": f"Write a function that gives the number {n}.",
        "code": f"# This is the one and only solution\ndef give(): return {n}",
        "test_list": [f"assert give() == {n}"],
    }


def contest(n):
    tests = json.dumps({"inputs": [""], "outputs": [str(n)]})
    return {"prompt": [{"role": "user", "content": f"Print {n}."}], "reward_model": {"ground_truth": tests}}


@pytest.mark.parametrize("row", [coding, contest])
def test_rows_with_tests_get_rl_with_the_code_reward(init, row):
    recipe = init(write("problems.jsonl", row))
    assert (recipe.reward.name, algorithms(recipe), recipe.promote.brevity_counts) == ("code", ["grpo"], False)
    assert ("standard input" in recipe.data.system_prompt) == (row is contest)
    for checked in ("problems.jsonl", "recipe.yaml"):
        outcome = _execute(["data", "check", checked])
        assert outcome.exit_code == 0 and "prompt_template" not in outcome.text


def test_the_prompt_for_code_fits_rows_of_both_kinds_and_says_what_can_be_imported(init, tmp_path):
    def row(n):
        tests = {"inputs": [[n]], "outputs": [n]} | ({"fn_name": "same"} if n % 2 else {})
        return {"question": f"Repeat {n}.", "input_output": json.dumps(tests)}

    prompt = init(write("problems.jsonl", row)).data.system_prompt
    assert "standard output, unless it names a function" in prompt and "only the standard library" in prompt
    (tmp_path / "recipe.yaml").unlink()
    assert "library" not in init("problems.jsonl", f"reward.libraries={tmp_path}").data.system_prompt


def test_code_is_refused_on_a_machine_without_a_sandbox(init, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "apt install bubblewrap" in init(write("problems.jsonl", coding))


def test_a_response_has_room_to_repeat_the_starter_code(init):
    def row(n):
        starter = f'def give():\n    """Gives {n}.{" Really" * 500}"""\n'
        return {"prompt": starter, "entry_point": "give", "test": f"def check(f):\n    assert f() == {n}"}

    assert init(write("problems.jsonl", row)).rollout.max_new_tokens > 500 + tuning.reasoning_tokens(True, False)
