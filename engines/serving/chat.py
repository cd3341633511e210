"""One version of a model, with its prompt and its generator, and how it writes a response."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reprise.artifacts.data.tokenizer import Tokenizer
from reprise.artifacts.errors import EngineError
from reprise.artifacts.model_files import declared_stop_ids
from reprise.artifacts.serving import ServingSettings
from reprise.engines.generators.base import Complete, Completion, Generator, Sampling
from reprise.engines.rl.stop_strings import StopStrings
from reprise.engines.serving.engine import context_tokens
from reprise.engines.serving.prompting import Prompter
from reprise.engines.serving.protocol import ApiError, ChatRequest
from reprise.engines.serving.streaming import TextStream
from reprise.engines.serving.tool_calls import split_tool_calls

_LOWEST_TEMPERATURE = 1e-4  # a lower one can overflow the logits
_SEEDS = 2**62


@dataclass(frozen=True)
class Question:
    prompt: list[int]
    sampling: Sampling
    seeds: list[int]
    """One for each choice."""
    stop: list[str]
    tools: list[dict[str, Any]] | None


@dataclass(frozen=True)
class Response:
    text: str
    tool_calls: list[dict[str, Any]]
    finish_reason: str
    tokens: int


class Chat:
    def __init__(self, model: Path, settings: ServingSettings, prompter: Prompter, generator: Generator) -> None:
        self.context_tokens = context_tokens(model, settings)
        self._settings = settings
        self._prompter = prompter
        self._generator = generator
        self._stop_ids = settings.stop_ids or _stop_ids_of(model, prompter.tokenizer)
        self._room = asyncio.Semaphore(2 * settings.concurrency)  # each request to the engine takes a connection

    def question(self, request: ChatRequest) -> Question:
        tools = request.offered_tools
        prompt = self._prompter.token_ids([each.for_a_template() for each in request.messages], tools)
        if (room := self.context_tokens - len(prompt)) < 1:
            problem = f"The prompt has {len(prompt)} tokens, and this model takes {self.context_tokens - 1} at most."
            raise ApiError(problem, code="context_length_exceeded", param="messages")
        wanted = request.max_completion_tokens or request.max_tokens or self._settings.max_new_tokens
        temperature = request.temperature or 0.0
        if temperature < _LOWEST_TEMPERATURE or request.top_p == 0:
            temperature = 0.0
        seeds = random.Random(None if request.seed is None else str(request.seed))
        sampling = Sampling(min(wanted, room), temperature, self._stop_ids, request.top_p or 1.0)
        return Question(prompt, sampling, [seeds.randrange(_SEEDS) for _ in range(request.n or 1)], request.stop, tools)

    async def respond(
        self, question: Question, seed: int, on_text: Callable[[str], Awaitable[None]] | None = None
    ) -> Response:
        """`on_text` gets all of the response's text, in parts, as they become certain."""
        tokenizer, stops = self._prompter.tokenizer, (*question.stop, *self._settings.stop)
        generate: Complete = self._complete
        stream = None
        if on_text and not question.tools:  # a call is known only once it is whole
            generate = stream = TextStream(generate, tokenizer, len(question.prompt), stops, on_text)
        whole, text = await StopStrings(stops, tokenizer).complete(generate, question.prompt, question.sampling, seed)
        text, calls = split_tool_calls(text, question.tools) if question.tools else (text, [])
        if on_text and (rest := text[stream.sent if stream else 0 :]):
            await on_text(rest)
        ending = "length" if whole.cut_off else "tool_calls" if calls else "stop"
        return Response(text, calls, ending, len(whole.token_ids))

    async def _complete(self, token_ids: list[int], sampling: Sampling, seed: int) -> Completion:
        seconds = self._settings.pool.timeout_seconds
        async with self._room:
            try:
                return await asyncio.wait_for(self._generator.complete(token_ids, sampling, seed), seconds)
            except asyncio.TimeoutError:
                raise EngineError(f"The engine gave no response in {seconds} s (`pool.timeout_seconds`).") from None


def _stop_ids_of(model: Path, tokenizer: Tokenizer) -> tuple[int, ...]:
    stop_ids = {*declared_stop_ids(model), tokenizer.end_of_turn, *tokenizer.image_marks}
    return tuple(sorted(each for each in stop_ids if each is not None))
