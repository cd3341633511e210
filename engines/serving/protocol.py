"""The requests of OpenAI's chat API, and its errors."""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from reprise.artifacts.errors import InputError

# Parameters that are not supported, each with the values that change nothing. Any other value is refused.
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


class ApiError(InputError):
    def __init__(self, message: str, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": str(self), "type": kind, "param": param, "code": code}}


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
        try:
            request = cls.model_validate(body) if isinstance(body, dict) else cls.model_validate_json(body)
        except ValidationError as errors:
            error = errors.errors()[0]
            param, problem = ".".join(map(str, error["loc"])), error["msg"].removeprefix("Value error, ")
            raise ApiError(f"{f'`{param}`' if param else 'The body'}: {problem}.", param=param or None) from None
        for name, harmless in _UNSUPPORTED.items():
            if getattr(request, name, None) not in (None, *harmless):
                raise ApiError(f"`{name}` is not supported. Leave it out.", code="unsupported_parameter", param=name)
        return request

    @property
    def offered_tools(self) -> list[dict[str, Any]] | None:
        return None if self.tool_choice == "none" else self.tools or None
