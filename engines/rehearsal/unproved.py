"""What a rehearsal could not prove: what it changed or left out, and what the tiny model gave it no chance to try."""

from collections.abc import Iterator
from pathlib import Path

from reprise.artifacts.formats.manifests import MANIFEST, Manifest
from reprise.artifacts.formats.rehearsals import Rehearsal
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.store.runs import STAGES, Run
from reprise.engines.rehearsal.fault_injection import DRILL
from reprise.engines.rehearsal.results import (
    Training,
    describe_layout,
    of_phase,
    result_of,
    reward_check_of,
    roles_of,
    suffixes_of,
)

_OF_EACH_PHASE = ("check", "train", "convert", "evaluate")


def unproved(run: Run, rehearsal: Rehearsal) -> Iterator[str]:
    original, small = rehearsal.original, run.recipe
    suffixes = suffixes_of(original)
    earlier = [f"{stage}{suffix}" for suffix in suffixes.values() if suffix for stage in _OF_EACH_PHASE]
    if unfinished := [stage for stage in (*earlier, *STAGES) if not result_of(run, stage)]:
        yield f"The stages that did not complete: {', '.join(unfinished)}."
    yield "The real weights: that they load, and that the model learns. The tiny model's scores mean nothing."
    for role, tiny in zip(roles_of(rehearsal.twins), rehearsal.twins, strict=True):
        yield from (f"That the {role}'s files belong together: {note}." for note in tiny.notes)
    phases = zip(suffixes.items(), original.each_phase().values(), small.each_phase().values(), strict=True)
    for number, ((name, suffix), whole, shrunk) in enumerate(phases):
        yield from of_phase(name, _of_a_phase(whole, shrunk, result_of(run, f"train{suffix}"), is_first=not number))
    if checked := reward_check_of(run):
        if checked.errors:
            yield f"That the reward never fails: it did for {len(checked.errors)} test response(s). {checked.errors[0]}"
        if refused := checked.rows - checked.rows_without_gold - checked.rows_accepted:
            yield (
                f"That the reward accepts a right answer: for {refused} of {checked.rows} rows it refused the "
                "row's own, bare and in a box. If it wants another form, try that with `reprise grade`."
            )
        if checked.rows_without_gold:
            yield (
                f"That the reward tells good responses from bad: {checked.rows_without_gold} of {checked.rows} rows "
                "have no answer to try. Try responses of your own with `reprise grade`."
            )
    if original.model.precision not in ("auto", small.model.precision):
        yield f"The precision `{original.model.precision}`: here, the generator has only {small.model.precision}."
    if folder := result_of(run, "train"):
        precision = Manifest.read(folder / MANIFEST).output["precision"]
        is_moved = original.pool.accelerator != small.pool.accelerator
        if is_moved and original.model.precision == "auto" and precision != "bfloat16":
            yield f"bfloat16: `auto` is {precision} here. To try it, add model.precision=bfloat16."
    yield from _of_the_site(original, small)


def _of_a_phase(original: Recipe, small: Recipe, trained: Path | None, *, is_first: bool) -> Iterator[str]:
    if original.algorithm.is_supervised:
        batch = (
            f"{original.train.batch_size} rows a step became {small.train.batch_size}, which need not be the longest"
        )
    else:
        before, after = original.rollout, small.rollout
        batch = (
            f"{before.prompts} x {before.samples} responses of up to {before.max_new_tokens} tokens became "
            f"{after.prompts} x {after.samples} of up to {after.max_new_tokens}"
        )
    yield f"Memory and speed at full size: {batch}. `reprise plan` estimates the memory."
    if lowered := list(_lowered(original, small)):
        yield f"The full layout: {'; '.join(lowered)}."
    ends = {
        "train.epochs": original.train.epochs,
        "train.max_minutes": original.train.max_minutes,
        "validation.patience": original.validation.patience,
    }
    if keys := [f"`{key}`" for key, value in ends.items() if value]:
        yield f"The end by {' or '.join(keys)}: it was to make {small.train.steps} steps."
    if original.validation.sets and not is_first:
        yield "That it beats the model that it starts from. If it does not, a real run keeps that model."
    if trained and not original.algorithm.is_supervised:
        yield from _untried(Training(trained), original)


def _lowered(original: Recipe, small: Recipe) -> Iterator[str]:
    def parts(recipe: Recipe) -> dict[str, str]:
        workers = {"reference": recipe.placement.reference, "old policy": recipe.placement.old_policy}
        rollout = recipe.rollout
        return {
            "trainer": describe_layout(recipe.train.parallel),
            "generators": f"{rollout.replicas} replica(s) on {rollout.devices(rollout.replicas)} device(s)",
            **{role: describe_layout(worker.layout) for role, worker in workers.items() if worker.devices},
            "pool": f"{recipe.pool.nodes} node(s)",
        }

    now = parts(small)
    return (
        f"the {role} had {now[role]}, not {before}" for role, before in parts(original).items() if now[role] != before
    )


def _untried(training: Training, original: Recipe) -> Iterator[str]:
    responses = training.responses
    if errors := training.errors:
        yield f"That every response gets a reward: {len(errors)} of {len(responses)} got none. {errors[-1]}"
    if all(responses["cut_off"].to_pylist()):
        yield "That a stop token ends a response: all were cut off."
    if original.rollout.has_episodes and not any(responses["inserted"].to_pylist()):
        yield "The episode's later turns and its tools: the tiny model's responses led to none."
    if any(DRILL in dict(parts) for parts in responses["reward_parts"].to_pylist()):
        yield "That rewards differ within a group: here points were made up. A run stops if they never differ."


def _left_out_of_a_phase(original: Recipe, small: Recipe) -> list[str]:
    return [
        *(f"train.raw.{key}" for key in original.train.raw if key not in small.train.raw),
        *(f"rollout.raw.{key}" for key in original.rollout.raw if key not in small.rollout.raw),
        *["train.replay_experts"] * (original.train.replay_experts != small.train.replay_experts),
        *["alarms"] * (original.alarms != small.alarms),
    ]


def _of_the_site(original: Recipe, small: Recipe) -> Iterator[str]:
    pool = original.pool
    if pool.accelerator != small.pool.accelerator:
        yield f"The `{pool.accelerator}` devices, with their drivers, kernels, collectives and releases of the engines."
    if pool.kind != small.pool.kind:
        yield f"The `{pool.kind}` pool, its network and its shared storage."
    phases = zip(original.each_phase().values(), small.each_phase().values(), strict=True)
    left_out = [
        *dict.fromkeys(key for whole, shrunk in phases for key in _left_out_of_a_phase(whole, shrunk)),
        *(f"image.{key}" for key, value in original.image if value and value != getattr(small.image, key)),
        *(f"pool.environment.{name}" for name in pool.environment if name not in small.pool.environment),
        *["storage.uri"] * bool(original.storage.uri),
        *["model.start_from"] * (original.model.start_from != small.model.start_from),
    ]
    if left_out:
        yield f"These settings, which were left out: {', '.join(left_out)}."
    yield "Your Prefect, MLflow, registry, champion and webhook: none was contacted, and nothing was registered."
