"""The loss mask of SFT. The tokens that carry loss are the assistant's own, and the end of its turn.

All text comes from one rendering of the whole conversation, since templates rewrite earlier turns. Renderings of its
beginnings serve only to count the ends of turns before a reply, and to show what the template supplies at its start.
"""

from collections.abc import Sequence
from itertools import groupby, islice
from typing import Any, NamedTuple

from reprise.artifacts.data.parsing.messages import Turn
from reprise.artifacts.data.tokens.tokenizer import REPLY_MARK, Tokenizer

_ASKED = {"role": "user", "content": "?"}


class Exchange(NamedTuple):
    context: str
    """All since the previous reply that carries loss."""
    reply: str
    """With its end of turn."""


class LossMasker:
    """Finds the assistant's tokens under any chat template. It raises ValueError for a row that cannot be masked."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        answered = [_ASKED, {"role": "assistant", "content": REPLY_MARK}]
        before, found, _ = tokenizer.render([*answered, _ASKED]).partition(REPLY_MARK)
        after = tokenizer.render(answered, generation_prompt=False).partition(REPLY_MARK)[2]
        ends = [each for each in tokenizer.markers if after.lstrip().startswith(each)]
        if not (found and ends):
            raise ValueError(
                "the model's chat template does not end a reply with a special token, so the model could not learn "
                "to stop. Use a template that does"
            )
        self.end_of_turn = max(ends, key=len)
        prompt = tokenizer.render([_ASKED])
        # What only the turn that is being written starts with, such as an empty think block.
        self._supplied = prompt.removeprefix(before) if prompt.startswith(before) else ""

    def exchanges(self, messages: list[Turn], tools: list[Any] | None, trained: Sequence[int]) -> list[Exchange]:
        """One for each of the `trained` messages, of which the last ends the conversation."""
        render, end = self._tokenizer.render, self.end_of_turn
        whole = render(messages, tools, generation_prompt=False)
        turns, exchanges, done = whole.split(end), [], 0
        for index in trained:
            is_last = index == trained[-1]
            prompt = render(messages[:index], tools)
            *earlier, header = prompt.split(end)
            with_reply = whole if is_last else render(messages[: index + 1], tools, generation_prompt=False)
            if with_reply.count(end) != len(earlier) + 1 or len(earlier) + 1 >= len(turns):
                raise ValueError(f"a reply does not have exactly one {end}, at its end. Remove any from its text")
            turn, start = turns[len(earlier)], sum(len(each) + len(end) for each in turns[: len(earlier)])
            if not is_last and not turn.startswith(header):
                header = header.removesuffix(self._supplied)
            if start < done or not turn.startswith(header) or (len(trained) == 1 and not whole.startswith(prompt)):
                raise ValueError(self._mismatch(messages[index]))
            reply = turn.removeprefix(header) + end
            _require_calls(messages[index], reply)
            exchanges.append(Exchange(whole[done : start + len(header)], reply))
            done = start + len(turn) + len(end)
        return exchanges

    def after_template(self, prompt: str, reply: Turn) -> Exchange:
        """For a prompt that has the template already."""
        text = reply["content"].rstrip().removesuffix(self.end_of_turn)
        if reply.keys() & {"tool_calls", "reasoning_content"} or self.end_of_turn in text:
            raise ValueError(
                "after a started turn, or with `templated`, a response must be the text of one turn. Fix it"
            )
        return Exchange(prompt, text + self.end_of_turn)

    def encode(self, rows: Sequence[Sequence[Exchange]]) -> tuple[list[list[int]], list[list[bool]]]:
        """For each row, the ids of all that follows its first context, and whether each carries loss."""
        # Some tokenizers treat the start of a text specially, so a later context keeps the token before it.
        exchanges = [
            (self.end_of_turn * bool(at) + each.context, each.reply) for row in rows for at, each in enumerate(row)
        ]
        contexts = self._tokenizer.encode([context for context, _ in exchanges])
        joined = self._tokenizer.encode([context + reply for context, reply in exchanges])
        pieces = zip(exchanges, contexts, joined, strict=True)
        all_ids, masks = [], []
        for row in rows:
            ids: list[int] = []
            mask: list[bool] = []
            for (_, reply), context, both in islice(pieces, len(row)):
                # A model continues its prompt's tokens, even where one token could span the boundary.
                own = both[len(context) :] if both[: len(context)] == context else self._tokenizer.encode([reply])[0]
                between = context[1:] if ids else []
                ids += between + own
                mask += [False] * len(between) + [True] * len(own)
            all_ids.append(ids)
            masks.append(mask)
        return all_ids, masks

    def _mismatch(self, reply: Turn) -> str:
        if "</think>" in self._supplied and (reply.get("reasoning_content") or "</think>" in reply["content"]):
            return (
                "the reply has thinking, but the chat template's prompt turns thinking off. "
                "Set data.template_options.enable_thinking=true, or remove the thinking"
            )
        return (
            "the chat template renders this conversation differently from the prompt that it gives the model, so the "
            "loss mask cannot be found. Check `data.template_options`, or use another template"
        )


def _require_calls(message: Turn, reply: str) -> None:
    if any(call["function"]["name"] not in reply for call in message.get("tool_calls", ())):
        raise ValueError("the model's chat template leaves out tool calls. Use a model whose template has them")


def masked_text(tokenizer: Tokenizer, ids: Sequence[int], mask: Sequence[bool]) -> list[tuple[str, bool]]:
    """The text in spans, each with whether it carries loss."""
    stretches = groupby(zip(ids, mask, strict=True), key=lambda each: each[1])
    return [(tokenizer.decode([token for token, _ in own], special_tokens=True), loss) for loss, own in stretches]
