"""From a client's messages to the token ids that training and evaluation would have made of them."""

from pathlib import Path
from typing import Any

import jinja2

from reprise.artifacts.data.messages import Message, PromptTemplate
from reprise.artifacts.data.tokenizer import Tokenizer
from reprise.artifacts.serving import ServingSettings
from reprise.engines.serving.protocol import ApiError

_TEXT = "REPRISE-TEXT"


class Prompter:
    def __init__(self, model: Path, settings: ServingSettings) -> None:
        self.tokenizer = Tokenizer(model, settings.template_options)
        self._settings = settings
        self._around_the_text = _TEXT
        template = PromptTemplate(settings.prompt_template or "")
        if len(set(template.columns)) == 1:  # of several, a message could not say which is which
            self._around_the_text = template.fill({template.columns[0]: _TEXT})[-1]["content"]

    def token_ids(self, messages: list[Message], tools: list[Any] | None = None) -> list[int]:
        if messages[-1]["role"] not in ("user", "tool"):
            raise ApiError("The last message must be the user's, or a tool's.", param="messages")
        (token_ids,) = self.tokenizer.encode([self._rendered(self._filled(messages), tools)])
        if not token_ids:
            raise ApiError("The prompt is empty.", param="messages")
        if not self.tokenizer.image_marks.isdisjoint(token_ids):
            raise ApiError("The prompt has the token of an image, and only text is served.", param="messages")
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
        if tools and "tools" not in self.tokenizer.template:
            raise ApiError("This model's chat template has no place for tools.", param="tools")
        if self._settings.system_prompt and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._settings.system_prompt}, *messages]
        try:
            return self.tokenizer.render(messages, tools)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise ApiError(f"The model's chat template refuses these messages: {error}", param="messages") from None
