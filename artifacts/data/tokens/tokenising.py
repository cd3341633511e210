"""From examples to token ids, on all cores. Each batch is cached under the digest of all that went into it."""

import json
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

import jinja2
import pyarrow as pa
from joblib.externals import loky  # type: ignore[import-untyped]

from reprise.artifacts.data.parsing.messages import IMAGE, STARTED, Reply, Turn
from reprise.artifacts.data.tokens.image_processor import ImageProcessor, image_marks
from reprise.artifacts.data.tokens.loss_masks import Exchange, LossMasker
from reprise.artifacts.data.tokens.prompts import RESPONSE
from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.errors import EngineError, InputError
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.files.documents import DamagedError, read_table, write_table
from reprise.artifacts.files.model_files import side_files
from reprise.artifacts.files.table_digest import TableDigest
from reprise.artifacts.recipe.sections.data import Data, Source
from reprise.artifacts.store.workspace import Workspace

_INPUTS = ["messages", "tools", "reply", "image_digests"]
_SCHEMA = pa.schema(
    {"text": pa.string(), "token_ids": pa.list_(pa.int32()), "images": pa.list_(pa.binary())}
    | {"started": pa.string(), "messages": pa.string()}
)
# A worker process takes seconds to start, so each needs this many rows to pay off.
_ROWS_WORTH_A_PROCESS = 20_000


class Examples(Protocol):
    """What tokenising needs of a data set."""

    source: Source

    @property
    def rows(self) -> int: ...
    def batches(self) -> Iterator[pa.RecordBatch]: ...
    def place(self, index: int) -> str: ...


class _Unrenderable(Exception):
    """Its arguments are the row's index in its batch, and the reason."""


@dataclass(frozen=True)
class _Renderer:
    """Applies the chat template to a batch and tokenises it. It is sent to the worker processes."""

    model: Path
    identity: str
    """A digest of the tokenizer's files, the libraries, this package's code and the settings."""
    options: tuple[tuple[str, bool | int | str], ...]
    system_prompt: str | None
    max_image_tokens: int | None

    def tokenise(self, batch: pa.RecordBatch, templated: bool, entry: Path) -> pa.Table:
        tokenizer, texts, supervised = _tokenizer_of(self), [], []
        started, conversations = [""] * batch.num_rows, ["[]"] * batch.num_rows
        for index, example in enumerate(batch.select(_INPUTS).to_pylist()):
            try:
                if example["reply"]:
                    supervised.append(self._exchanges(tokenizer, example, templated))
                    texts.append(supervised[-1][0].context)
                else:
                    messages, tools = self._conversation(tokenizer, example, templated)
                    conversations[index] = json.dumps(messages, ensure_ascii=False)
                    if messages[-1].get(STARTED):
                        text, started[index] = tokenizer.render_started(messages, tools)
                    else:
                        text = messages[0]["content"] if templated else tokenizer.render(messages, tools)
                    texts.append(text)
            except (jinja2.TemplateError, TypeError) as error:
                reason = f"the model's chat template fails: {error}. Fix the row or the template"
                raise _Unrenderable(index, reason) from None
            except ValueError as error:
                raise _Unrenderable(index, str(error)) from None
        token_ids, images = tokenizer.encode(texts), batch.column("images").to_pylist()
        for index in (index for index, own in enumerate(images) if own):
            try:
                texts[index], token_ids[index], images[index] = self._with_images(texts[index], images[index])
            except (InputError, ValueError) as error:
                raise _Unrenderable(index, str(error)) from None
        table = pa.table([texts, token_ids, images, started, conversations], schema=_SCHEMA)
        if supervised:
            for field, values in zip(RESPONSE, _masker_of(self).encode(supervised), strict=True):
                table = table.append_column(field, pa.array(values, field.type))
        write_table(table, entry)
        return table

    def _with_images(self, text: str, contents: list[bytes]) -> tuple[str, list[int], list[bytes]]:
        tokenizer, image_processor = _tokenizer_of(self), _image_processor_of(self)
        text = text.replace(IMAGE, tokenizer.spell(image_processor.marks[:3]))
        images, sizes = zip(*(image_processor.prepared(each, self.max_image_tokens) for each in contents), strict=True)
        return text, image_processor.expanded(tokenizer.encode([text])[0], sizes), list(images)

    def _conversation(
        self, tokenizer: Tokenizer, example: dict[str, str], templated: bool
    ) -> tuple[list[Turn], list[Any] | None]:
        """The prompt's messages and tools."""
        messages = json.loads(example["messages"])
        if templated:
            if len(messages) > 1:
                raise ValueError("with `templated`, a prompt must be text, not messages. Remove that key")
            return messages, None
        if messages[0]["content"].lstrip().startswith(tokenizer.markers):
            raise ValueError("the prompt has the chat template already. Set `templated: true`, beside `path`")
        if self.system_prompt and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system_prompt}, *messages]
        return messages, json.loads(example["tools"]) if example["tools"] else None

    def _exchanges(self, tokenizer: Tokenizer, example: dict[str, str], templated: bool) -> list[Exchange]:
        messages, tools = self._conversation(tokenizer, example, templated)
        reply = Reply(*json.loads(example["reply"]))
        if templated:
            exchanges = [_masker_of(self).after_template(messages[0]["content"], reply.message)]
        elif messages[-1].get(STARTED):
            exchanges = [_masker_of(self).after_template(tokenizer.render_started(messages, tools)[0], reply.message)]
        else:
            added = len(messages) - reply.trained[-1]  # the recipe's system prompt
            trained = [index + added for index in reply.trained]
            exchanges = _masker_of(self).exchanges([*messages, reply.message], tools, trained)
        following = "".join(map("".join, exchanges)).removeprefix(exchanges[0].context)
        marks = [tokenizer.spell([each]) for each in tokenizer.image_marks if example["image_digests"]]
        if marks and any(mark in following for mark in (IMAGE, *marks)):
            raise ValueError(
                "an image comes after the first reply that carries loss. Give the replies before it `weight: 0`"
            )
        return exchanges


@lru_cache(maxsize=1)
def _masker_of(renderer: _Renderer) -> LossMasker:
    return LossMasker(_tokenizer_of(renderer))


@lru_cache(maxsize=1)
def _tokenizer_of(renderer: _Renderer) -> Tokenizer:
    tokenizer = Tokenizer(renderer.model, dict(renderer.options))
    tokenizer.require_known_options()
    return tokenizer


@lru_cache(maxsize=1)
def _image_processor_of(renderer: _Renderer) -> ImageProcessor:
    return ImageProcessor.of(renderer.model)


class DatasetTokenizer:
    """Tokenises data sets with one model's tokenizer and a recipe's settings, through the workspace's cache."""

    def __init__(self, model: Path, data: Data, workspace: Workspace) -> None:
        self._model = model
        self._data = data
        self._workspace = workspace

    @property
    def tokenizer(self) -> Tokenizer:
        return _tokenizer_of(self._renderer)

    @property
    def end_of_reply(self) -> int:
        """The id with which the responses of a supervised set end."""
        return self.tokenizer.encode([_masker_of(self._renderer).end_of_turn])[0][-1]

    def of(self, dataset: Examples) -> Iterator[tuple[pa.RecordBatch, pa.Table]]:
        """Each batch of examples, with its `text`, `token_ids`, prepared `images`, and any response."""
        # The tokenizer spreads its own work over the cores, but the template is Python's, and needs processes.
        processes = min(loky.cpu_count(), dataset.rows // _ROWS_WORTH_A_PROCESS)
        pool = None
        if processes > 1:
            # The standard library's would run the main script again in each process, and that may start a flow.
            pool = loky.ProcessPoolExecutor(processes, initializer=_become_a_worker, initargs=(os.getpid(),))
        pending: deque[tuple[pa.RecordBatch, Future[pa.Table]]] = deque()
        batches, done = dataset.batches(), 0
        try:
            while True:
                while len(pending) <= 2 * processes and (batch := next(batches, None)) is not None:
                    pending.append((batch, self._start(batch, dataset.source.templated, pool)))
                if not pending:
                    return
                batch, tokens = pending.popleft()
                yield batch, tokens.result()
                done += batch.num_rows
        except _Unrenderable as error:
            raise InputError(f"{dataset.place(done + error.args[0])}: {error.args[1]}.") from None
        except BrokenProcessPool:
            raise EngineError("A tokenising process died, most likely for lack of memory. Free some.") from None
        finally:
            if pool:
                pool.shutdown(kill_workers=bool(pending))

    def _start(self, batch: pa.RecordBatch, templated: bool, pool: Executor | None) -> "Future[pa.Table]":
        prompts = batch.select([*_INPUTS, "images"])
        key = digest_of([self._renderer.identity, templated, TableDigest(*_INPUTS).add(batch).of()])
        entry = self._workspace.tokens / f"{key}.parquet"
        result: Future[pa.Table] = Future()
        with suppress(DamagedError):
            result.set_result(read_table(entry))
            with suppress(OSError):
                os.utime(entry)  # `gc` removes what has not been used for long
            return result
        if pool:
            return pool.submit(self._renderer.tokenise, prompts, templated, entry)
        try:
            result.set_result(self._renderer.tokenise(prompts, templated, entry))
        except _Unrenderable as error:
            result.set_exception(error)
        return result

    @cached_property
    def _renderer(self) -> _Renderer:
        data, files = self._data, self._workspace.digests.by_name(self._model, side_files(self._model))
        libraries = [version(name) for name in ("tokenizers", "transformers")]
        code = [self._workspace.digests.of(file) for file in sorted(Path(__file__).parent.glob("*.py"))]
        settings = [data.template_options, data.system_prompt, data.max_image_tokens]
        identity = digest_of([files, libraries, code, *settings, image_marks(self._model)])
        options = tuple(data.template_options.items())
        return _Renderer(self._model, identity, options, data.system_prompt, data.max_image_tokens)


def _become_a_worker(parent: int) -> None:
    """A worker ignores Ctrl-C, which its parent handles, and ends with the parent even if that is killed."""

    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    threading.Thread(target=follow_parent, daemon=True).start()
