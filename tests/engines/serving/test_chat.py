"""Prompts, streamed text and tool calls, with SmolLM2's tokenizer and a generator that follows a script."""

import asyncio
import json
import shutil
from functools import cache

import pytest

from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.formats.serving import ServingSettings
from reprise.engines.chat.openai import ApiError, ChatRequest
from reprise.engines.inference.base import Completion
from reprise.engines.serving.chat import Chat, Prompter, split_tool_calls
from reprise.flows.recipe_files import read_recipe
from reprise.tasks.base.model_version import common_system_prompt

pytestmark = pytest.mark.integration  # the tokenizer is downloaded
ASKED = [{"role": "user", "content": "Is {this} 12?"}]
PARAMETERS = {"properties": {"a": {"type": "integer"}, "b": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": PARAMETERS}}]
WITH_TOOLS = """{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for call in m.tool_calls or [] %}{{ call.function.arguments.a }}{% endfor %}
{%- if loop.first and tools %}{{ '\\n# Tools\\n' }}{{ tools | tojson }}{% endif %}<|im_end|>
{% endfor %}<|im_start|>assistant"""


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.setenv("REPRISE_HOME", str(tmp_path / "workspace"))
    own = {"system_prompt": "Be brief.", "max_new_tokens": 200, "prompt_template": None, "stop": ()}
    return ServingSettings.of(read_recipe("demo", [], tmp_path), "float32").model_copy(update=own)


@pytest.fixture
def with_tools(smollm, tmp_path):
    shutil.copytree(smollm, folder := tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors", "onnx"))
    (folder / "chat_template.jinja").write_text(WITH_TOOLS)
    return folder


@cache
def prompter_of(model, settings_json):
    return Prompter(model, ServingSettings.model_validate_json(settings_json))


def respond(model, settings, script, **options):
    """The response, after checking that a stream has the same text; and the stream's parts."""
    prompter, parts = prompter_of(model, settings.model_dump_json()), []
    written = [*prompter.tokenizer.encode([script])[0], prompter.tokenizer.end_of_turn]

    class Scripted:
        async def complete(self, prompt, sampling, seed):
            tokens = written[len(prompt) - len(request.prompt) :][: sampling.max_new_tokens]
            return Completion(tokens, (), (), cut_off=tokens[-1] not in sampling.stop_ids)

    async def note(text):
        parts.append(text)

    chat = Chat(model, settings, prompter, Scripted())
    request = chat.tokenize(ChatRequest.parse({"messages": ASKED} | options))
    whole, streamed = (asyncio.run(chat.respond(request, 0, on_text)) for on_text in (None, note))
    assert (whole.text, whole.tokens, whole.finish_reason) == ("".join(parts), streamed.tokens, streamed.finish_reason)
    return whole, parts


def test_the_prompt_has_the_recipes_templates(smollm, settings):
    tokenizer = Tokenizer(smollm)

    def prompt(messages=ASKED, **changes):
        return Prompter(smollm, settings.model_copy(update=changes)).token_ids(messages)

    def expected(system, user):
        text = f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{user}<|im_end|>\n<|im_start|>assistant\n"
        return tokenizer.encode([text])[0]

    assert prompt() == prompt(prompt_template="{a} {b}") == expected("Be brief.", "Is {this} 12?")
    assert prompt([{"role": "system", "content": "Own."}, *ASKED]) == expected("Own.", "Is {this} 12?")
    assert prompt(prompt_template=r"Q: {a.b} \boxed{x}") == expected("Be brief.", r"Q: Is {this} 12? \boxed{x}")
    assert prompt(templated=True) == tokenizer.encode(["Is {this} 12?"])[0]
    with pytest.raises(ApiError, match="one message"):
        prompt(ASKED * 2, templated=True)


def test_a_system_message_of_all_rows_is_the_models(smollm, with_tools):
    tokenizers = {model: Tokenizer(model) for model in (smollm, with_tools)}

    def common(systems, of_the_recipe=None, model=smollm, tools=None):
        tokenizer = tokenizers[model]
        rows = [[{"role": "system", "content": each}] * bool(each) + ASKED for each in systems]
        return common_system_prompt([tokenizer.render(each, tools) for each in rows], tokenizer, of_the_recipe)

    assert common(["Two\n\nlines"] * 2) == common(["Two\n\nlines"] * 2, "Unused") == "Two\n\nlines"
    assert (common([None, None]), common(["a", "b"]), common(["a", "b"], "c")) == (None, None, "c")
    assert (common(["a"], model=with_tools), common(["a"], "a", with_tools, TOOLS)) == ("a", "a")


def test_a_stream_has_no_half_character_and_no_part_of_a_stop_string(smollm, settings):
    script = "🦜 鸚鵡 says one two three four five six. " * 2
    whole, parts = respond(smollm, settings, script)
    assert (whole.text, whole.finish_reason, len(parts) > 3) == (script, "stop", True)
    for start in range(1, 30, 4):
        stop = script[start : start + 9]
        assert respond(smollm, settings, script, stop=stop)[0].text == script[:start]
    assert respond(smollm, settings.model_copy(update={"stop": (" two",)}), script)[0].text == "🦜 鸚鵡 says one"
    assert respond(smollm, settings, "a b c d e f g", max_tokens=5)[0].finish_reason == "length"


def test_tools_go_into_the_template_and_calls_come_back(with_tools, settings):
    script = 'Adding.\n<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    response, _ = respond(with_tools, settings, script, tools=TOOLS)
    assert (response.text, response.finish_reason) == ("Adding.", "tool_calls")
    assert [call["function"] for call in response.tool_calls] == [{"name": "add", "arguments": '{"a": 1}'}]
    assert respond(with_tools, settings, script, tools=TOOLS, tool_choice="none")[0].text == script

    called = {"role": "assistant", "content": None, "tool_calls": response.tool_calls}
    request = ChatRequest.parse({"messages": [*ASKED, called, {"role": "tool", "content": "2"}], "tools": TOOLS})
    prompter = Prompter(with_tools, settings)
    text = prompter.tokenizer.decode(Chat(with_tools, settings, prompter, None).tokenize(request).prompt)
    assert '"name": "add"' in text and "assistant\n1" in text


def test_calls_in_tags_are_typed_by_the_schema_and_broken_ones_stay_text():
    parameters = "<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>"
    text, (call,) = split_tool_calls(f"<tool_call>\n<function=add>\n{parameters}\n</function>\n</tool_call>", TOOLS)
    assert (text, json.loads(call["function"]["arguments"])) == ("", {"a": 1, "b": "2"})
    for text in (
        "<tool_call>{</tool_call>",
        "<tool_call>[]</tool_call>",
        '<tool_call>{"name": "add"}</tool_call></think>',
    ):
        assert split_tool_calls(text, TOOLS) == (text, [])
