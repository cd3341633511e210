"""What `mlflow.pyfunc.load_model` gives for a registered version. Every version's MLmodel names this module."""

import weakref
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from reprise.artifacts.certificates import share_certificates
from reprise.artifacts.data.parsing.columns import BrokenRow
from reprise.artifacts.data.parsing.messages import PromptTemplate
from reprise.artifacts.errors import InputError
from reprise.artifacts.store.workspace import Workspace
from reprise.artifacts.tracking.packaging import unpack
from reprise.engines.chat.openai import ApiError, ChatRequest
from reprise.engines.serving.chat import TokenizedRequest
from reprise.engines.system.concurrency import LoopThread, together
from reprise.flows.runtime.serving import loaded


class Policy:
    """Its engine runs in another process, until this object is closed or collected, or its process ends."""

    def __init__(self, folder: Path) -> None:
        share_certificates()
        workspace = Workspace.from_environment()
        name, version, settings = unpack(folder, workspace)
        self._template = PromptTemplate(settings.prompt_template or "")
        with ExitStack() as stack:
            self._loop = stack.enter_context(closing(LoopThread()))
            self._chat = stack.enter_context(loaded(name, version, settings, workspace, self._loop)).chat
            self.close = weakref.finalize(self, stack.pop_all().close)

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> list[str]:
        """One response for each prompt."""
        if not self.close.alive:
            raise InputError("This model has been closed. Load it again.")
        options = {name: value for name, value in (params or {}).items() if (name, value) != ("seed", -1)}
        requests = []
        for index, row in enumerate(rows_of(model_input)):
            try:
                requests.append(self._chat.tokenize(ChatRequest.parse(options | request_of(row, self._template))))
            except (ApiError, BrokenRow) as error:
                raise InputError(f"Row {index}: {error}") from None
        return self._loop.run(self._respond(requests))

    def get_raw_model(self) -> "Policy":
        return self

    async def _respond(self, requests: list[TokenizedRequest]) -> list[str]:
        responses = await together(self._chat.respond(each, each.seeds[0]) for each in requests)
        return [each.text for each in responses]


def rows_of(data: Any) -> list[Any]:
    if hasattr(data, "columns"):
        data = data.to_dict("records")
    data = _plain(data)
    is_one_conversation = isinstance(data, list) and data and all(_is_message(each) for each in data)
    return data if isinstance(data, list) and not is_one_conversation else [data]


def request_of(row: Any, template: PromptTemplate) -> dict[str, Any]:
    if isinstance(row, dict):
        if "messages" in row:
            return {"messages": row["messages"]}
        if len(set(template.columns)) > 1 and len(row) > 1:
            return {"messages": template.fill(row)}
        if len(row) > 1 and template.columns and template.columns[0] in row:
            row = {"text": row[template.columns[0]]}
        if len(row) != 1:
            raise BrokenRow(f"it has the columns {', '.join(map(str, row))}. Give one, of text or messages.")
        (row,) = row.values()
    if isinstance(row, list) and len(row) == 1 and isinstance(row[0], str):  # of an array with one column
        (row,) = row
    if not isinstance(row, str | list):
        raise BrokenRow(f"{row!r} is neither text nor a list of messages.")
    return {"messages": [{"role": "user", "content": row}] if isinstance(row, str) else row}


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value


def _plain(value: Any) -> Any:
    """Without arrays, which a frame that was read from Parquet has in its cells too."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _load_pyfunc(folder: str) -> Policy:
    return Policy(Path(folder))
