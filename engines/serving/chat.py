"""Chat completions: from a client's messages to token ids, and from the generated tokens to text and tool calls."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reprise.artifacts.data.parsing.messages import Message, PromptTemplate
from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.errors import EngineError
from reprise.artifacts.files.model_files import declared_stop_ids
from reprise.artifacts.formats.serving import ServingSettings
from reprise.engines.chat.openai import ApiError, ChatRequest, ChatResponse
from reprise.engines.chat.prompts import rendered, require_text
from reprise.engines.chat.tool_calls import split_tool_calls
from reprise.engines.inference.base import Complete, Completion, Generator, Sampling
from reprise.engines.inference.stop_strings import StopStrings
from reprise.engines.serving.engine import context_tokens

_TEXT = "REPRISE-TEXT"  # marks the place of the user's text in `prompt_template`
# Tokens in one piece of a stream. Each piece finds the one before in the engine's cache, but still costs a request.
_FIRST_PIECE, _LONGEST_PIECE = 4, 16
_LOWEST_TEMPERATURE = 1e-4  # a lower one can overflow the logits
_SEEDS = 2**62


@dataclass(frozen=True)
class TokenizedRequest:
    """A chat request as the generator needs it."""

    prompt: list[int]
    sampling: Sampling
    seeds: list[int]
    """One for each choice."""
    stop: list[str]
    tools: list[dict[str, Any]] | None


class Prompter:
    """Turns a client's messages into the token ids that training and evaluation would have made of them."""

    def __init__(self, model: Path, settings: ServingSettings) -> None:
        self.tokenizer = Tokenizer(model, settings.template_options)
        self._settings = settings
        self._around_the_text = _TEXT
        template = PromptTemplate(settings.prompt_template or "")
        if len(set(template.columns)) == 1:  # a single message cannot fill several columns
            self._around_the_text = template.fill({template.columns[0]: _TEXT})[-1]["content"]

    def token_ids(self, messages: list[Message], tools: list[Any] | None = None) -> list[int]:
        if messages[-1]["role"] not in ("user", "tool"):
            raise ApiError("The last message must be the user's, or a tool's.", param="messages")
        (token_ids,) = self.tokenizer.encode([self._rendered(self._filled(messages), tools)])
        require_text(self.tokenizer, token_ids)
        return token_ids

    def _filled(self, messages: list[Message]) -> list[Message]:
        """As in a data set, `prompt_template` is for the user's last message."""
        last = max((index for index, each in enumerate(messages) if each["role"] == "user"), default=None)
        return [
            each | {"content": self._around_the_text.replace(_TEXT, each["content"])} if index == last else each
            for index, each in enumerate(messages)
        ]

    def _rendered(self, messages: list[Message], tools: list[Any] | None) -> str:
        if self._settings.templated:
            if len(messages) > 1 or tools:
                problem = "This model's data was `templated`, so it takes one message of the user's, and no tools."
                raise ApiError(problem, param="messages")
            return messages[0]["content"]
        if self._settings.system_prompt and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._settings.system_prompt}, *messages]
        return rendered(self.tokenizer, messages, tools)


class Chat:
    """One version of a model, with its prompt and its generator."""

    def __init__(self, model: Path, settings: ServingSettings, prompter: Prompter, generator: Generator) -> None:
        self.context_tokens = context_tokens(model, settings)
        self._settings = settings
        self._prompter = prompter
        self._generator = generator
        self._stop_ids = settings.stop_ids or _stop_ids_of(model, prompter.tokenizer)
        self._slots = asyncio.Semaphore(2 * settings.concurrency)  # each request to the engine takes a connection

    def tokenize(self, request: ChatRequest) -> TokenizedRequest:
        tools = request.offered_tools
        prompt = self._prompter.token_ids([each.for_a_template() for each in request.messages], tools)
        if (room := self.context_tokens - len(prompt)) < 1:
            problem = f"The prompt has {len(prompt)} tokens, and this model takes {self.context_tokens - 1} at most."
            raise ApiError(problem, code="context_length_exceeded", param="messages")
        wanted = request.most_tokens or self._settings.max_new_tokens
        temperature = request.temperature or 0.0
        if temperature < _LOWEST_TEMPERATURE or request.top_p == 0:
            temperature = 0.0
        seeds = random.Random(None if request.seed is None else str(request.seed))
        sampling = Sampling(min(wanted, room), temperature, self._stop_ids, request.top_p or 1.0)
        return TokenizedRequest(
            prompt, sampling, [seeds.randrange(_SEEDS) for _ in range(request.n or 1)], request.stop, tools
        )

    async def respond(
        self, request: TokenizedRequest, seed: int, on_text: Callable[[str], Awaitable[None]] | None = None
    ) -> ChatResponse:
        """`on_text` gets all of the response's text, in parts, as they become certain."""
        tokenizer, stops = self._prompter.tokenizer, (*request.stop, *self._settings.stop)
        generate: Complete = self._complete
        stream = None
        if on_text and not request.tools:  # a call is known only once it is whole
            generate = stream = _TextStream(generate, tokenizer, len(request.prompt), stops, on_text)
        whole, text = await StopStrings(stops, tokenizer).complete(generate, request.prompt, request.sampling, seed)
        text, calls = split_tool_calls(text, request.tools) if request.tools else (text, [])
        if on_text and (rest := text[stream.sent if stream else 0 :]):
            await on_text(rest)
        return ChatResponse(text, calls, whole.cut_off, len(whole.token_ids))

    async def _complete(self, token_ids: list[int], sampling: Sampling, seed: int) -> Completion:
        seconds = self._settings.pool.timeout_seconds
        async with self._slots:
            try:
                return await asyncio.wait_for(self._generator.complete(token_ids, sampling, seed), seconds)
            except asyncio.TimeoutError:
                raise EngineError(f"The engine gave no response in {seconds} s (`pool.timeout_seconds`).") from None


@dataclass
class _TextStream:
    """Streams text from a generator that only returns whole completions, by asking for short pieces.

    It is called in place of `generate`, and gives `on_text` all text but that of the last piece.
    """

    generate: Complete
    tokenizer: Tokenizer
    prompt_tokens: int
    stops: Sequence[str]
    on_text: Callable[[str], Awaitable[None]]
    sent: int = 0
    """Characters."""

    async def __call__(self, token_ids: Sequence[int], sampling: Sampling, seed: int) -> Completion:
        earlier, own = token_ids[self.prompt_tokens :], list[int]()
        while True:
            size = min(sampling.max_new_tokens - len(own), max(_FIRST_PIECE, len(earlier) + len(own)), _LONGEST_PIECE)
            piece = await self.generate([*token_ids, *own], replace(sampling, max_new_tokens=size), seed)
            own += piece.token_ids
            text = self.tokenizer.decode([*earlier, *own])
            if not piece.cut_off or any(stop in text for stop in self.stops):
                break
            if (certain := self._certain_length(text)) > self.sent:
                await self.on_text(text[self.sent : certain])
                self.sent = certain
            if len(piece.token_ids) < size or len(own) >= sampling.max_new_tokens:
                break
        return Completion(own, (), (), piece.cut_off)

    def _certain_length(self, text: str) -> int:
        """Without half a character, or what may become a stop string."""
        text = text.rstrip("\ufffd")
        begun = (size for stop in self.stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
        return len(text) - max(begun, default=0)


def _stop_ids_of(model: Path, tokenizer: Tokenizer) -> tuple[int, ...]:
    stop_ids = {*declared_stop_ids(model), tokenizer.end_of_turn, *tokenizer.image_marks}
    return tuple(sorted(each for each in stop_ids if each is not None))
