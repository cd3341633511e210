"""The check stage: tokenises the data and checks it, the model and the memory, before any device is taken."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from reprise.artifacts.data.sets.row_sets import RowSet, counted
from reprise.artifacts.data.tokens.image_processor import image_marks
from reprise.artifacts.data.tokens.prompts import RESPONSE, read_prompts, write_prompt_batches
from reprise.artifacts.data.tokens.tokenising import DatasetTokenizer
from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.errors import InputError
from reprise.artifacts.files.chat_template import with_chat_template
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.files.model_files import declared_stop_ids, locate_model, model_digest
from reprise.artifacts.files.table_digest import TableDigest
from reprise.artifacts.formats.outputs import NO_TRAINING, Inputs, Part, PromptSet, StartingModel, TeacherModel
from reprise.artifacts.formats.problems import problem_of
from reprise.artifacts.recipe.sections.data import HeldOutSource, Source
from reprise.engines.accelerators import host_accelerator
from reprise.engines.evaluation.gate import Bounds, too_small
from reprise.engines.images.spec import spec_of
from reprise.engines.models.config import read_model_config, require_tensors
from reprise.engines.models.param_count import UncountableError
from reprise.engines.planning.job import Job
from reprise.engines.planning.plan import Plan
from reprise.engines.planning.verdict import is_hopeless, require_memory, short_of_host_memory
from reprise.engines.rl.schedules import require_schedule
from reprise.engines.trainers.backends import TRAINERS
from reprise.tasks.base.context import Context, Result
from reprise.tasks.base.eval_plan import load_harness_tasks
from reprise.tasks.base.stage import Stage
from reprise.tasks.base.starting_point import note_recipe, pinned_inputs
from reprise.tasks.base.user_functions import UserFunctions
from reprise.tasks.checks.data import RecipeData, fitting_sets, require_same_ids, under
from reprise.tasks.checks.preflight import preflight

_HELD_OUT = "held_out"


class Check(Stage[Inputs]):
    name = "check"
    output_type = Inputs

    @classmethod
    def run_in(cls, context: Context) -> None:
        """Checks the pinned inputs, and then all that later stages can check ahead."""
        with pinned_inputs(context, may_skip=context.may_skip):
            cls._check_phases(context)
        note_recipe(context)
        for check_early in context.early_checks:
            check_early(context)
        context.shared.harness_tasks = load_harness_tasks(context.run.recipe, context.result(cls.name, Inputs).output)

    @classmethod
    def _check_phases(cls, context: Context) -> None:
        """Checks all phases now, so that a mistake in a later one is found before the first has trained."""
        checked = {}
        for stage in map(cls, context.for_each_phase()):
            result = checked[stage.phase.name] = stage.run()
            if stage._trains:
                require_schedule(stage.recipe.with_steps(result.output.train.rows).train)
        # SFT can teach the model a further token that ends its response.
        stop_ids = tuple(sorted({token for each in checked.values() for token in each.output.model.stop_ids}))
        for name, result in checked.items():
            if result.output.model.stop_ids != stop_ids:  # else no copy: Prefect draws edges by an object's identity
                result = with_model(result, stop_ids=stop_ids)
            context.results[cls.name] = context.shared.checked[name] = result

    @property
    def _trains(self) -> bool:
        return self.context.run.record.kind != "evaluate"

    @cached_property
    def _data(self) -> RecipeData:
        preflight(self.recipe, trains=self._trains)
        self._require_model_fits()
        phases = list(self.context.run.recipe.each_phase().values())
        return RecipeData.of(self.recipe, trains=self._trains, phases=phases)

    @cached_property
    def _model(self) -> Path:
        model = self.recipe.model
        return with_chat_template(locate_model(model.path), model.chat_template, self.context.workspace.templates)

    @cached_property
    def _model_digest(self) -> str:
        return model_digest(self._model, self.context.workspace.digests)

    @cached_property
    def _teacher(self) -> TeacherModel | None:
        if not (path := self.recipe.algorithm.teacher.path) or not self._trains:
            return None
        folder = locate_model(path)
        return TeacherModel(folder=folder, digest=model_digest(folder, self.context.workspace.digests))

    @property
    def _phase_number(self) -> int | None:
        return list(self.context.run.recipe.each_phase()).index(self.phase.name) if self.phase.name else None

    def reads(self) -> dict[str, Any]:
        rows = {
            key: digest_of([(each.rows, each.rows_read, each.digest.of(), each.first_broken) for each in datasets])
            for key, datasets in self._data.datasets.items()
        }
        wanted: dict[str, Any] = {
            "data": True,
            "eval": {"sets": {"__all__": set(HeldOutSource.model_fields)}, "max_new_tokens": True},
            "validation": {"sets"},
            "rollout": {"max_new_tokens", "cache_tokens", "backend", "episode", "agent"},
            "train": {"lora", "freeze_vision"},
        }
        return {
            **self.recipe.model_dump(mode="json", include=wanted),
            "reward": UserFunctions(self.recipe).reward_identity(),
            "model": {"path": self.recipe.model.path, "folder": str(self._model), "digest": self._model_digest},
            "teacher": self._teacher and self._teacher.model_dump(mode="json"),
            "supervised": self.recipe.algorithm.is_supervised,
            "rows": rows,
            "engines": spec_of(self.recipe).versions,  # which follow from the pool and the image
            "other_validation": [
                [each.digest.of(), getattr(each.source, "share", None)] for each in self._data.other_validation
            ]
            or None,
        }

    def produce(self) -> Inputs:
        recipe, data = self.recipe, self._data
        require_tensors(self._model)
        TRAINERS[recipe.train.backend].require_trained_parts(recipe.train, self._model)
        if self._teacher:
            require_tensors(self._teacher.folder)
            require_same_ids(self._teacher.folder, self._model)
        # A response with an image's token in it could not be read again.
        stop_ids = declared_stop_ids(self._model) | {Tokenizer(self._model).end_of_turn, *image_marks(self._model)}
        tokenising = DatasetTokenizer(self._model, recipe.data, self.context.workspace)
        teacher = self._teacher.folder if self._teacher else None
        sets, warnings = fitting_sets(recipe, data, tokenising, self._model, teacher)
        stored = {key: self._store(rows, f"{key}.parquet", tokenising) for key, rows in sets.items()}
        if any(rows.is_supervised for rows in sets.values()) and (end := tokenising.end_of_reply) not in stop_ids:
            stop_ids.add(end)
            warnings += (
                f"The model learns to end a response with {tokenising.tokenizer.spell([end])}, which its files do not "
                f"name as an end. So that it stops wherever it is used, add {end} to `eos_token_id` in its "
                "generation_config.json.",
            )
        model = StartingModel(
            folder=self._model,
            digest=self._model_digest,
            stop_ids=tuple(sorted(each for each in stop_ids if each is not None)),
            template_options=recipe.data.template_options,
        )
        return Inputs(
            model=model,
            teacher=self._teacher,
            train=stored.get("train", NO_TRAINING),
            validation=under("validation", stored),
            eval=under("eval", stored),
            warnings=warnings,
        )

    def metrics(self, output: Inputs) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for each in output.sets:
            lengths = {f"tokens/{name}": value for name, value in each.tokens or ()}
            problems = {f"problems/{kind}": rows for kind, rows in each.problems.items()}
            own = {"rows": each.rows, **lengths, **problems}
            metrics |= {f"{each.file.removesuffix('.parquet')}/{name}": value for name, value in own.items()}
        return metrics

    def report(self, output: Inputs) -> None:
        for each in output.sets:
            self.log_info(_describe(each))
        if held_out := output.train.problems.get(_HELD_OUT):
            self.log_info(f"training leaves out {counted(held_out, 'row', 'rows')}, which other sets take by `share`")
        progress = self.context.run.record.progress
        for warning in (*output.warnings, *self._small_set_warnings(output), *self._memory_warnings(output)):
            if warning not in progress.warnings:  # an earlier phase's check may have given it
                progress.warnings += (warning,)
                self.log_warning(warning)
        wants_sharing = output.train.rows and self.recipe.train.share_prompts
        if wants_sharing and (model := read_model_config(self._model)).unshareable:
            what = "each response gets its own forward pass" if model.unpackable else "prompt sharing is off"
            self.log_info(f"{what}, since {model.unshareable}")
        suffix = self.title.removeprefix(self.name)
        datasets = {name + suffix: facts for name, facts in self._datasets(output)}
        self.context.pipeline_run.log_datasets(
            {name: facts for name, facts in datasets.items() if self.phase.is_last or facts["use"] != "evaluation"}
        )

    def _require_model_fits(self) -> None:
        """Refuses a layout that no data would fit in, before weights are fetched and data is read."""
        if self.recipe.pool.memory_check == "refuse":
            with suppress(UncountableError):
                smallest = Job.of(self.recipe, prompt_tokens=1, example_tokens=2, rows=1, trains=self._trains)
                if is_hopeless(Plan(smallest)):
                    require_memory(Job.of(self.recipe, trains=self._trains, phase=self._phase_number))

    def _memory_warnings(self, output: Inputs) -> Iterator[str]:
        """Also for a result that is reused, since a retry may have changed the layout."""
        if self.recipe.pool.memory_check == "skip":
            return
        folders = [each.folder for each in (output.model, output.teacher) if each]
        try:
            job = Job.of(
                self.recipe,
                prompt_tokens=output.train.longest,
                example_tokens=max(each.longest_example for each in output.sets),
                held_out_tokens=max(each.longest for each in (*output.validation, *output.eval)),
                rows=output.train.rows,
                trains=self._trains,
                folders=folders,
                phase=self._phase_number,
            )
            if warning := require_memory(job):
                yield warning
            if self.recipe.pool.is_local and (gib := host_accelerator().detect()[0].memory_gib):
                yield from filter(None, [short_of_host_memory(job, gib)])
        except UncountableError as reason:
            self.log_info(f"memory is not estimated, since {reason}")
        except InputError:
            self.tracked.set_state("failed")
            raise

    def _small_set_warnings(self, output: Inputs) -> Iterator[str]:
        if self.context.run.record.kind == "pipeline":
            for prompts, settings in zip(output.eval, self.recipe.eval.sets, strict=True):
                if settings.samples * prompts.repeats == 1:
                    problems = prompts.distinct or prompts.rows
                    yield from filter(None, [too_small(prompts.name, problems, Bounds.of(self.recipe))])

    def _datasets(self, output: Inputs) -> Iterator[tuple[str, dict[str, str]]]:
        """For MLflow, where each source of a mix is a data set of its own."""
        sources = self.recipe.data.sources
        if len(output.train.parts) == 1:
            yield "train", {"digest": output.train.digest, **_origin(sources[0]), "use": "training"}
        elif output.train.parts:
            for index, (source, part) in enumerate(zip(sources, output.train.parts, strict=True)):
                yield f"train/{index}", {"digest": part.digest, **_origin(source), "use": "training"}
        for each, validation in zip(output.validation, self.recipe.validation.sets, strict=False):
            yield f"validation/{each.name}", {"digest": each.digest, **_origin(validation), "use": "validation"}
        for each, held_out in zip(output.eval, self.recipe.eval.sets, strict=True):
            yield f"eval/{each.name}", {"digest": each.digest, **_origin(held_out), "use": "evaluation"}

    def _store(self, rows: RowSet, file: str, tokenising: DatasetTokenizer) -> PromptSet:
        columns = ["token_ids", "answer", "source", "columns", *RESPONSE.names * rows.is_supervised]
        digests = [TableDigest(*columns, *["images"] * each.has_images) for each in rows.datasets]

        def batches() -> Iterator[pa.RecordBatch]:
            for source, batch in rows.prompts(tokenising, (self.folder / file).parent):
                images = pc.binary_join(batch["images"], " ")
                digests[source].add(batch.drop_columns("images").append_column("images", images))
                yield batch

        write_prompt_batches(batches(), self.folder / file)
        parts = tuple(
            Part(rows=int(kept.sum()), weight=getattr(dataset.source, "weight", None), digest=digest.of())
            for (dataset, kept), digest in zip(rows.by_source(rows.kept), digests, strict=True)
        )
        problems: Counter[str] = Counter({_HELD_OUT: rows.held_out})
        for problem in rows.problems:
            problems[problem.kind] += problem.rows
        evaluated = read_prompts(self.folder / file) if file.startswith("eval/") else ()
        in_episodes = self.context.run.recipe.rollout.has_episodes
        repeats = Counter(problem_of(row.text, row.images, row.answer, row.columns * in_episodes) for row in evaluated)
        return PromptSet(
            name=rows.name,
            file=file,
            rows=sum(part.rows for part in parts),
            # An option of the template may show only in an episode's later turns.
            digest=digest_of([[part.model_dump() for part in parts], self.recipe.data.template_options]),
            longest=rows.longest,
            parts=parts,
            tokens=rows.token_lengths,
            problems=dict(+problems),
            labels=rows.labels,
            longest_example=rows.longest_example,
            distinct=len(repeats) or None,
            repeats=min(repeats.values(), default=1),
        )


def with_model(checked: Result[Inputs], **changes: object) -> Result[Inputs]:
    """The same result, with these fields of its starting model changed."""
    model = checked.output.model.model_copy(update=changes)
    return replace(checked, output=checked.output.model_copy(update={"model": model}))


def _describe(prompts: PromptSet) -> str:
    labels = f" with {len(prompts.labels)} labels" if len(prompts.labels) > 1 else ""
    is_unclear = prompts.file.startswith("validation/") and prompts.name != "validation"
    name = f"{prompts.name} (validation)" if is_unclear else prompts.name
    repeats = f" that repeat {prompts.distinct} problems" if (prompts.distinct or prompts.rows) < prompts.rows else ""
    return f"{name}: {prompts.rows} rows of up to {prompts.longest_example or prompts.longest} tokens{labels}{repeats}"


def _origin(source: Source) -> dict[str, str]:
    """With MLflow's names for the keys."""
    facts = {"source": source.path, "config_name": source.config, "split": source.split, "revision": source.revision}
    return {name: value for name, value in facts.items() if value}
