"""A task of lm-evaluation-harness, in the control plane: it makes its requests, and later grades the replies.

Between the two, the engines reply. So neither their image nor their nodes need the harness or its data.
"""

import io
import json
import math
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from difflib import get_close_matches
from importlib.metadata import version
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager

from reprise.artifacts.data.tokenizer import Tokenizer
from reprise.artifacts.digests import digest_of
from reprise.artifacts.documents import write_table
from reprise.artifacts.errors import InputError, RepriseError, TransientError
from reprise.artifacts.recipe.evaluation import HarnessTask
from reprise.engines.evaluation.harness_model import StoredReplies
from reprise.engines.evaluation.requests import Reply, Request

_HARNESS_SEED, _FEW_SHOT_SEED = 0, 1234  # the harness's own defaults
_ANSWERS = pa.schema(
    {
        "group": pa.int64(),
        "task": pa.string(),
        "prompt": pa.string(),
        "response": pa.string(),
        "answer": pa.string(),
        "reward": pa.float64(),
        "final_answer": pa.string(),
        "cut_off": pa.bool_(),
    }
)

datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # it would report each load, even of a local file
datasets.disable_progress_bars()


class Harness:
    def __init__(
        self, settings: HarnessTask, tokenizer: Tokenizer, system_prompt: str | None, context: int, new_tokens: int
    ) -> None:
        """`new_tokens` is what the recipe's own sets give a response."""
        self.settings = settings
        self._new_tokens = new_tokens
        self._tokenizer = tokenizer
        self._system_prompt = system_prompt if settings.chat else None
        self._context = context
        with self._running():
            self._loaded = self._load()
        model = self._model({})
        ungraded = self._grade(model)
        self.requests: list[Request] = list(model.asked)
        self.rows = len(ungraded)
        grading = {name: _grading(task) for name, task in self._loaded["tasks"].items()}
        golds = [row["answer"] for row in ungraded]
        self.digest = digest_of([self.requests, golds, grading, settings.metric, version("lm_eval")])

    def grade(self, replies: Sequence[Reply], answers: Path) -> None:
        rows = self._grade(self._model(dict(zip(self.requests, replies, strict=True))))
        write_table(pa.Table.from_pylist(rows, _ANSWERS), answers)

    def _load(self) -> Any:
        task = self.settings.task
        if self.settings.is_file and not Path(task).is_file():
            raise InputError(f"The task file {task} does not exist. Mend `eval.lm_eval`.")
        manager = TaskManager(include_defaults=not self.settings.is_file)  # which takes seconds
        if not self.settings.is_file and task not in manager.all_tasks:
            nearest = ", ".join(get_close_matches(task, manager.all_tasks)) or "those of `lm-eval ls tasks`"
            raise InputError(f"lm-evaluation-harness has no task `{task}`. Try {nearest}.")
        loaded = manager.load([task])
        for each in loaded["tasks"].values():
            shots = each.get_config("num_fewshot")
            if shots is None or (shots and self.settings.few_shot is not None):  # a task can insist on none
                each.set_config(key="num_fewshot", value=self.settings.few_shot or 0)
        return loaded

    def _model(self, replies: dict[Request, Reply]) -> StoredReplies:
        needs_greedy = {
            name
            for name, task in self._loaded["tasks"].items()
            if task.get_config("output_type") == "loglikelihood" or self._metric(task)[0] == "exact_match"
        }
        return StoredReplies(replies, self._tokenizer, self.settings, self._context, self._new_tokens, needs_greedy)

    def _metric(self, task: Any) -> tuple[str, str]:
        """With its filter, which is empty for the task's first."""
        means = [name for name, how in task.aggregation().items() if getattr(how, "__name__", "") == "mean"]
        usable = [name for name in means if task.higher_is_better().get(name)]
        metric, _, filter_name = (self.settings.metric or next(iter(usable), "")).partition(",")
        if metric not in usable:
            raise InputError(
                f"A guard set needs a metric that is a mean over rows, and better when higher. `{task.task_name}` has "
                + (f"{', '.join(usable)}: set `metric` to one of those." if usable else "none: use another task.")
            )
        return metric, filter_name.strip()

    def _grade(self, model: StoredReplies) -> list[dict[str, Any]]:
        with self._running():
            for task in self._loaded["tasks"].values():
                task.set_fewshot_seed(_FEW_SHOT_SEED)
            logged = evaluate(
                lm=model,
                task_dict=self._loaded,
                limit=self.settings.limit,
                bootstrap_iters=0,
                system_instruction=self._system_prompt,
                apply_chat_template=self.settings.chat,
                fewshot_as_multiturn=self.settings.chat,
            )["samples"]
        rows = [row for name in sorted(logged) for row in self._rows(name, logged[name], model)]
        return [{"group": number, **row} for number, row in enumerate(rows)]

    def _rows(self, name: str, logged: list[dict[str, Any]], model: StoredReplies) -> Iterator[dict[str, Any]]:
        metric, filter_name = self._metric(self._loaded["tasks"][name])
        filters = list(dict.fromkeys(each["filter"] for each in logged))
        if filter_name and filter_name not in filters:
            raise InputError(f"`{name}` has no filter `{filter_name}`. Put one of {', '.join(filters)} in `metric`.")
        for each in (each for each in logged if each["filter"] == (filter_name or filters[0])):
            score = float(each[metric]) if not isinstance(each[metric], list | tuple) else math.nan
            if not 0 <= score <= 1:
                raise InputError(f"`{metric}` of `{name}` is {each[metric]!r}, not from 0 to 1. Use another `metric`.")
            reply = each["resps"][0][0]
            yield {
                "task": name,
                "prompt": each["arguments"][0][0],
                "response": reply if isinstance(reply, str) else json.dumps(each["filtered_resps"]),
                "answer": str(each["target"]),
                "reward": score,
                "cut_off": (name, each["doc_id"]) in model.cut_off,
            }

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Some tasks shuffle their choices with Python's shared generator."""
        state = random.getstate()
        random.seed(_HARNESS_SEED)
        try:
            with redirect_stderr(io.StringIO()):  # its progress bars
                yield
        except RepriseError:
            raise
        except Exception as error:
            kind = TransientError if isinstance(error, ConnectionError | TimeoutError) else InputError
            raise kind(
                f"lm-evaluation-harness cannot run `{self.settings.task}`: {type(error).__name__}: {error}. "
                "Mend that, or remove the task from `eval.lm_eval`."
            ) from error
        finally:
            random.setstate(state)


def _grading(task: Any) -> str:
    """The settings that turn a reply into a score. The harness gives a function as its source."""
    config = task.dump_config()
    parts = [config.get(key) for key in ("metric_list", "filter_list", "process_results", "generation_kwargs")]
    return json.dumps(parts, default=task.config.serialize_function)
