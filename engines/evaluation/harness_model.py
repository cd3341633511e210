"""The model that lm-evaluation-harness sees. It notes each request, and gives the engines' reply if there is one."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from reprise.artifacts.data.tokenizer import Tokenizer
from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.evaluation import HarnessTask
from reprise.engines.evaluation.requests import Reply, Request
from reprise.engines.rewards.thinking import after_thinking, with_opened_thought

_DEFAULT_NEW_TOKENS = 256  # as for the harness's own models


class StoredReplies(TemplateLM):
    def __init__(
        self,
        replies: Mapping[Request, Reply],
        tokenizer: Tokenizer,
        settings: HarnessTask,
        context: int,
        new_tokens: int,
        needs_greedy: Collection[str],
    ) -> None:
        """`needs_greedy` has the tasks whose metric asks if a continuation is the likeliest, which costs a request."""
        super().__init__()
        self.asked: dict[Request, None] = {}
        self.cut_off: set[tuple[str, int]] = set()
        self._replies = replies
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
        return self._tokenizer.render(chat_history[:-1]) + chat_history[-1]["content"]  # the reply has been begun

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        self._tasks: Iterator[str] = (each.task_name for each in requests)
        return super().loglikelihood(requests, disable_tqdm)

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """The harness does not score a token that spans the seam, and a choice without tokens would always win."""
        before, after = super()._encode_pair(context, continuation)
        if before + after != self.tok_encode(context + continuation) or not after:
            before, after = self.tok_encode(context), self.tok_encode(continuation, add_special_tokens=False)
        if not after:
            raise InputError("A task of `eval.lm_eval` has an empty choice or target. Mend or remove that row.")
        return before, after

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        results = []
        for task, (_texts, context, continuation) in zip(self._tasks, requests, strict=True):
            new_tokens = len(continuation) if task in self._needs_greedy else 0
            reply = self._ask(Request(self._fitted(context, len(continuation)), tuple(continuation), new_tokens))
            results.append((reply.logprob, list(reply.token_ids) == continuation))
        return results

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = True) -> list[str]:
        texts = []
        for request in requests:
            prompt, settings = request.args[0], normalize_gen_kwargs(request.args[1], _DEFAULT_NEW_TOKENS)
            if settings["do_sample"]:
                raise InputError(f"`{request.task_name}` samples its answers. Use a task that is answered greedily.")
            context = self.tok_encode(prompt)
            new_tokens = self._room(settings["max_gen_toks"], len(context))
            reply = self._ask(Request(self._fitted(context, new_tokens), new_tokens=new_tokens))
            whole = self._tokenizer.decode(reply.token_ids[: None if reply.cut_off else -1])
            said = after_thinking(with_opened_thought(prompt, whole))
            said, is_whole = said if said == whole else said.lstrip(), not reply.cut_off
            # Less than the harness's default is a task's way to ask for the start of a response.
            wanted, tokens = settings["max_gen_toks"], self.tok_encode(said, add_special_tokens=False)
            if wanted < min(len(tokens), new_tokens, _DEFAULT_NEW_TOKENS) and not self._own_limit:
                said, is_whole = self._tokenizer.decode(tokens[:wanted]), True
            texts.append(postprocess_generated_text(said, settings["until"], None))
            if not is_whole and not any(stop and stop in said for stop in settings["until"]):
                self.cut_off.add((request.task_name, request.doc_id))
        return texts

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = True) -> list[float]:
        raise InputError(f"`{requests[0].task_name}` measures perplexity. A guard set needs a task with answers.")

    def _room(self, the_tasks: int, prompt_tokens: int) -> int:
        """A task's limit suits a base model that continues a text. A chat model explains, and may think first."""
        if self._own_limit or not self._chat:
            return self._own_limit or the_tasks
        return max(the_tasks, min(self._new_tokens, self._context - prompt_tokens))

    def _fitted(self, context: list[int], more: int) -> tuple[int, ...]:
        """The harness's own models would cut the prompt's start off, and with it the template's."""
        if len(context) + more > self._context:
            raise InputError(
                f"A task of `eval.lm_eval` needs {len(context) + more} tokens for one question, and the model and "
                f"`rollout.cache_tokens` allow {self._context}. Lower its `few_shot`, or raise the cache."
            )
        return tuple(context)

    def _ask(self, request: Request) -> Reply:
        self.asked[request] = None
        if self._replies and request not in self._replies:
            raise InputError("A task of `eval.lm_eval` asks other questions each time. Use one that does not.")
        return self._replies.get(request, Reply())
