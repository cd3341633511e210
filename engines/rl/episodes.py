"""Multi-turn rollouts with tools: one response, in as many turns as the function of `rollout.episode` likes.

Tokens are only ever appended, so none is tokenised twice. The messages between the model's turns get a loss mask.
A single-turn rollout is an episode with one call of `generate`.
"""

import asyncio
import json
import operator
import random
from array import array
from collections.abc import Awaitable, Callable, MutableSequence, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from reprise.artifacts.data.parsing.messages import STARTED, Message
from reprise.artifacts.data.tokens.prompts import Prompt
from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.engines.inference.base import Complete, Sampling
from reprise.engines.inference.stop_strings import StopStrings
from reprise.engines.rl.episode_threads import JobLoop, in_own_thread
from reprise.engines.system.concurrency import Activity, first_of

_MOST_EMPTY_REPLIES = 1000


@dataclass
class Transcript:
    """All that follows the prompt, while it grows. The sampler makes a `Sample` of it.

    It holds arrays: lists would take ten times the memory, and the garbage collector would visit every token.
    """

    before_reply: str
    """The text that the last reply followed."""
    reply: str = ""
    token_ids: MutableSequence[int] = field(default_factory=partial(array, "i"))
    masked_positions: MutableSequence[int] = field(default_factory=partial(array, "i"))
    logprobs: MutableSequence[float] = field(default_factory=lambda: array("f"))
    versions: MutableSequence[int] = field(default_factory=partial(array, "i"))
    cut_off: bool = False
    experts: bytes | None = None
    messages: list[Message] = field(default_factory=list)
    """The conversation, from the prompt's messages to the last reply."""


class Episode:
    """What the function of `rollout.episode` is given, to write one response in several turns.

    Its row is in `prompt`, `answer`, `source` and `columns`. `out_of_tokens` says that no room is left.
    """

    def __init__(
        self,
        prompt: Prompt,
        complete: Complete,
        tokenizer: Tokenizer,
        sampling: Sampling,
        seed: str,
        stop: Sequence[str] = (),
    ) -> None:
        self.prompt = prompt.text
        self.answer = prompt.answer
        self.source = prompt.source
        asked = [each for each in json.loads(prompt.messages) if not each.get(STARTED)]  # the reply will have that
        self.transcript = Transcript(before_reply=prompt.text, messages=asked)
        self._columns = prompt.columns
        self._started = prompt.started
        self._prompt_ids = prompt.token_ids
        self._images = prompt.images
        self._complete = partial(StopStrings(stop, tokenizer).complete, complete)
        self._tokenizer = tokenizer
        self._sampling = sampling
        self._seeds = random.Random(f"sampling {seed}")
        self._added: list[Message] = []
        self._empty_replies = 0
        self._job: JobLoop | None = None  # if the episode has a thread of its own
        self._awaits_a_reply = False  # as that thread sees it
        self._activity = Activity()

    @cached_property
    def columns(self) -> dict[str, Any]:
        """The row's other columns. Each episode has a copy of its own."""
        return json.loads(self._columns)

    @property
    def out_of_tokens(self) -> bool:
        return self._empty_replies > 0

    def add(self, role: str, content: str) -> None:
        """A message that the model reads before its next reply. Its tokens carry no loss."""
        if not self.transcript.token_ids:
            raise RuntimeError("The prompt ends with the model's turn, so call `generate` before `add`")
        self._added.append({"role": role, "content": str(content)})

    async def generate(self, max_tokens: int | None = None) -> str:
        """The model's next reply, without its stop string. It is empty once `rollout.max_new_tokens` leaves no room."""
        if self._awaits_a_reply:
            raise RuntimeError("An episode has one reply at a time, so await `generate` before calling it again")
        if max_tokens is not None and operator.index(max_tokens) < 1:
            raise ValueError(f"`max_tokens` is {max_tokens}, and must be 1 or more")
        reply, self._awaits_a_reply = partial(self._reply, max_tokens), True
        try:
            return await (self._job.call(reply) if self._job else reply())
        finally:
            self._awaits_a_reply = False

    async def _reply(self, max_tokens: int | None) -> str:
        transcript = self.transcript
        between, added_ids = self._between_replies() if transcript.token_ids else (self.prompt, [])
        room = self._sampling.max_new_tokens - len(transcript.token_ids) - len(added_ids)
        # The generator would take a further image's token for one more image.
        if room < 1 or (
            self._images and not self._tokenizer.image_marks.isdisjoint([*transcript.token_ids, *added_ids])
        ):
            return await self._empty_reply()
        context = [*self._prompt_ids, *transcript.token_ids, *added_ids]
        sampling = replace(self._sampling, max_new_tokens=min(room, int(max_tokens or room)))
        with self._activity.working():
            completion, reply = await self._complete(context, sampling, self._seeds.getrandbits(62), *self._images)

        if self._started and not transcript.token_ids:
            between, reply = between.removesuffix(self._started), self._started + reply
        transcript.messages += [*self._added, {"role": "assistant", "content": reply}]
        self._added = []
        transcript.masked_positions.extend(range(len(transcript.token_ids), len(transcript.token_ids) + len(added_ids)))
        transcript.token_ids.extend(added_ids)
        transcript.token_ids.extend(completion.token_ids)
        transcript.logprobs.extend(completion.logprobs)
        transcript.versions.extend(completion.versions)
        transcript.cut_off, transcript.experts = completion.cut_off, completion.experts
        transcript.before_reply, transcript.reply = between, reply
        return reply

    async def _empty_reply(self) -> str:
        """Not an exception: the function must get to its end, where it may return a reward of its own."""
        self.transcript.cut_off = True
        self._empty_replies += 1
        await asyncio.sleep(0)
        if self._empty_replies > _MOST_EMPTY_REPLIES:
            raise RuntimeError("It keeps asking for replies. Stop once `episode.out_of_tokens` is true")
        return ""

    def _between_replies(self) -> tuple[str, list[int]]:
        text = self._tokenizer.render_after_reply(self._added)
        (token_ids,) = self._tokenizer.encode([text])
        # The template ends the reply with a stop token, which the model has written unless something else ended it.
        return text, token_ids[1:] if token_ids[:1] == [self.transcript.token_ids[-1]] else token_ids


EpisodeFunction = Callable[[Episode], Awaitable[object]]


async def run_episode(
    function: EpisodeFunction, episode: Episode, tool_seconds: float, *, shares_loop: bool = False
) -> object:
    """Runs the function, with a timeout between turns. Gives what it returns, and raises what it raises."""

    async def to_the_end() -> object:
        try:
            return await function(episode)
        except SystemExit as error:  # asyncio would let it end the job
            raise RuntimeError(f"it called exit({error.code!r})") from None
        except asyncio.CancelledError:
            raise RuntimeError("it let a CancelledError out") from None

    job = JobLoop()
    episode._job = None if shares_loop else job
    running = asyncio.create_task(to_the_end() if shares_loop else in_own_thread(to_the_end))
    idle = asyncio.create_task(episode._activity.until_idle_for(tool_seconds))
    try:
        await first_of(running, idle)
        if not running.done():
            raise TimeoutError(f"no turn for {tool_seconds:g} s (`rollout.tool_timeout_seconds`)")
        if not episode.transcript.token_ids:
            running.result()
            raise RuntimeError("it ended without `await episode.generate()`")
        return running.result()
    finally:
        job.close()
        running.cancel()
        idle.cancel()
