"""The chat template, the cache of tokens, and the file of prompts."""

import pytest
import tokenizers

from reprise.artifacts.data.sets import datasets
from reprise.artifacts.data.tokens import tokenising
from reprise.artifacts.data.tokens.prompts import Prompt, read_prompts, write_prompts
from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.data import Data
from reprise.artifacts.store.workspace import Workspace
from tests.artifacts.data.sets import TEMPLATE, WORDS, save_tokenizer
from tests.files import write_rows


@pytest.fixture
def model(tmp_path):
    return save_tokenizer(tmp_path / "model")


@pytest.fixture
def tokenise(tmp_path, model):
    def tokenise(prompts, model=model, templated=False, more=(), **settings):
        file = write_rows(tmp_path / "rows.jsonl", [{"prompt": each, "answer": 1, **dict(more)} for each in prompts])
        data = Data(train={"path": str(file), "templated": templated}, **settings)
        batches = tokenising.DatasetTokenizer(model, data, Workspace(tmp_path)).of(datasets.read_dataset(data.train))
        return [row for _, tokens in batches for row in tokens.to_pylist()]

    return tokenise


def words(prompt):
    return " ".join(WORDS[token] for token in prompt["token_ids"])


@pytest.mark.integration
def test_ids_are_those_of_tokenizer_json(smollm):
    # transformers' AutoTokenizer drops this model's digit splitting, and gives other ids for these.
    texts = ["x =  42\n\n17", "a\n 5"]
    declared = tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json"))
    assert Tokenizer(smollm).encode(texts) == [declared.encode(text).ids for text in texts]


@pytest.mark.integration
def test_the_template_is_applied_once_and_a_rows_own_system_message_wins(tokenise, smollm):
    own = [{"role": "system", "content": "Own"}, {"role": "user", "content": "{{ Q }}"}]
    prompts = tokenise(["{{ Q }}", own], smollm, system_prompt="Ours")
    assert [prompt["text"] for prompt in prompts] == [
        f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{{{{ Q }}}}<|im_end|>\n<|im_start|>assistant\n"
        for system in ("Ours", "Own")
    ]
    assert prompts[0]["token_ids"].count(1) == 3


def test_there_is_one_bos_even_if_the_prompt_had_the_template(tokenise):
    (prompt,) = tokenise(["say 1"])
    assert words(prompt) == "<s> <user> say 1 <end> <assistant>"
    with pytest.raises(InputError, match="line 2: the prompt has the chat template already"):
        tokenise(["say 1", prompt["text"]])
    messages = '[{"role": "user", "content": "<s> <user> say 1 <end> <assistant>"}]'
    assert tokenise([prompt["text"]], templated=True) == [prompt | {"messages": messages}]


def test_options_reach_the_first_turn_and_later_ones(tokenise, model):
    (calm,), (thinking,) = (tokenise(["1"], template_options={"enable_thinking": each}) for each in ("False", "on"))
    assert words(calm) == f"{words(thinking)} <calm>"
    later = Tokenizer(model, {"enable_thinking": False}).render_after_reply([{"role": "user", "content": "2"}])
    assert later == " <end> <user> 2 <end> <assistant> <calm>"
    with pytest.raises(InputError, match="has no option `thinking`"):
        tokenise(["1"], template_options={"thinking": "false"})


def test_a_rows_tools_reach_the_template_with_their_keys_in_order(tokenise):
    (prompt,) = tokenise(["1"], more={"tools": [{"type": "function", "name": "add", "absent": None}]})
    assert prompt["text"].startswith('<s> <tools> [{"type": "function", "name": "add"}] <user>')


def test_only_what_has_changed_is_tokenised_again(tokenise, model, tmp_path, monkeypatch):
    encoded, encode = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda self, texts: encoded.extend(texts) or encode(self, texts))
    monkeypatch.setattr(datasets, "_BATCH_ROWS", 2)

    def work(*prompts, **settings):
        encoded.clear()
        assert [each["text"].split()[-3] for each in tokenise(prompts, **settings)] == list(prompts)
        return len(encoded)

    assert [work("1", "2"), work("1", "2"), work("1", "2", "3"), work("1", "2", system_prompt="say")] == [2, 0, 1, 2]
    for entry in (tmp_path / "tokens").iterdir():
        entry.write_bytes(entry.read_bytes()[:-9])
    assert work("1", "2") == 2
    (model / "chat_template.jinja").write_text(f"say {TEMPLATE}")
    assert work("1", "2") == 2 and encoded[0].startswith("say")


@pytest.mark.integration
def test_processes_keep_the_order_and_name_a_failing_row(tokenise, monkeypatch):
    monkeypatch.setattr(tokenising, "_ROWS_WORTH_A_PROCESS", 1)
    monkeypatch.setattr(tokenising.loky, "cpu_count", lambda: 2)
    monkeypatch.setattr(datasets, "_BATCH_ROWS", 3)
    numbers = list(map(str, range(40)))
    monkeypatch.setattr(Tokenizer, "encode", None)  # only other processes can do the work
    with pytest.raises(InputError, match="line 41: the prompt has"):
        tokenise([*numbers, "<s> 1"])
    assert [words(each).split()[2] for each in tokenise(numbers[:39])] == numbers[:39]


def test_stored_prompts_behave_as_the_list_that_was_written(tmp_path):
    written = [Prompt(row, "Q", [row] * (1 + row % 700), "025", "set", '{"a": 1}') for row in range(1100)]
    write_prompts(written, tmp_path / "prompts.parquet")
    stored = read_prompts(tmp_path / "prompts.parquet")
    assert list(stored) == written and len(stored) == 1100 and stored.longest() == written[699]
    for index in (0, 511, 512, 1099, -1, slice(510, 515)):
        assert stored[index] == written[index]
    with pytest.raises(IndexError):
        stored[1100]
