"""Runs a task of lm-evaluation-harness in the control plane, in two passes.

The first collects its requests. The engines run them, and the second scores their stored results. So neither the
engines' image nor their nodes need the harness or its data.
"""

import io
import json
import math
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from difflib import get_close_matches
from importlib.metadata import version
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.evaluator import evaluate
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.tasks import TaskManager

from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.errors import InputError, RepriseError, TransientError
from reprise.artifacts.faults import is_transient
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.files.documents import write_table
from reprise.artifacts.recipe.sections.evaluation import HarnessTask
from reprise.engines.evaluation.requests import HarnessRequest, HarnessResult
from reprise.engines.rewards.extraction.thinking import after_thinking, with_opened_thought

_DEFAULT_NEW_TOKENS = 256  # as for the harness's own models
_HARNESS_SEED, _FEW_SHOT_SEED = 0, 1234  # the harness's own defaults
_RESPONSES = pa.schema(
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
    """One entry of `eval.lm_eval`. Making it is the first pass, which fills `requests`; `grade` is the second."""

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
        self.requests: list[HarnessRequest] = list(model.asked)
        self.rows = len(ungraded)
        grading = {name: _grading(task) for name, task in self._loaded["tasks"].items()}
        golds = [row["answer"] for row in ungraded]
        self.digest = digest_of([self.requests, golds, grading, settings.metric, version("lm_eval")])

    def grade(self, results: Sequence[HarnessResult], file: Path) -> None:
        rows = self._grade(self._model(dict(zip(self.requests, results, strict=True))))
        write_table(pa.Table.from_pylist(rows, _RESPONSES), file)

    def _load(self) -> Any:
        task = self.settings.task
        if self.settings.is_file and not Path(task).is_file():
            raise InputError(f"The task file {task} does not exist. Fix `eval.lm_eval`.")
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

    def _model(self, results: dict[HarnessRequest, HarnessResult]) -> "_ReplayModel":
        needs_greedy = {
            name
            for name, task in self._loaded["tasks"].items()
            if task.get_config("output_type") == "loglikelihood" or self._metric(task)[0] == "exact_match"
        }
        return _ReplayModel(results, self._tokenizer, self.settings, self._context, self._new_tokens, needs_greedy)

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

    def _grade(self, model: "_ReplayModel") -> list[dict[str, Any]]:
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

    def _rows(self, name: str, logged: list[dict[str, Any]], model: "_ReplayModel") -> Iterator[dict[str, Any]]:
        metric, filter_name = self._metric(self._loaded["tasks"][name])
        filters = list(dict.fromkeys(each["filter"] for each in logged))
        if filter_name and filter_name not in filters:
            raise InputError(f"`{name}` has no filter `{filter_name}`. Put one of {', '.join(filters)} in `metric`.")
        for each in (each for each in logged if each["filter"] == (filter_name or filters[0])):
            score = float(each[metric]) if not isinstance(each[metric], list | tuple) else math.nan
            if not 0 <= score <= 1:
                raise InputError(f"`{metric}` of `{name}` is {each[metric]!r}, not from 0 to 1. Use another `metric`.")
            response = each["resps"][0][0]
            yield {
                "task": name,
                "prompt": each["arguments"][0][0],
                "response": response if isinstance(response, str) else json.dumps(each["filtered_resps"]),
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
            kind = TransientError if is_transient(error) else InputError
            raise kind(
                f"lm-evaluation-harness cannot run `{self.settings.task}`: {type(error).__name__}: {error}. "
                "Fix that, or remove the task from `eval.lm_eval`."
            ) from error
        finally:
            random.setstate(state)


class _ReplayModel(TemplateLM):
    """The model that the harness sees. It notes each request, and returns the engines' result if there is one."""

    def __init__(
        self,
        results: Mapping[HarnessRequest, HarnessResult],
        tokenizer: Tokenizer,
        settings: HarnessTask,
        context: int,
        new_tokens: int,
        needs_greedy: Collection[str],
    ) -> None:
        """`needs_greedy` has the tasks whose metric asks if a continuation is the likeliest, which costs a request."""
        super().__init__()
        self.asked: dict[HarnessRequest, None] = {}
        self.cut_off: set[tuple[str, int]] = set()
        self._results = results
        self._tokenizer = tokenizer
        self._chat = settings.chat
        self._own_limit = settings.max_new_tokens
        self._new_tokens = new_tokens
        self._context = context
        self._needs_greedy = needs_greedy

    @property
    def eot_token_id(self) -> int | None:
        return self._tokenizer.end_of_turn

    @property
    def tokenizer_name(self) -> str:
        return "reprise"  # it names a cache, which is off

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        special = not self._chat if add_special_tokens is None else add_special_tokens
        return self._tokenizer.encode([string], special_tokens=special)[0]

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        if add_generation_prompt:
            return self._tokenizer.render(chat_history)
        return self._tokenizer.render(chat_history[:-1]) + chat_history[-1]["content"]  # the response has been begun

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        self._tasks: Iterator[str] = (each.task_name for each in requests)
        return super().loglikelihood(requests, disable_tqdm)

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """The harness does not score a token that spans both texts, and a choice without tokens would always win."""
        before, after = super()._encode_pair(context, continuation)
        if before + after != self.tok_encode(context + continuation) or not after:
            before, after = self.tok_encode(context), self.tok_encode(continuation, add_special_tokens=False)
        if not after:
            raise InputError("A task of `eval.lm_eval` has an empty choice or target. Fix or remove that row.")
        return before, after

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        scored = []
        for task, (_texts, context, continuation) in zip(self._tasks, requests, strict=True):
            new_tokens = len(continuation) if task in self._needs_greedy else 0
            result = self._ask(
                HarnessRequest(self._fitted(context, len(continuation)), tuple(continuation), new_tokens)
            )
            scored.append((result.logprob, list(result.token_ids) == continuation))
        return scored

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = True) -> list[str]:
        texts = []
        for request in requests:
            prompt, settings = request.args[0], normalize_gen_kwargs(request.args[1], _DEFAULT_NEW_TOKENS)
            if settings["do_sample"]:
                raise InputError(f"`{request.task_name}` samples its responses. Use a task that decodes greedily.")
            context = self.tok_encode(prompt)
            new_tokens = self._room(settings["max_gen_toks"], len(context))
            result = self._ask(HarnessRequest(self._fitted(context, new_tokens), new_tokens=new_tokens))
            whole = self._tokenizer.decode(result.token_ids[: None if result.cut_off else -1])
            text = after_thinking(with_opened_thought(prompt, whole))
            text, is_whole = text if text == whole else text.lstrip(), not result.cut_off
            # Less than the harness's default is a task's way to ask for the start of a response.
            wanted = settings["max_gen_toks"]
            wants_the_start = wanted < min(new_tokens, _DEFAULT_NEW_TOKENS) and not self._own_limit
            if text and wants_the_start and len(tokens := self.tok_encode(text, add_special_tokens=False)) > wanted:
                text, is_whole = self._tokenizer.decode(tokens[:wanted]), True
            texts.append(postprocess_generated_text(text, settings["until"], None))
            if not is_whole and not any(stop and stop in text for stop in settings["until"]):
                self.cut_off.add((request.task_name, request.doc_id))
        return texts

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = True) -> list[float]:
        raise InputError(f"`{requests[0].task_name}` measures perplexity. A guard set needs a task with answers.")

    def _room(self, task_limit: int, prompt_tokens: int) -> int:
        """A task's limit suits a base model that continues a text. A chat model explains, and may think first."""
        if self._own_limit or not self._chat:
            return self._own_limit or task_limit
        return max(task_limit, min(self._new_tokens, self._context - prompt_tokens))

    def _fitted(self, context: list[int], more: int) -> tuple[int, ...]:
        """The harness's own models would cut the prompt's start off, and with it the template's."""
        if len(context) + more > self._context:
            raise InputError(
                f"A task of `eval.lm_eval` needs {len(context) + more} tokens for one question, and the model's "
                f"context or `rollout.cache_tokens` allows {self._context}. Lower its `few_shot`, or raise the cache."
            )
        return tuple(context)

    def _ask(self, request: HarnessRequest) -> HarnessResult:
        self.asked[request] = None
        if self._results and request not in self._results:
            raise InputError("A task of `eval.lm_eval` asks other questions each time. Use one that does not.")
        return self._results.get(request, HarnessResult())


def _grading(task: Any) -> str:
    """The settings that turn a response into a score. The harness gives a function as its source."""
    config = task.dump_config()
    parts = [config.get(key) for key in ("metric_list", "filter_list", "process_results", "generation_kwargs")]
    return json.dumps(parts, default=task.config.serialize_function)
