"""A model's tokenizer, exactly as its tokenizer.json declares it."""

import os
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from reprise.artifacts.data.parsing.messages import Message
from reprise.artifacts.data.tokens.image_processor import image_marks
from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.data import TemplateOptions

REPLY_MARK = "REPRISE-REPLY"
"""Stands for a reply in a rendered conversation, to show what the chat template puts around it."""
_SET_BY_REPRISE = ("messages", "tools", "documents", "add_generation_prompt", "continue_final_message", "tokenize")
# Some tokenizers call these special, though a model writes them and its reader needs them: <think>, [TOOL_CALLS].
_PART_OF_A_RESPONSE = re.compile(
    r"think|thought|reason|tool|function|call|invoke|arg|param|python|code|action|channel|answer|solution|(?<![a-z])box",
    re.IGNORECASE,
)


class Tokenizer:
    """Uses transformers only for the chat template, since AutoTokenizer rebuilds some tokenizers and changes ids."""

    def __init__(self, model: Path, options: TemplateOptions | None = None) -> None:
        """`options` are variables of the chat template."""
        self._model = model
        self._options = options or {}
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
        except Exception as error:  # tokenizers raises nothing narrower
            raise InputError(f"Cannot read {model / 'tokenizer.json'}: {error}. Download it again.") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, texts: Sequence[str], *, special_tokens: bool = False) -> list[list[int]]:
        """A rendered prompt has the special tokens that its template wants, so by default none is added."""
        return [each.ids for each in self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=special_tokens)]

    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str:
        """Special tokens that mark thinking, tool calls or answers are always kept."""
        left_out = frozenset() if special_tokens else self._framing
        return self._tokenizer.decode([each for each in ids if each not in left_out], skip_special_tokens=False)

    @cached_property
    def _framing(self) -> frozenset[int]:
        added = self._tokenizer.get_added_tokens_decoder().items()
        return frozenset(n for n, each in added if each.special and not _PART_OF_A_RESPONSE.search(each.content))

    @property
    def ids(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    @cached_property
    def image_marks(self) -> frozenset[int]:
        return frozenset(image_marks(self._model))

    def spell(self, ids: Sequence[int]) -> str:
        return "".join(map(self._tokenizer.id_to_token, ids))

    def render(self, messages: list[Message], tools: list[Any] | None = None, *, generation_prompt: bool = True) -> str:
        return self._templater.apply_chat_template(
            messages, tools, tokenize=False, add_generation_prompt=generation_prompt, **self._options
        )

    def render_started(self, messages: list[Message], tools: list[Any] | None) -> tuple[str, str]:
        """A prompt whose last message the model continues, and as much of that message as ends it."""
        *earlier, started = messages
        text = started["content"]
        if "<think>" in text and "</think>" not in text:
            # Templates take a thought that is not closed for the answer, and put an empty one before it.
            prompt, text = self.render(earlier, tools), text.lstrip()
            return re.sub(r"<think>\s*(</think>\s*)?$", "", prompt) + text, text
        prompt = self._templater.apply_chat_template(
            messages, tools, tokenize=False, continue_final_message=True, **self._options
        )
        forms = (text, text.strip(), text.rpartition("</think>")[2].lstrip(), text.rpartition("</think>")[2].strip())
        return prompt, next(filter(prompt.endswith, forms), "")

    def require_known_options(self) -> None:
        """A template ignores a variable that it does not know."""
        for name in self._options:
            if name in _SET_BY_REPRISE:
                raise InputError(f"Reprise sets `data.template_options.{name}` itself. Remove it.")
            if not re.search(rf"(?<![\w.]){re.escape(name)}\b", self.template):
                raise InputError(
                    f"The model's chat template has no option `{name}`. Remove it from `data.template_options`."
                )

    @cached_property
    def markers(self) -> tuple[str, ...]:
        """The special tokens, with which only text that went through the template starts."""
        return tuple(each.content for each in self._tokenizer.get_added_tokens_decoder().values() if each.special)

    def render_after_reply(self, messages: list[Message]) -> str:
        """What the template puts between the model's reply and its next turn, when these messages follow the reply."""
        before = [{"role": "user", "content": "?"}, {"role": "assistant", "content": REPLY_MARK}]
        _, found, after = self.render(before + messages).partition(REPLY_MARK)
        if not found:
            raise InputError("The model's chat template leaves out earlier replies, so it allows only one turn.")
        return after

    @property
    def template(self) -> str:
        return self._templater.get_chat_template()

    @property
    def end_of_turn(self) -> int | None:
        return self._templater.eos_token_id

    @cached_property
    def _templater(self) -> Any:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # it would ask for torch
        from transformers import PreTrainedTokenizerFast

        templater = PreTrainedTokenizerFast.from_pretrained(self._model)
        if not templater.chat_template:
            raise InputError(
                f"The model in {self._model} has no chat template. "
                "Use its instruction-tuned version, or add a chat_template.jinja to its folder."
            )
        return templater
