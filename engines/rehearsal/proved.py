"""What a rehearsal has proved. Each line is read from what a stage has left."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reprise.artifacts.files.documents import read_table
from reprise.artifacts.files.model_files import read_json
from reprise.artifacts.files.tensor_files import StoredTensor, stored_tensors
from reprise.artifacts.formats.checkpoints import Checkpoints
from reprise.artifacts.formats.jobs import Attempt, TrainJob
from reprise.artifacts.formats.manifests import LOGS, MANIFEST, Manifest
from reprise.artifacts.formats.outputs import Exported, Scores, Trained
from reprise.artifacts.formats.rehearsals import Judged, Rehearsal, RewardTried, SurveyedSet, TinyModel, TinyModelsMade
from reprise.artifacts.formats.rollouts import FILTERED, TRAINED, joined
from reprise.artifacts.recipe.schema import Parallel, Recipe
from reprise.artifacts.store.curves import is_training, steps_of
from reprise.artifacts.store.runs import Run
from reprise.engines.rehearsal.fault_injection import DRILL, KILLED_IN_STEP, LAST_WORDS
from reprise.engines.rl.methods import Method


# JOINED: What a rehearsal's train stage has left, and whether its export differs from the twin.
@dataclass
class Training:
    folder: Path

    @property
    def was_killed(self) -> bool:
        """Its first job, by the drill, and with no time to say how it ended."""
        events = Attempt.numbered(self.folder / LOGS, 1).events.read_new()
        return bool(events) and events[-1].message == LAST_WORDS

    @cached_property
    def last_job(self) -> TrainJob:
        return TrainJob.read(Attempt.numbered(self.folder / LOGS, Attempt.count(self.folder / LOGS)).spec)

    @cached_property
    def steps(self) -> list[dict[str, float]]:
        return [event.values for event in steps_of(self.folder) if is_training(event)]

    def steps_with(self, prefix: str) -> list[int]:
        """Those that have a metric whose name starts so."""
        events = steps_of(self.folder)
        return sorted({event.step for event in events if any(name.startswith(prefix) for name in event.values)})

    @cached_property
    def trained(self) -> pa.Table:
        return self._samples(TRAINED)

    @cached_property
    def answers(self) -> pa.Table:
        return self._samples(TRAINED, FILTERED)

    @property
    def errors(self) -> list[str]:
        return self.answers["error"].drop_null().to_pylist()

    @property
    def largest_gradient(self) -> float:
        return max(step.get("grad_norm", 0) for step in self.steps)

    def _samples(self, *kinds: str) -> pa.Table:
        return joined([read_table(file) for kind in kinds for file in sorted((self.folder / kind).glob("*.parquet"))])


def changed_tensors(before: Path, after: Path) -> int:
    """By value, since the export may have another precision."""
    old, new = stored_tensors(before), stored_tensors(after)
    return sum(not np.array_equal(_values(tensor), _values(new[name])) for name, tensor in old.items())


def _values(tensor: StoredTensor) -> NDArray[np.float32]:
    content = np.fromfile(tensor.file, np.uint8, tensor.bytes, offset=tensor.offset)
    if tensor.dtype == "bfloat16":  # the upper half of a float32
        return (content.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return content.view(str(tensor.dtype)).astype(np.float32)


# JOINED: What a rehearsal has proved. Each line is read from what a stage has left, and none from what was asked of it.
CHANGED = "changed_tensors"


def result_of(run: Run, stage: str) -> Path | None:
    """The folder of a stage that has completed. It may be an earlier phase's, such as `train.sft`."""
    status, folder = run.record.progress.stages.get(stage), run.folder / stage.partition(".")[0]
    return folder / str(status.fingerprint) if status and status.state == "completed" else None


def endings_of(recipe: Recipe) -> dict[str, str]:
    """For each phase, what the titles of its stages end with."""
    *earlier, last = recipe.each_phase()
    return {name: f".{name}" for name in earlier} | {last: ""}


def of_phase(name: str, lines: Iterable[str]) -> Iterator[str]:
    return (f"Phase `{name}`. {line}" if name else line for line in lines)


def roles_of(twins: Sequence[TinyModel]) -> list[str]:
    return ["model", *["teacher"] * len(twins[1:])]


def reward_trial_of(run: Run) -> RewardTried | None:
    folder = result_of(run, "reward")
    return RewardTried.model_validate(Manifest.read(folder / MANIFEST).output) if folder else None


def describe_layout(layout: Parallel) -> str:
    degrees = layout.model_dump() | {"data": layout.copies}
    return ", ".join(f"{kind} {degree}" for kind, degree in degrees.items() if degree > 1) or "one rank"


def proved(run: Run, rehearsal: Rehearsal) -> Iterator[str]:
    sets = "; ".join(map(_describe_set, rehearsal.sets))
    yield f"Data: every row was read, put through the chat template and tokenised ({sets})."
    yield "Sizes: the recipe's own layout, batch and lengths suit the real model's config and those prompts."
    if tried := reward_trial_of(run):
        yield (
            f"Reward: it scored {tried.answers - len(tried.errors)} right, empty and cut-off answers to {tried.rows} "
            f"rows from all over the data, and accepted the row's own answer for {tried.rows_accepted}."
        )
    if folder := result_of(run, "twin"):
        made = TinyModelsMade.model_validate(Manifest.read(folder / MANIFEST).output)
        for role, twin, parameters in zip(roles_of(rehearsal.twins), rehearsal.twins, made.parameters, strict=True):
            kind = read_json(twin.folder / "config.json")["model_type"]
            yield f"{role.title()}: transformers builds its config, as a `{kind}` twin of {parameters:,} parameters."
    for name, ending in endings_of(rehearsal.original).items():
        yield from of_phase(name, _of_a_phase(run, ending))
    if folder := result_of(run, "promote"):
        reasons = Judged.model_validate(Manifest.read(folder / MANIFEST).output).reasons
        yield f"Gate: it judged the export against the starting model, on {len(reasons)} set(s)."


def _describe_set(surveyed: SurveyedSet) -> str:
    name = f"{surveyed.name} in `{surveyed.phase}`" if surveyed.phase else surveyed.name
    tokens = f"{surveyed.longest_example or surveyed.longest} tokens"
    return f"{name}, {surveyed.rows} rows of up to {tokens}{' with the response' * bool(surveyed.longest_example)}"


def _of_a_phase(run: Run, ending: str) -> Iterator[str]:
    if folder := result_of(run, f"train{ending}"):
        training, trained = Training(folder), Trained.model_validate(Manifest.read(folder / MANIFEST).output)
        if not training.last_job.algorithm.is_supervised:
            yield from _of_answers(training)
        yield from _of_updates(training, trained)
        if steps := training.steps_with("validation/"):
            yield (
                f"Validation: its sets were scored after steps {', '.join(map(str, steps))}, and the checkpoint of "
                f"step {trained.step} was kept as the best."
            )
        yield from _of_the_resume(training)
    if folder := result_of(run, f"convert{ending}"):
        manifest = Manifest.read(folder / MANIFEST)
        export = Exported.model_validate(manifest.output)
        checker = "the generator" if export.checked_with == "generator" else export.checked_with
        yield (
            f"Export: {manifest.metrics[CHANGED]:.0f} of its {export.tensors} tensors differ from those that training "
            f"started from. In {checker}, its log-probabilities are within {export.logprob_error:.1e} of the "
            "trainer's, on average."
        )
    if folder := result_of(run, f"evaluate{ending}"):
        scores = Scores.model_validate(Manifest.read(folder / MANIFEST).output).sets
        sets = ", ".join(f"{each.rows} rows of {each.name}" for each in scores)
        yield f"Evaluation: the export and the starting model were scored on {sets}."


def _of_answers(training: Training) -> Iterator[str]:
    job, answers = training.last_job, training.answers
    ended = answers["cut_off"].to_pylist().count(False)
    yield (
        f"Generation: {job.rollout.backend}, on {job.rollout.size_of(0)} rank(s), wrote {len(answers)} answers, "
        f"of which {ended} ended with a stop token."
    )
    if with_images := sum(map(bool, training.trained["images"].to_pylist())):
        yield f"Images: {with_images} answers to prompts with images were trained on."
    if turns := sum(map(bool, training.trained["inserted"].to_pylist())):
        yield f"Turns: {turns} episodes of several turns were trained on."
    grader = "your episode and reward" if job.rollout.episode else "your reward"
    made_up = sum(DRILL in dict(parts) for parts in answers["reward_parts"].to_pylist())
    yield (
        f"Scoring: {grader} scored {pc.count(answers['reward'])} of them. "
        f"For {made_up}, whose group had equal scores, points were then made up."
    )
    filtered = sum(step["filtered_groups"] for step in training.steps)
    if filtered and not training.errors:
        yield f"Dynamic sampling: it replaced {filtered:.0f} group(s)."
    if checkups := training.steps_with("eval/"):
        yield f"Held-out sets were scored during training, at steps {' and '.join(map(str, checkups))}."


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
        yield f"The {other} scored the answers, at a divergence of up to {max(divergences, key=abs):.2g}."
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
    if job.algorithm.is_supervised:  # it stores no record of the rows that it drew
        yield f"{resumed}."
    elif set((repeats := Counter(training.trained["group"].to_pylist())).values()) == {job.rollout.samples}:
        yield f"{resumed}, and none of {len(repeats)} draws was trained twice."
