"""Responses and loss masks. `CHAT_TEMPLATES=FOLDER` also tries the ChatML templates in that folder."""

import json
import os
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import PreTrainedTokenizerFast

from reprise.artifacts.data.sets.datasets import read_dataset
from reprise.artifacts.data.sets.row_sets import RowSet
from reprise.artifacts.data.tokens.prompts import read_prompts, write_prompt_batches
from reprise.artifacts.data.tokens.tokenising import DatasetTokenizer
from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.data import Data
from reprise.artifacts.store.workspace import Workspace
from tests.artifacts.data.sets import WORDS, examples, save_tokenizer
from tests.files import write_rows

# Like Qwen3.5's, it keeps thinking only after the user's last message, joins tool results, and opens the think block.
THINKING = """
{%- set last = namespace(user=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index %}{% endif %}{% endfor %}
{%- if tools %}{{ '<|im_start|>system\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{%- for m in messages %}
{%- if m.role != 'tool' or loop.previtem.role != 'tool' %}{{ '<|im_start|>' + m.role + '\\n' }}{% endif %}
{%- if m.role == 'assistant' and loop.index > last.user %}
{{- '<think>\\n' + m.reasoning_content | default('') + '\\n</think>\\n\\n' }}
{%- endif %}
{{- m.content }}
{%- for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | items | list }}{% endfor %}
{%- if m.role != 'tool' or loop.last or loop.nextitem.role != 'tool' %}{{ '<|im_end|>\\n' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>\\n' }}
{%- if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}
{%- endif %}"""
TEMPLATES = {"thinking": THINKING}
if folder := os.environ.get("CHAT_TEMPLATES"):
    TEMPLATES |= {file.stem: file.read_text() for file in sorted(Path(folder).glob("*.jinja"))}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


CHAT = [said("user", "Hi"), said("assistant", "Hello é!"), said("user", "Hello é!"), said("assistant", "assistant")]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"a": "number"}}}]
WITH_TOOLS = [
    said("system", "Be exact."),
    *CHAT[:3],
    said("assistant", "", tool_calls=[call("add", {"a": 1}), call("look", {"city": "Köln"})]),
    said("tool", "1"),
    said("tool", "rain"),
    said("assistant", "It rains."),
]


@pytest.fixture(scope="module")
def reference(smollm):
    return PreTrainedTokenizerFast.from_pretrained(smollm)


@pytest.fixture
def stored(tmp_path, smollm):
    def stored(rows, template=None, model=None, supervised=True, source=(), **settings):
        if template:
            (model := tmp_path / "model").mkdir(exist_ok=True)
            (model / "tokenizer.json").write_bytes((smollm / "tokenizer.json").read_bytes())
            (model / "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>"}')
            (model / "chat_template.jinja").write_text(template)
        data = Data(train={"path": str(write_rows(tmp_path / "rows.jsonl", rows)), **dict(source)}, **settings)
        own = RowSet("train", [read_dataset(data.train, supervised=supervised)])
        batches = own.prompts(DatasetTokenizer(model or smollm, data, Workspace(tmp_path)), tmp_path)
        write_prompt_batches((batch for _, batch in batches), tmp_path / "prompts.parquet")
        return list(read_prompts(tmp_path / "prompts.parquet"))

    return stored


def learnt(prompt):
    return [token for token, loss in zip(prompt.response_ids, prompt.loss_mask, strict=True) if loss]


@pytest.mark.integration
def test_tokens_and_mask_are_transformers_on_smollm2s_template(stored, reference):
    marked = reference.chat_template.replace(
        "+ message['content'] + '<|im_end|>' + '\n'}}",
        "}}{% if message.role == 'assistant' and message.weight != 0 %}"
        "{% generation %}{{ message.content + '<|im_end|>' }}{% endgeneration %}"
        "{% else %}{{ message.content + '<|im_end|>' }}{% endif %}{{ '\n' }}",
    )
    unweighted = [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]
    chats = [CHAT[:2], CHAT, [said("system", "Own"), *CHAT], unweighted, CHAT[:2] + unweighted, CHAT[:2] + CHAT[1:2]]
    for chat, prompt in zip(chats, stored([{"messages": each} for each in chats]), strict=True):
        wanted = reference.apply_chat_template(chat, chat_template=marked, return_assistant_tokens_mask=True)
        assert prompt.token_ids + prompt.response_ids == wanted["input_ids"][:-1]
        assert [0] * len(prompt.token_ids) + prompt.loss_mask == wanted["assistant_masks"][:-1]
        assert prompt.loss_mask[0]


@pytest.mark.integration
@pytest.mark.parametrize("thinks", [True, False])
@pytest.mark.parametrize("name", TEMPLATES)
def test_templates_that_rewrite_earlier_turns(stored, reference, name, thinks):
    template = TEMPLATES[name]
    options = {"enable_thinking": thinks} if "enable_thinking" in template else {}
    chats = [CHAT[:2], CHAT, WITH_TOOLS, WITH_TOOLS[:5]]
    if thinks:
        chats += [
            [each | {"reasoning_content": "Hm."} if each["role"] == "assistant" else each for each in chat]
            for chat in chats
        ]
        chats.append([CHAT[0], said("assistant", "<think>\nHm.\n</think>\n\nYes")])
    rows = [{"messages": each, "tools": TOOLS} for each in chats]
    prompts, asked = (stored(rows, template, supervised=each, template_options=options) for each in (True, False))

    def render(chat, **more):
        return reference.apply_chat_template(chat, TOOLS, chat_template=template, tokenize=False, **options, **more)

    supplied = re.escape(render(CHAT[:1], add_generation_prompt=True).rpartition("assistant\n")[2])
    for chat, prompt in zip(chats, prompts, strict=True):
        replies = re.findall(rf"<\|im_start\|>assistant\n(?:{supplied})?(.*?<\|im_end\|>)", render(chat), re.DOTALL)
        assert reference.decode(prompt.token_ids + prompt.response_ids) + "\n" == render(chat)
        assert reference.decode(learnt(prompt)) == "".join(replies)
    assert prompts[0].token_ids == asked[0].token_ids and not asked[0].response_ids


@pytest.mark.integration
def test_a_template_that_always_ends_with_the_assistants_header(stored, tmp_path):
    chat = [said("user", "1"), said("assistant", "2 3"), said("user", "4"), said("assistant", "5"), said("user", "6")]
    (prompt,) = stored([{"messages": chat}], model=save_tokenizer(tmp_path / "tiny"), system_prompt="say")
    parts = (" ".join(WORDS[token] for token in ids) for ids in (prompt.token_ids, prompt.response_ids, learnt(prompt)))
    assert list(parts) == [
        "<s> <system> say <end> <user> 1 <end> <assistant>",
        "2 3 <end> <user> 4 <end> <assistant> 5 <end>",
        "2 3 <end> 5 <end>",
    ]


@pytest.mark.integration
@pytest.mark.parametrize(
    ("row", "source", "response", "answer"),
    [
        ({"question": "Q", "answer": "3 * 4\n#### 12"}, {}, "3 * 4\n#### 12", "12"),
        ({"problem": "Q", "solution": r"So \boxed{2}", "answer": 2}, {}, r"So \boxed{2}", "2"),
        ({"question": "Q", "answer": {"b": "é", "a": 1}}, {}, '{"b": "é", "a": 1}', '{"b": "é", "a": 1}'),
        ({"question": "Q", "answer": ["x", "y"]}, {}, "x", '["x", "y"]'),
        ({"question": "Q", "sum": "1+1", "answer": 2}, {"response_template": "{sum} = {answer}"}, "1+1 = 2", "2"),
        ({"question": "Q", "why": "So.", "output": "No", "answer": 2}, {"response_column": "why"}, "So.", "2"),
        ({"prompt": CHAT[:3], "completion": [said("assistant", "Yes")]}, {}, "Yes", "Yes"),
        ({"instruction": "Add.", "input": "1 1", "output": "2"}, {}, "2", "2"),
        ({"messages": [CHAT[0], said("assistant", "<think>Hm</think> 2")]}, {}, "<think>Hm</think> 2", "2"),
        ({"messages": CHAT[:2], "answer": 7}, {"prompt_template": "{messages}!"}, "Hello é!", "7"),
        ({"prompt": "<|im_start|>Q\n", "answer": 2}, {"templated": True}, "2", "2"),
    ],
)
def test_the_response_follows_the_prompt_of_evaluation(stored, reference, row, source, response, answer):
    (prompt,), (asked,) = (stored([row], supervised=each, source=source) for each in (True, False))
    assert reference.decode(prompt.response_ids) == f"{response}<|im_end|>" and all(prompt.loss_mask)
    assert (prompt.token_ids, prompt.answer, asked.answer) == (asked.token_ids, answer, answer)


def test_alpacas_input_follows_its_instruction(tmp_path):
    rows = [{"instruction": "Add.", "input": each, "output": "2"} for each in [""] * 100 + ["1 1"]]
    *_, without, last = examples(write_rows(tmp_path / "a.jsonl", rows))
    assert [json.loads(each["messages"])[0]["content"] for each in (without, last)] == ["Add.", "Add.\n\n1 1"]


def test_every_way_to_write_tool_calls_reads_alike(tmp_path):
    as_text = [
        call(each["function"]["name"], json.dumps(each["function"]["arguments"]))
        for each in WITH_TOOLS[4]["tool_calls"]
    ]
    openai = [*WITH_TOOLS[:4], said("assistant", None, tool_calls=as_text), *WITH_TOOLS[5:]]
    speakers = ["human", "gpt", "human", "function_call", "observation", "observation", "gpt"]
    values = [each["content"] or json.dumps([own["function"] for own in as_text]) for each in WITH_TOOLS[1:]]
    sharegpt = [{"from": speaker, "value": value} for speaker, value in zip(speakers, values, strict=True)]
    pq.write_table(pa.Table.from_pylist([{"messages": WITH_TOOLS}]), tmp_path / "a.parquet")
    for file in (
        tmp_path / "a.parquet",
        write_rows(tmp_path / "b.jsonl", [{"messages": openai}]),
        write_rows(tmp_path / "c.jsonl", [{"conversations": sharegpt, "system": "Be exact."}]),
    ):
        (row,) = examples(file)
        assert (json.loads(row["messages"]), row["answer"]) == (WITH_TOOLS[:-1], "It rains.")


def test_a_final_tool_call_is_the_answer_as_json(tmp_path):
    calls = ([call("add", each)] for each in ({"b": 2, "a": 1}, '{"a":1,"b":2}'))
    rows = [{"messages": [CHAT[0], said("assistant", None, tool_calls=each)]} for each in calls]
    answers = {each["answer"] for each in examples(write_rows(tmp_path / "a.jsonl", rows))}
    assert answers == {'{"arguments": {"a": 1, "b": 2}, "name": "add"}'}


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (said("assistant", "A", weight=0), "has no reply"),
        (said("assistant", "A", weight=0.5), "must be 0 or 1"),
        (said("assistant", " "), "empty reply"),
        (said("narrator", "A"), "the role `narrator`"),
        (said("assistant", "", tool_calls=[call("add", "{1")]), "`arguments` are not a JSON object"),
    ],
)
def test_a_broken_conversation_is_named(tmp_path, reply, message):
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        examples(write_rows(tmp_path / "a.jsonl", [{"messages": CHAT}, {"messages": [CHAT[0], reply]}]))


@pytest.mark.integration
@pytest.mark.parametrize(
    ("reply", "template", "message"),
    [
        (said("assistant", "A<|im_end|>B"), None, "exactly one"),
        (WITH_TOOLS[4], None, "leaves out tool calls"),
        (said("assistant", "A", reasoning_content="Hm"), THINKING, "turns thinking off"),
        (CHAT[1], THINKING.replace("loop.index > last.user", "false"), "loss mask cannot be found"),
        (CHAT[1], THINKING.replace("<|im_end|>", ""), "does not end a reply"),
    ],
    ids=lambda each: each if isinstance(each, str) and len(each) < 30 else "",
)
def test_a_row_that_cannot_be_masked_is_refused(stored, reply, template, message):
    options = {"enable_thinking": False} if template else {}
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        stored([{"messages": [CHAT[0], reply]}], template, template_options=options)
