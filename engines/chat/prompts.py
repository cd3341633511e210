"""From a client's messages to the text of a prompt, with the errors that the client is sent."""

from collections.abc import Sequence
from typing import Any

import jinja2

from reprise.artifacts.data.parsing.messages import STARTED, Message
from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.engines.chat.openai import ApiError


def rendered(tokenizer: Tokenizer, messages: list[Message], tools: list[Any] | None) -> str:
    if tools and "tools" not in tokenizer.template:
        raise ApiError("This model's chat template has no place for tools.", param="tools")
    try:
        if messages[-1].get(STARTED):
            return tokenizer.render_started(messages, tools)[0]
        return tokenizer.render(messages, tools)
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise ApiError(f"The model's chat template refuses these messages: {error}", param="messages") from None


def require_text(tokenizer: Tokenizer, token_ids: Sequence[int]) -> None:
    if not token_ids:
        raise ApiError("The prompt is empty.", param="messages")
    if not tokenizer.image_marks.isdisjoint(token_ids):
        raise ApiError("The prompt has the token of an image, and only text is served.", param="messages")
