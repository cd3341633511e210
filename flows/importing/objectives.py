"""Tells whether a script trains by RL, by SFT, or with an objective that Reprise lacks, such as DPO."""

import re

from reprise.artifacts.errors import InputError
from reprise.flows.importing.shell.gaps import redacted
from reprise.flows.importing.translation import Translation, Untranslatable

# Any other program may put its own loss or loop behind the same keys, as SPIN and SPPO do.
_VERL_RL_PROGRAMS = re.compile(r"(^|[./])(main_ppo(_sync)?|main_dapo|fully_async_main)(\.py)?$")
_PREFERENCES = re.compile(r"(?<![a-z])(dpo|kto|orpo|simpo|sppo)(?![a-z])", re.IGNORECASE)


def is_supervised(job: Translation) -> bool:
    """Raises InputError for another objective, unless the user has said which algorithm takes its place."""
    chosen = job.draft.values.get("algorithm.name")
    try:
        found = _slime_is_supervised(job) if job.launch.project == "slime" else _verl_is_supervised(job)
        for flag in filter(_PREFERENCES.search, job.launch.flags):
            raise Untranslatable("", f"{job.spelt(flag)} is a setting of training on preferences")
    except Untranslatable as problem:
        if not chosen:
            reason = redacted(problem.reason, job.launch.secrets)
            raise InputError(
                f"The script does not seem to train by RL or SFT as Reprise does: {reason}. Nothing was written.\n"
                "To use one of Reprise's algorithms instead, import again with its name, as in "
                f"algorithm.name={'sft' if job.launch.project == 'verl_sft' else 'grpo'}."
            ) from None
        job.notes.append(f"Your `{chosen}` takes the place of the script's objective: {problem.reason}.")
        job.mark(problem.name, "dropped", "your `algorithm.name` takes its place")
        found = chosen == "sft" if job.launch.project == "slime" else job.launch.project == "verl_sft"
    if chosen and found != (chosen == "sft"):
        raise InputError(
            f"The script is for {'SFT' if found else 'RL'}, and has no settings for `{chosen}`. "
            "Import it without `algorithm.name`, or start from `reprise init`."
        )
    return found


def _verl_is_supervised(job: Translation) -> bool:
    if job.launch.project == "verl" and not _VERL_RL_PROGRAMS.search(job.launch.program):
        raise Untranslatable("", f"`{job.launch.program}` is not one of verl's own trainers")
    return job.launch.project == "verl_sft"


def _slime_is_supervised(job: Translation) -> bool:
    if problem := job.withheld(job.launch.flags.get("loss-type", [])):
        raise Untranslatable("loss_type", f"--loss-type is not known, since {problem}, which --env can give")
    loss = job.required("loss_type")
    gives_responses = "sft_rollout" in "".join(job.launch.flags.get("rollout-function-path", []))
    if loss not in ("policy_loss", "sft_loss"):
        raise Untranslatable("loss_type", f"Reprise has nothing like --loss-type {loss}")
    if loss == "sft_loss" and not gives_responses:
        raise Untranslatable("own_rollout", "without `sft_rollout`, `sft_loss` trains on what a function generates")
    if loss == "policy_loss" and (gives_responses or job.given("no_advantages")):
        raise Untranslatable(
            "loss_type", "it has the policy's loss, but no rewards. --loss-type sft_loss may be lacking"
        )
    return loss == "sft_loss"
