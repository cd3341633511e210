"""Anthropic's messages API, translated to and from OpenAI's chat API."""

import json
import uuid
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from reprise.artifacts.data.parsing.messages import STARTED
from reprise.engines.chat.openai import ApiError, ChatRequest, ChatResponse, event, validated

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 500: "api_error"}


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


class _Block(BaseModel):
    type: Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: Annotated[list["_Block"], BeforeValidator(_as_blocks)] = []


_Blocks = Annotated[list[_Block], BeforeValidator(_as_blocks)]


class _Message(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: _Blocks

    def translated(self) -> Iterator[dict[str, Any]]:
        results = [each for each in self.content if each.type == "tool_result"]
        for each in results:
            yield {"role": "tool", "tool_call_id": each.tool_use_id, "content": _text_of(each.content)}
        calls = [
            {"id": each.id, "type": "function", "function": {"name": each.name, "arguments": each.input}}
            for each in self.content
            if each.type == "tool_use"
        ]
        if (text := _text_of(self.content)) or not results:
            thinking = "".join(each.thinking for each in self.content)
            yield {
                "role": self.role,
                "content": text,
                "tool_calls": calls or None,
                "reasoning_content": thinking or None,
            }


class _Tool(BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] = Field(validation_alias="input_schema")


class _ToolChoice(BaseModel):
    type: str = "auto"


class _Request(BaseModel):
    system: _Blocks = []
    messages: list[_Message] = Field(min_length=1)
    max_tokens: int | None = Field(default=None, ge=1)
    stop_sequences: list[str] | None = None
    stream: bool | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    thread: Any = None


def parse(body: bytes) -> ChatRequest:
    request = validated(_Request, body)
    if request.thread:  # its later requests would have only the new messages. On this code, the SDK sends them all
        problem = "This server holds no threads. Send the whole conversation in each request."
        raise ApiError(problem, code="thread_unsupported_request", param="thread")
    system = [_Message(role="system", content=request.system)] if request.system else []
    messages = [each for message in (*system, *request.messages) for each in message.translated()]
    if messages[-1]["role"] == "assistant":  # this API has the model continue it
        messages[-1] |= {STARTED: True}
    return validated(
        ChatRequest,
        {
            "messages": messages,
            "max_tokens": request.max_tokens,
            "stop": request.stop_sequences,
            "stream": request.stream,
            "tools": [
                {"type": "function", "function": tool.model_dump(exclude_none=True)} for tool in request.tools or ()
            ],
            "tool_choice": request.tool_choice and request.tool_choice.type,
        },
    )


def message(model: str, prompt_tokens: int, response: ChatResponse) -> dict[str, Any]:
    content: list[dict[str, Any]] = []
    if response.text or not response.tool_calls:
        content.append({"type": "text", "text": response.text})
    for call in response.tool_calls:
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        content.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
    return {
        "id": f"msg_{uuid.uuid4().hex}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": content,
        "stop_reason": "stop_sequence" if response.stop_string else _STOP_REASONS[response.finish_reason],
        "stop_sequence": response.stop_string,
        "usage": {"input_tokens": prompt_tokens, "output_tokens": response.tokens},
    }


def events(whole: dict[str, Any]) -> Iterator[bytes]:
    """A message as the server-sent events of a stream."""
    ending = {name: whole[name] for name in ("stop_reason", "stop_sequence")}
    yield _event("message_start", message=whole | {"content": []} | dict.fromkeys(ending))
    for index, block in enumerate(whole["content"]):
        if block["type"] == "text":
            start, delta = block | {"text": ""}, {"type": "text_delta", "text": block["text"]}
        else:
            start, delta = (
                block | {"input": {}},
                {"type": "input_json_delta", "partial_json": json.dumps(block["input"])},
            )
        yield _event("content_block_start", index=index, content_block=start)
        yield _event("content_block_delta", index=index, delta=delta)
        yield _event("content_block_stop", index=index)
    yield _event("message_delta", delta=ending, usage=whole["usage"])
    yield _event("message_stop")


def error_body(error: ApiError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error), "details": {"error_code": error.code}}}


def _event(kind: str, **fields: Any) -> bytes:
    return f"event: {kind}\n".encode() + event({"type": kind, **fields})


def _text_of(blocks: list[_Block]) -> str:
    return "\n".join(each.text for each in blocks if each.type == "text")
