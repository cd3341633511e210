"""OpenAI's chat API: its requests, responses and errors."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from reprise.artifacts.errors import InputError

# Parameters that are not supported, each with the values that change nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
    "functions": ([],),
    "modalities": (["text"],),
}
END_OF_STREAM = b"data: [DONE]\n\n"
ModelT = TypeVar("ModelT", bound=BaseModel)


class ApiError(InputError):
    def __init__(self, message: str, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": str(self), "type": kind, "param": param, "code": code}}


def validated(kind: type[ModelT], body: bytes | dict[str, Any]) -> ModelT:
    try:
        return kind.model_validate(body) if isinstance(body, dict) else kind.model_validate_json(body)
    except ValidationError as errors:
        error = errors.errors()[0]
        param, problem = ".".join(map(str, error["loc"])), error["msg"].removeprefix("Value error, ")
        raise ApiError(f"{f'`{param}`' if param else 'The body'}: {problem}.", param=param or None) from None


class _Part(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)


class Function(_Part):
    name: str
    arguments: Any = {}

    @field_validator("arguments")
    @classmethod
    def _as_templates_want_them(cls, arguments: Any) -> Any:
        with suppress(TypeError, ValueError, RecursionError):
            return json.loads(arguments)
        return arguments


class ToolCall(_Part):
    function: Function


class ChatMessage(_Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    tool_calls: list[ToolCall] | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_text(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return "" if content is None else content
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("only text is served, and no image, audio or file")
        return "".join(part["text"] for part in content)

    def for_a_template(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True) | {"role": "system" if self.role == "developer" else self.role}


class StreamOptions(_Part):
    include_usage: bool | None = None


class ChatRequest(_Part):
    messages: list[ChatMessage] = Field(min_length=1)
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field(default=[], max_length=16)
    seed: int | None = None
    n: int | None = Field(default=None, ge=1, le=128)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_is_a_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop or []

    @field_validator("tools")
    @classmethod
    def _be_functions(cls, tools: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
        for tool in tools or ():
            if not isinstance(function := tool.get("function"), dict) or not isinstance(function.get("name"), str):
                raise ValueError("each must be a `function` with a `name`")
        return tools

    @classmethod
    def parse(cls, body: bytes | dict[str, Any]) -> "ChatRequest":
        """Refuses a parameter that is not supported."""
        request = validated(cls, body)
        for name in request.unsupported:
            raise ApiError(f"`{name}` is not supported. Leave it out.", code="unsupported_parameter", param=name)
        return request

    @property
    def unsupported(self) -> list[str]:
        return [name for name, harmless in _UNSUPPORTED.items() if getattr(self, name, None) not in (None, *harmless)]

    @property
    def most_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    @property
    def offered_tools(self) -> list[dict[str, Any]] | None:
        return None if self.tool_choice == "none" else self.tools or None


@dataclass(frozen=True)
class ChatResponse:
    text: str
    tool_calls: list[dict[str, Any]]
    cut_off: bool
    tokens: int
    stop_string: str | None = None
    """The one that ended it."""

    @property
    def finish_reason(self) -> str:
        return "length" if self.cut_off else "tool_calls" if self.tool_calls else "stop"

    @property
    def message(self) -> dict[str, Any]:
        if self.tool_calls:
            return {"role": "assistant", "content": self.text or None, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text}


class CompletionWriter:
    """Writes one chat completion, whole or as the server-sent events of a stream."""

    def __init__(self, model: str, prompt_tokens: int) -> None:
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._prompt_tokens = prompt_tokens

    def whole(self, responses: Sequence[ChatResponse]) -> dict[str, Any]:
        choices = [_choice(index, each.finish_reason, message=each.message) for index, each in enumerate(responses)]
        return self._head | {"object": "chat.completion", "choices": choices, "usage": self._usage(responses)}

    def delta(self, index: int, finish_reason: str | None = None, **delta: Any) -> bytes:
        return self._chunk(choices=[_choice(index, finish_reason, delta=delta)])

    def ending(self, index: int, response: ChatResponse) -> Iterator[bytes]:
        """All that follows the text of a choice."""
        if response.tool_calls:
            calls = [call | {"index": number} for number, call in enumerate(response.tool_calls)]
            yield self.delta(index, tool_calls=calls)
        yield self.delta(index, response.finish_reason)

    def usage(self, responses: Sequence[ChatResponse]) -> bytes:
        return self._chunk(choices=[], usage=self._usage(responses))

    def _chunk(self, **fields: Any) -> bytes:
        return event(self._head | {"object": "chat.completion.chunk", **fields})

    def _usage(self, responses: Sequence[ChatResponse]) -> dict[str, int]:
        read, written = self._prompt_tokens, sum(each.tokens for each in responses)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def event(data: dict[str, Any]) -> bytes:
    return f"data: {json.dumps(data)}\n\n".encode()


def _choice(index: int, finish_reason: str | None, **content: dict[str, Any]) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}
