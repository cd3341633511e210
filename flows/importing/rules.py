"""The rules that all projects share. Each project's table says which of its flags a name such as `steps` stands for."""

import os
import re
from collections.abc import Mapping

from reprise.artifacts.data.sets.datasets import read_dataset
from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.keys import type_at
from reprise.artifacts.recipe.sections.base import Count
from reprise.flows.importing.translation import Translation, Untranslatable

_KL_ESTIMATORS = {"k1": "k1", "kl": "k1", "k2": "k2", "mse": "k2", "k3": "k3", "low_var_kl": "k3"}
DECAYS = {name: name for name in ("constant", "linear", "cosine")}
# Of the evaluation that an SFT recipe gets.
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 500
_MOST_NEW_TOKENS = 2048
AS_AN_AGENT = "make it an agent that calls OpenAI's chat API (docs/how-to/agents.md), and give file.py:function"


def copy_plain_keys(job: Translation) -> None:
    """The settings that carry over as they are, or nearly so."""
    for key in (name for name in job.table.read if "." in name):
        if job.is_supervised and not key.startswith("train."):
            continue
        with job.rule(key):
            if job.text(key) is not None:
                is_count = type_at(key.split(".")) in (int, Count | None)
                job.put(key, job.count(key) if is_count else job.number(key))
    if not job.is_supervised:
        with job.rule("algorithm.clip_low"):
            job.put("algorithm.clip_low", min(1.0, job.number("clip_low")))  # a ratio is never below 0
        with job.rule("rollout.top_k"):
            job.put("rollout.top_k", job.positive("top_k"))
    with job.rule("seed"):
        job.put("seed", job.count("seed", least=0) if job.text("seed") else None)
    with job.rule("model.path"):
        path = job.required("model")
        is_on_hub = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path) and not (job.directory / path).parent.exists()
        job.put("model.path", path if is_on_hub else anchored(job, path))
    with job.rule():
        job.choice("optimizer", dict.fromkeys(("adam", "adamw", "fusedadam")))
        job.mark("optimizer", "dropped", "Reprise's optimizer is AdamW")
    with job.rule():
        if not job.is_on("shuffle"):
            job.mark("shuffle", "unmapped", "Reprise always shuffles the prompts")
            job.notes.append("The script takes the prompts in the file's order. Reprise shuffles them.")
        else:
            job.mark("shuffle", "dropped", "Reprise does this anyway")


def anchored(job: Translation, path: str) -> str:
    """An absolute path, since the recipe may be written to another folder than the script runs in."""
    if "://" in path:
        raise Untranslatable("", "the script gives a URL. Download it, and give the path of the copy")
    return os.path.normpath(path if path.startswith("~") else job.directory / path)


def put_sampling(job: Translation, source: str, temperature: float) -> None:
    """How an evaluation set is sampled. Greedy responses are all the same, so one is enough."""
    job.consider("eval_samples", "eval_top_p", "eval_top_k")
    temperature = 0 if job.positive("eval_top_k") == 1 else temperature
    job.put(f"{source}.temperature", temperature)
    if temperature:
        job.put(f"{source}.samples", job.count("eval_samples"))
        job.put(f"{source}.top_p", job.number("eval_top_p"))
        job.put(f"{source}.top_k", job.positive("eval_top_k"))


def put_length(job: Translation) -> None:
    with job.rule("train.steps"):
        job.put("train.steps", job.count("steps") if job.text("steps") else None)
    put_epochs(job)


def put_epochs(job: Translation) -> None:
    if "train.steps" in job.draft.values or "train.steps" in job.draft.open:
        return job.mark("epochs", "dropped", "the number of steps takes its place, even if the epochs would end sooner")
    with job.rule("train.epochs"):
        job.put("train.epochs", job.count("epochs"))
    return None


def share_of_steps(job: Translation, name: str) -> float:
    """A flag's share of the run, in steps. With epochs, that takes the number of rows."""
    share = job.number(name)
    if "train.epochs" not in job.draft.values or "train.steps" in job.draft.values:
        return share * int(job.setting("train.steps"))
    epochs = float(job.setting("train.epochs"))
    size = int(job.setting("train.batch_size" if job.is_supervised else "rollout.prompts"))
    try:
        sources = job.draft.recipe(job.directory, "data.train.").data.sources
        rows = sum(read_dataset(source, supervised=job.is_supervised).rows for source in sources)
    except InputError:
        reason = f"the data cannot be read here. Write {share * epochs:g} * its rows / {size}, as a whole number"
        raise Untranslatable(name, reason) from None
    return share * epochs * rows / size


def require_usual_column(job: Translation, name: str, usual: str) -> None:
    if job.text(name) != usual:
        raise Untranslatable(name, f"Reprise reads the column `{usual}`. Rename yours")
    job.mark(name, "dropped", "Reprise finds that column itself")


def put_kl(job: Translation, weight: str, estimator: str, applied_to: str) -> None:
    if coefficient := job.number(weight):
        job.put("algorithm.kl.coefficient", coefficient)
        job.put("algorithm.kl.estimator", job.choice(estimator, _KL_ESTIMATORS))
        job.put("algorithm.kl.applied_to", applied_to)


def put_reward(job: Translation, name: str, which: str) -> None:
    """The other projects' maths rewards all need a marked answer, so a last number does not count."""
    job.put("reward.name", name)
    job.put("reward.last_number", "never" if name == "math" else None)
    job.notes.append(
        f"Reprise's reward `{name}` replaces {which}. It scores 0 or 1, and may accept other forms of an answer. "
        "Try it with `reprise grade`."
    )


def agent_key(job: Translation) -> str:
    """The key that takes the place of a script's own loop of turns. The user may have set another kind."""
    return next(filter(job.draft.is_fixed, ("rollout.episode", "rollout.agent.command")), "rollout.agent.function")


def put_template_options(job: Translation, options: Mapping[str, object]) -> None:
    for name, value in options.items():
        if not isinstance(value, str | int):
            raise Untranslatable("chat_options", "a template's option must be text, a whole number or a switch")
        job.put(f"data.template_options.{name}", value)


def put_evaluation(job: Translation) -> None:
    """An SFT script neither generates nor grades, but every run of Reprise's ends with an evaluation."""
    draft = job.draft
    if not any(key.startswith("reward.") for key in draft.values):
        draft.put(
            "reward.name", "f1", "Word overlap with the row's response. `math`, `label` or `json` may suit better"
        )
    longest = int(draft.values.get("data.max_response_tokens", _MOST_NEW_TOKENS))
    draft.put("rollout.max_new_tokens", min(longest, _MOST_NEW_TOKENS), "The longest response in evaluation")
    source = "data.train.0" if "data.train.0.path" in draft.values else "data.train"
    if "eval.sets.0.path" not in draft.values and "eval.sets.0.path" not in draft.open:
        if reason := draft.open.get(f"{source}.path"):
            return draft.leave_open("eval.sets.0.path", reason)
        draft.put("eval.sets.0.path", draft.values[f"{source}.path"])
        draft.put("eval.sets.0.share", _HELD_OUT_SHARE, "Never trained on")
        draft.put("eval.sets.0.limit", _MOST_HELD_OUT)
        job.notes.append(
            f"A run ends with an evaluation, so {_HELD_OUT_SHARE:.0%} of the training rows are held out for it. "
            "For a set of your own, import again with eval.sets.0.path=FILE."
        )
    for column in ("prompt_column", "answer_column"):
        if (name := draft.values.get(f"{source}.{column}")) and f"eval.sets.0.{column}" not in draft.values:
            draft.put(f"eval.sets.0.{column}", name)
    return None
