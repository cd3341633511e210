"""One episode's requests to the policy, and the token sequences that the trainer gets of them.

Every request is rendered whole, as any server would. Where that text goes on from an earlier turn, the turn's own
tokens are used, and only the rest is tokenised. So the turns form a tree, and each path from a root to a leaf is one
sequence. A history that the agent or the chat template has rewritten starts a new root. A turn that several sequences
share carries loss in the first of them only.
"""

import asyncio
import random
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.files.digests import digest_of
from reprise.engines.chat.openai import ApiError, ChatMessage, ChatRequest, ChatResponse
from reprise.engines.chat.prompts import rendered, require_text
from reprise.engines.chat.tool_calls import split_tool_calls
from reprise.engines.inference.base import Completion, Sampling
from reprise.engines.inference.sessions import LocalSession
from reprise.engines.inference.stop_strings import StopStrings
from reprise.engines.rl.episodes import Transcript
from reprise.engines.system.concurrency import Activity, together

_Message = dict[str, Any]


@dataclass(frozen=True, eq=False)
class _Context:
    """A request as the generator reads it."""

    messages: list[_Message]
    text: str
    token_ids: Sequence[int]
    parent: "_Turn | None"
    """The turn whose context and reply these tokens start with."""


@dataclass(frozen=True, eq=False)
class _Turn:
    context: _Context
    completion: Completion
    written: str
    """The reply as the model wrote it, before tool calls were taken out."""
    response: ChatResponse
    text: str
    """The context and the reply, with all special tokens."""

    @property
    def conversation(self) -> list[_Message]:
        return [*self.context.messages, ChatMessage(**self.response.message).for_a_template()]


@dataclass
class AgentTranscript(Transcript):
    """`prompt_ids` and then `token_ids` hold all of an episode's sequences, as `Sample` describes."""

    prompt_ids: list[int] = field(default_factory=list)
    sequence_starts: list[int] = field(default_factory=list)
    conversations: list[list[_Message]] = field(default_factory=list)


class Session:
    """Samples as the recipe says, whatever a request asks for: the trainer must know each token's probability."""

    def __init__(
        self,
        generator: LocalSession,
        tokenizer: Tokenizer,
        sampling: Sampling,
        seed: str,
        stop: Sequence[str],
        max_prompt_tokens: int,
    ) -> None:
        self.activity = Activity()
        self.reached_limit = False
        """The latest request was refused because the episode had grown too long."""
        self._generator = generator
        self._tokenizer = tokenizer
        self._sampling = sampling
        self._seed = seed
        self._stop = stop
        self._max_prompt_tokens = max_prompt_tokens
        self._turns: list[_Turn] = []
        self._tokens_left = sampling.max_new_tokens
        self._repeats = Counter[str]()
        self._tasks: set[asyncio.Task[list[_Turn]]] = set()
        self._abandoned: dict[str, list[asyncio.Task[list[_Turn]]]] = {}

    def count_tokens(self, request: ChatRequest) -> int:
        return len(self._context_of(request).token_ids)

    async def respond(self, request: ChatRequest) -> tuple[int, list[ChatResponse]]:
        """The prompt's length, and each choice. Only replies that the agent is sent become turns of the episode.

        If the client gives up, the work goes on, and a retry of the same request takes it over.
        """
        key = digest_of(request.model_dump_json())
        abandoned = self._abandoned.setdefault(key, [])
        task = abandoned.pop(0) if abandoned else self._start(request)
        try:
            turns = await asyncio.shield(task)
        except asyncio.CancelledError:
            abandoned.append(task)
            raise
        self._turns += turns
        return len(turns[0].context.token_ids), [each.response for each in turns]

    def close(self) -> AgentTranscript:
        for task in self._tasks:
            task.cancel()
        if not self._turns:
            return AgentTranscript(before_reply="")
        last = self._turns[-1]
        transcript = AgentTranscript(
            before_reply=last.context.text,
            reply=last.written,
            cut_off=self.reached_limit or last.completion.cut_off,
            messages=last.conversation,
            conversations=_whole_conversations([each.conversation for each in self._turns]),
        )
        for turns in self._sequences():
            _add_sequence(transcript, turns)
        return transcript

    def _sequences(self) -> Iterator[list[_Turn]]:
        """For each leaf, the turns on the way to it that no earlier sequence has."""
        parents, taken = {each.context.parent for each in self._turns}, set[_Turn]()
        for leaf in (each for each in self._turns if each not in parents):
            turns = [leaf]
            while (parent := turns[-1].context.parent) and parent not in taken:
                turns.append(parent)
            taken.update(turns)
            yield turns[::-1]

    def _start(self, request: ChatRequest) -> "asyncio.Task[list[_Turn]]":
        context = self._context_of(request)
        if (length := len(context.token_ids)) > self._max_prompt_tokens:
            raise self._limit(
                f"The prompt is too long: it has {length} tokens, and the maximum context length is "
                f"{self._max_prompt_tokens} (`rollout.agent.max_prompt_tokens`)."
            )
        if self._tokens_left < 1:
            tokens = self._sampling.max_new_tokens
            raise self._limit(f"The model has written all {tokens} tokens of this episode (`rollout.max_new_tokens`).")
        self.reached_limit = False  # the agent may have shortened its history
        task = asyncio.create_task(self._generate(request, context))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.remove)
        return task

    def _limit(self, problem: str) -> ApiError:
        self.reached_limit = bool(self._turns)  # before its first reply, the model cannot be the cause
        return ApiError(problem, code="context_length_exceeded", param="messages")

    async def _generate(self, request: ChatRequest, context: _Context) -> list[_Turn]:
        most_tokens = min(max(1, self._tokens_left), request.most_tokens or self._sampling.max_new_tokens)
        sampling = replace(self._sampling, max_new_tokens=most_tokens)
        # By the prompt, so that the order in which side-by-side requests arrive changes no sample.
        prompt = digest_of(context.text)
        self._repeats[prompt] += 1
        seeds = random.Random(f"sampling {self._seed} {prompt} {self._repeats[prompt]}")
        with self.activity.working():
            if not self._turns:  # the rest of the group starts with the same prompt, as a rule
                await self._generator.prefill(context.token_ids)
            choices = [self._turn(request, context, sampling, seeds.getrandbits(62)) for _ in range(request.n or 1)]
            return await together(choices)

    async def _turn(self, request: ChatRequest, context: _Context, sampling: Sampling, seed: int) -> _Turn:
        tokenizer, tools = self._tokenizer, request.offered_tools
        stops = StopStrings((*request.stop, *self._stop), tokenizer)
        completion, written = await stops.complete(self._generator.complete, list(context.token_ids), sampling, seed)
        self._tokens_left -= len(completion.token_ids)
        text, calls = split_tool_calls(written, tools) if tools else (written, [])
        after = tokenizer.decode(completion.token_ids)[len(written) :]
        stop_string = next(filter(after.startswith, request.stop), None)
        response = ChatResponse(text, calls, completion.cut_off, len(completion.token_ids), stop_string)
        whole = context.text + tokenizer.decode(completion.token_ids, special_tokens=True)
        return _Turn(context, completion, written, response, whole)

    def _context_of(self, request: ChatRequest) -> _Context:
        messages = [each.for_a_template() for each in request.messages]
        with_calls = {turn.response.tool_calls[0]["id"]: turn for turn in self._turns if turn.response.tool_calls}
        text = rendered(self._tokenizer, [_as_written(each, with_calls) for each in messages], request.offered_tools)
        earlier = (turn for turn in reversed(self._turns) if text.startswith(turn.text))
        parent = max(earlier, key=lambda turn: len(turn.text), default=None)
        token_ids = array("i", self._continued(parent, text) if parent else self._tokenizer.encode([text])[0])
        require_text(self._tokenizer, token_ids)
        return _Context(messages, text, token_ids, parent)

    def _continued(self, turn: _Turn, text: str) -> list[int]:
        # Some tokenizers put a space before the start of a text, but not after a special token.
        last = turn.completion.token_ids[-1:]
        ending = self._tokenizer.decode(last, special_tokens=True)
        lead = ending if ending in self._tokenizer.markers else ""
        (rest,) = self._tokenizer.encode([lead + text[len(turn.text) :]])
        return [*turn.context.token_ids, *turn.completion.token_ids, *rest[bool(lead) :]]


def _as_written(message: _Message, turns: dict[str, _Turn]) -> _Message:
    """Puts back the model's own text for its tool calls, whose arguments a client or the template would reformat."""
    calls = message.get("tool_calls")
    if not calls or not (turn := turns.get(str(calls[0].get("id")))):
        return message
    if _meaning(message) != _meaning(turn.conversation[-1]):
        return message
    return {"role": "assistant", "content": turn.written}


def _meaning(message: _Message) -> tuple[Any, ...]:
    """Equal for two messages that differ only in how a client has written them."""
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls") or ()]
    return message["role"], message["content"].strip(), calls


def _whole_conversations(conversations: list[list[_Message]]) -> list[list[_Message]]:
    """Without those that a later one goes on from."""
    meanings = [list(map(_meaning, each)) for each in conversations]
    return [
        conversation
        for index, (conversation, own) in enumerate(zip(conversations, meanings, strict=True))
        if not any(later[: len(own)] == own for later in meanings[index + 1 :])
    ]


def _add_sequence(transcript: AgentTranscript, turns: list[_Turn]) -> None:
    """Appends the last turn's tokens, of which only the replies of these turns carry loss."""
    done = 0
    transcript.sequence_starts.append(len(transcript.prompt_ids) + len(transcript.token_ids))
    if not transcript.prompt_ids:
        transcript.prompt_ids = list(turns[0].context.token_ids)
        done = len(transcript.prompt_ids)
    for turn in turns:
        start, read = len(transcript.token_ids), len(turn.context.token_ids)
        transcript.masked_positions.extend(range(start, start + read - done))
        transcript.token_ids.extend(turn.context.token_ids[done:])
        transcript.token_ids.extend(turn.completion.token_ids)
        transcript.logprobs.extend(turn.completion.logprobs)
        transcript.versions.extend(turn.completion.versions)
        done = read + len(turn.completion.token_ids)
    if experts := turns[-1].completion.experts:
        transcript.experts = (transcript.experts or b"") + experts
