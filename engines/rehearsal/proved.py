"""What a rehearsal has proved. Each line is read from what a stage has left, and none from what it was asked to do."""

from collections import Counter
from collections.abc import Iterator

import pyarrow.compute as pc

from reprise.artifacts.files.model_files import read_json
from reprise.artifacts.formats.checkpoints import Checkpoints
from reprise.artifacts.formats.manifests import MANIFEST, Manifest
from reprise.artifacts.formats.outputs import Exported, Scores, Trained
from reprise.artifacts.formats.rehearsals import Judged, Rehearsal, RehearsalSet, TinyModelsMade
from reprise.artifacts.store.runs import Run
from reprise.engines.rehearsal.fault_injection import DRILL, KILLED_IN_STEP
from reprise.engines.rehearsal.results import (
    CHANGED,
    Training,
    describe_layout,
    of_phase,
    result_of,
    reward_check_of,
    roles_of,
    suffixes_of,
)
from reprise.engines.rl.methods import Method


def proved(run: Run, rehearsal: Rehearsal) -> Iterator[str]:
    sets = "; ".join(map(_describe_set, rehearsal.sets))
    yield f"Data: every row was read, put through the chat template and tokenised ({sets})."
    yield "Sizes: the recipe's own layout, batch and lengths suit the real model's config and those prompts."
    if checked := reward_check_of(run):
        has_gold = checked.rows > checked.rows_without_gold
        accepted = f", and accepted the gold for {checked.rows_accepted} of them" * has_gold
        yield (
            f"Reward: it scored {checked.answers - len(checked.errors)} {'right' if has_gold else 'made-up'}, empty "
            f"and cut-off responses to {checked.rows} rows from all over the data{accepted}."
        )
    if folder := result_of(run, "twin"):
        made = TinyModelsMade.model_validate(Manifest.read(folder / MANIFEST).output)
        for role, tiny, parameters in zip(roles_of(rehearsal.twins), rehearsal.twins, made.parameters, strict=True):
            kind = read_json(tiny.folder / "config.json")["model_type"]
            yield f"{role.title()}: transformers builds it as a tiny `{kind}` model of {parameters:,} parameters."
    for name, suffix in suffixes_of(rehearsal.original).items():
        yield from of_phase(name, _of_a_phase(run, suffix))
    if folder := result_of(run, "promote"):
        reasons = Judged.model_validate(Manifest.read(folder / MANIFEST).output).reasons
        yield f"Gate: it judged the export against the starting model, on {len(reasons)} set(s)."


def _describe_set(data: RehearsalSet) -> str:
    name = f"{data.name} in `{data.phase}`" if data.phase else data.name
    tokens = f"{data.longest_example or data.longest} tokens"
    return f"{name}, {data.rows} rows of up to {tokens}{' with the response' * bool(data.longest_example)}"


def _of_a_phase(run: Run, suffix: str) -> Iterator[str]:
    if folder := result_of(run, f"train{suffix}"):
        training, trained = Training(folder), Trained.model_validate(Manifest.read(folder / MANIFEST).output)
        if not training.last_job.algorithm.is_supervised:
            yield from _of_responses(training)
        yield from _of_updates(training, trained)
        if steps := training.steps_with("validation/"):
            yield (
                f"Validation: its sets were scored after steps {', '.join(map(str, steps))}, and the checkpoint of "
                f"step {trained.step} was kept as the best."
            )
        yield from _of_the_resume(training)
    if folder := result_of(run, f"convert{suffix}"):
        manifest = Manifest.read(folder / MANIFEST)
        export = Exported.model_validate(manifest.output)
        checker = "the generator" if export.checked_with == "generator" else export.checked_with
        yield (
            f"Export: {manifest.metrics[CHANGED]:.0f} of its {export.tensors} tensors differ from those that training "
            f"started from. In {checker}, its log-probabilities are within {export.logprob_error:.1e} of the "
            "trainer's, on average."
        )
    if folder := result_of(run, f"evaluate{suffix}"):
        scores = Scores.model_validate(Manifest.read(folder / MANIFEST).output).sets
        sets = ", ".join(f"{each.rows} rows of {each.name}" for each in scores)
        yield f"Evaluation: the export and the starting model were scored on {sets}."


def _of_responses(training: Training) -> Iterator[str]:
    job, responses = training.last_job, training.responses
    ended = responses["cut_off"].to_pylist().count(False)
    yield (
        f"Generation: {job.rollout.backend}, on {job.rollout.size_of(0)} rank(s), wrote {len(responses)} responses, "
        f"of which {ended} ended with a stop token."
    )
    if with_images := sum(map(bool, training.trained["images"].to_pylist())):
        yield f"Images: {with_images} responses to prompts with images were trained on."
    if turns := sum(map(bool, training.trained["inserted"].to_pylist())):
        yield f"Turns: {turns} episodes of several turns were trained on."
    grader = "your episode and reward" if job.rollout.has_episodes else "your reward"
    made_up = sum(DRILL in dict(parts) for parts in responses["reward_parts"].to_pylist())
    yield (
        f"Scoring: {grader} scored {pc.count(responses['reward'])} of them. "
        f"For {made_up}, whose group had equal scores, points were then made up."
    )
    filtered = sum(step["filtered_groups"] for step in training.steps)
    if filtered and not training.errors:
        yield f"Dynamic sampling: it replaced {filtered:.0f} group(s)."
    if evaluated := training.steps_with("eval/"):
        yield f"Held-out sets were scored during training, at steps {' and '.join(map(str, evaluated))}."


def _of_updates(training: Training, trained: Trained) -> Iterator[str]:
    job, steps = training.last_job, training.steps
    method = Method.of(job.algorithm, job.rollout)
    yield (
        f"Training: {job.train.backend} ({describe_layout(job.train.parallel)}) made {len(steps)} steps of "
        f"{job.algorithm.name} in {trained.precision}, with a gradient norm of up to {training.largest_gradient:.2g}."
    )
    if job.algorithm.is_supervised:
        yield f"Loss: {sum(step['trained_tokens'] for step in steps):.0f} tokens of the responses carried it."
        return
    if divergences := [step["kl"] for step in steps if "kl" in step]:
        other = "teacher" if method.teacher_coefficient else "reference model"
        yield f"The {other} scored the responses, at a divergence of up to {max(divergences, key=abs):.2g}."
    # Each step saves, and the job fails unless every replica agrees with the trainer after a save.
    yield (
        f"Weight sync: by {job.rollout.sync}. After each of {len(steps)} steps, the generator scored a fixed text as "
        f"the trainer did. Trained tokens were up to {max(step['max_staleness'] for step in steps):.0f} step(s) old."
    )


def _of_the_resume(training: Training) -> Iterator[str]:
    job, saved = training.last_job, Checkpoints(training.folder).survey()[0]
    if not (training.was_killed and job.resume_from):
        return
    resumed = (
        f"Resume: the job was killed in step {KILLED_IN_STEP}. A new one went on from {job.resume_from.name}, "
        f"whose checksums held, to step {saved[-1].state.step}"
    )
    if job.algorithm.is_supervised:  # it stores no record of the rows that it took
        yield f"{resumed}."
    elif set((repeats := Counter(training.trained["group"].to_pylist())).values()) == {job.rollout.samples}:
        yield f"{resumed}, and none of {len(repeats)} prompt groups was trained twice."
