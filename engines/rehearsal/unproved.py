"""What a rehearsal could not prove: what it changed or left out, and what the twin gave it no chance to try."""

from collections.abc import Iterator

from reprise.artifacts.manifests import MANIFEST, Manifest
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.rehearsals import Rehearsal
from reprise.artifacts.runs import STAGES, Run
from reprise.engines.rehearsal.proved import describe_layout, result_of, reward_trial_of
from reprise.engines.rehearsal.training import Training


def unproved(run: Run, rehearsal: Rehearsal) -> Iterator[str]:
    original, small = rehearsal.original, run.recipe
    if unfinished := [stage for stage in STAGES if not result_of(run, stage)]:
        yield f"The stages that did not complete: {', '.join(unfinished)}."
    yield "The real weights: that they load, and that the model learns. The twin's scores mean nothing."
    yield (
        f"Memory and speed at full size: {original.rollout.prompts} x {original.rollout.samples} answers of up to "
        f"{original.rollout.max_new_tokens} tokens became {small.rollout.prompts} x {small.rollout.samples} of up to "
        f"{small.rollout.max_new_tokens}. `reprise plan` estimates the memory."
    )
    for role, twin in zip(("model", "teacher"), rehearsal.twins, strict=False):
        yield from (f"That the {role}'s files belong together: {note}." for note in twin.notes)
    if lowered := list(_lowered(original, small)):
        yield f"The full layout: {'; '.join(lowered)}."
    if tried := reward_trial_of(run):
        if tried.errors:
            yield f"That the reward never fails: it did for {len(tried.errors)} trial answer(s). {tried.errors[0]}"
        if refused := tried.rows - tried.rows_accepted:
            yield (
                f"That the reward accepts a right answer: for {refused} of {tried.rows} rows it refused the row's own, "
                "bare and in a box. If it wants another form, try that with `reprise grade`."
            )
    if original.model.precision not in ("auto", small.model.precision):
        yield f"The precision `{original.model.precision}`: here, the generator has only {small.model.precision}."
    if folder := result_of(run, "train"):
        yield from _untried(Training(folder), Manifest.read(folder / MANIFEST).output["precision"], original)
    yield from _of_the_site(original, small)


def _lowered(original: Recipe, small: Recipe) -> Iterator[str]:
    def parts(recipe: Recipe) -> dict[str, str]:
        scorers = {"reference": recipe.placement.reference, "old policy": recipe.placement.old_policy}
        rollout = recipe.rollout
        return {
            "trainer": describe_layout(recipe.train.parallel),
            "generators": f"{rollout.replicas} replica(s) on {rollout.devices(rollout.replicas)} device(s)",
            **{role: describe_layout(scorer.layout) for role, scorer in scorers.items() if scorer.devices},
            "pool": f"{recipe.pool.nodes} node(s)",
        }

    now = parts(small)
    return (
        f"the {role} had {now[role]}, not {before}" for role, before in parts(original).items() if now[role] != before
    )


def _untried(training: Training, precision: str, original: Recipe) -> Iterator[str]:
    answers = training.answers
    if errors := training.errors:
        yield f"That every answer gets a reward: {len(errors)} of {len(answers)} got none. {errors[-1]}"
    if all(answers["cut_off"].to_pylist()):
        yield "That a stop token ends an answer: all were cut off."
    if original.rollout.episode and not any(answers["inserted"].to_pylist()):
        yield "The episode's later turns and its tools: the twin's replies led to none."
    is_moved = original.pool.accelerator != training.last_job.pool.accelerator
    if is_moved and original.model.precision == "auto" and precision != "bfloat16":
        yield f"bfloat16: `auto` is {precision} here. To try it, add model.precision=bfloat16."


def _of_the_site(original: Recipe, small: Recipe) -> Iterator[str]:
    pool = original.pool
    if pool.accelerator != small.pool.accelerator:
        yield f"The `{pool.accelerator}` devices, with their drivers, kernels, collectives and releases of the engines."
    if pool.kind != small.pool.kind:
        yield f"The `{pool.kind}` pool, its network and its shared storage."
    left_out = [
        *(f"train.raw.{key}" for key in original.train.raw if key not in small.train.raw),
        *(f"rollout.raw.{key}" for key in original.rollout.raw if key not in small.rollout.raw),
        *(f"image.{key}" for key, value in original.image if value and value != getattr(small.image, key)),
        *(f"pool.environment.{name}" for name in pool.environment if name not in small.pool.environment),
        *["train.replay_experts"] * (original.train.replay_experts != small.train.replay_experts),
        *["storage.uri"] * bool(original.storage.uri),
        *["alarms"] * (original.alarms != small.alarms),
        *["model.start_from"] * (original.model.start_from != small.model.start_from),
    ]
    if left_out:
        yield f"These settings, which were left out: {', '.join(left_out)}."
    yield "Your Prefect, MLflow, registry, champion and webhook: none was contacted, and nothing was registered."
