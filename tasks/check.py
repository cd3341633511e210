"""The check stage: reads the data and the model as training will, before any device is taken."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from reprise.artifacts.data.prompts import write_prompt_batches
from reprise.artifacts.data.row_sets import RowSet
from reprise.artifacts.data.sight import image_marks
from reprise.artifacts.data.table_digest import TableDigest
from reprise.artifacts.data.tokenising import Tokenising
from reprise.artifacts.data.tokenizer import Tokenizer
from reprise.artifacts.digests import digest_of
from reprise.artifacts.errors import InputError
from reprise.artifacts.model_files import declared_stop_ids, locate_model, model_digest
from reprise.artifacts.outputs import NO_TRAINING, Inputs, Part, PromptSet, StartingModel, TeacherModel
from reprise.artifacts.recipe.data import Source
from reprise.engines.accelerators import host_accelerator
from reprise.engines.evaluation.gate import Bounds, too_small
from reprise.engines.models.shape import read_outline
from reprise.engines.planning.census import UncountableError
from reprise.engines.planning.job import Job
from reprise.engines.planning.plan import Plan
from reprise.engines.planning.verdict import is_hopeless, require_memory, short_of_host_memory
from reprise.engines.trainers.support import require_tensors, require_trained_parts
from reprise.tasks.fitting import fitting_sets
from reprise.tasks.preflight import preflight
from reprise.tasks.progress import warn
from reprise.tasks.recipe_data import RecipeData
from reprise.tasks.stage import Stage
from reprise.tasks.teacher import require_teacher
from reprise.tasks.user_functions import UserFunctions


class Check(Stage[Inputs]):
    name = "check"
    output_type = Inputs

    @cached_property
    def _data(self) -> RecipeData:
        trains = self.context.run.record.kind != "evaluate"
        preflight(self.recipe, trains=trains)
        self._refuse_what_no_data_would_fit(trains)
        return RecipeData(self.recipe.data, self.recipe.eval.sets, trains=trains)

    @cached_property
    def _model(self) -> Path:
        return locate_model(self.recipe.model.path)

    @cached_property
    def _model_digest(self) -> str:
        return model_digest(self._model, self.context.workspace.digests)

    @cached_property
    def _teacher(self) -> TeacherModel | None:
        if not (path := self.recipe.algorithm.teacher.path) or self.context.run.record.kind == "evaluate":
            return None
        return TeacherModel(
            folder=(folder := locate_model(path)), digest=model_digest(folder, self.context.workspace.digests)
        )

    def reads(self) -> dict[str, Any]:
        rows = {
            key: digest_of([(each.rows, each.digest.of(), each.first_broken) for each in datasets])
            for key, datasets in self._data.datasets.items()
        }
        wanted: dict[str, Any] = {
            "data": True,
            "eval": {"sets": {"__all__": set(Source.model_fields)}, "max_new_tokens": True},
            "rollout": {"max_new_tokens", "cache_tokens"},
            "train": {"lora", "freeze_vision"},
        }
        return {
            **self.recipe.model_dump(mode="json", include=wanted),
            "reward": UserFunctions(self.recipe).reward_identity(),
            "model": {"path": self.recipe.model.path, "folder": str(self._model), "digest": self._model_digest},
            "teacher": self._teacher and self._teacher.model_dump(mode="json"),
            "rows": rows,
        }

    def produce(self) -> Inputs:
        recipe, data = self.recipe, self._data
        require_tensors(self._model)
        require_trained_parts(recipe.train, self._model)
        if self._teacher:
            require_teacher(self._teacher.folder, self._model)
        # An answer with an image's token in it could not be read again.
        stop_ids = declared_stop_ids(self._model) | {Tokenizer(self._model).end_of_turn, *image_marks(self._model)}
        tokenising = Tokenising(self._model, recipe.data, self.context.workspace)
        teacher = self._teacher.folder if self._teacher else None
        sets, warnings = fitting_sets(recipe, data, tokenising, self._model, teacher)
        stored = {key: self._store(rows, f"{key}.parquet", tokenising) for key, rows in sets.items()}
        train, held_out = stored.pop("train", NO_TRAINING), stored.values()
        model = StartingModel(
            folder=self._model,
            digest=self._model_digest,
            stop_ids=tuple(sorted(each for each in stop_ids if each is not None)),
            template_options=recipe.data.template_options,
        )
        return Inputs(model=model, teacher=self._teacher, train=train, eval=tuple(held_out), warnings=warnings)

    def metrics(self, output: Inputs) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for each in output.sets:
            lengths = {f"tokens/{name}": value for name, value in each.tokens or ()}
            problems = {f"problems/{kind}": rows for kind, rows in each.problems.items()}
            own = {"rows": each.rows, **lengths, **problems}
            metrics |= {f"{each.file.removesuffix('.parquet')}/{name}": value for name, value in own.items()}
        return metrics

    def report(self, output: Inputs) -> None:
        self.say(", ".join(f"{each.name}: {each.rows} rows of up to {each.longest} tokens" for each in output.sets))
        self.context.run.record.progress.warnings = warnings = (
            *output.warnings,
            *self._small_sets(output),
            *self._tight_memory(output),
        )
        for warning in warnings:
            warn(self.name, warning)
        if output.train.rows and self.recipe.train.share_prompts and (model := read_outline(self._model)).unshareable:
            what = "each answer has a pass of its own" if model.unpackable else "prompt sharing is off"
            self.say(f"{what}, since {model.unshareable}")
        self.context.pipeline_run.log_datasets(dict(self._datasets(output)))

    def _refuse_what_no_data_would_fit(self, trains: bool) -> None:
        """Before weights are fetched and data is read."""
        if self.recipe.pool.memory_check == "refuse":
            with suppress(UncountableError):
                if is_hopeless(Plan(Job.of(self.recipe, prompt_tokens=1, trains=trains))):
                    require_memory(Job.of(self.recipe, trains=trains))

    def _tight_memory(self, output: Inputs) -> Iterator[str]:
        """Also for a result that is reused, since a retry may have changed the layout."""
        if self.recipe.pool.memory_check == "skip":
            return
        trains = self.context.run.record.kind != "evaluate"
        folders = [each.folder for each in (output.model, output.teacher) if each]
        try:
            job = Job.of(self.recipe, prompt_tokens=output.train.longest, trains=trains, folders=folders)
            if warning := require_memory(job):
                yield warning
            if self.recipe.pool.kind == "local" and (gib := host_accelerator().detect()[0].memory_gib):
                yield from filter(None, [short_of_host_memory(job, gib)])
        except UncountableError as reason:
            self.say(f"memory is not estimated, since {reason}")
        except InputError:
            self.tracked.set_state("failed")
            raise

    def _small_sets(self, output: Inputs) -> Iterator[str]:
        if self.context.run.record.kind == "pipeline":
            for prompts, settings in zip(output.eval, self.recipe.eval.sets, strict=True):
                if settings.samples == 1 and (warning := too_small(prompts.name, prompts.rows, Bounds.of(self.recipe))):
                    yield warning

    def _datasets(self, output: Inputs) -> Iterator[tuple[str, dict[str, str]]]:
        """For MLflow, where each source of a mix is a data set of its own."""
        sources = self.recipe.data.sources
        if len(output.train.parts) == 1:
            yield "train", {"digest": output.train.digest, **_origin(sources[0]), "use": "training"}
        elif output.train.parts:
            for index, (source, part) in enumerate(zip(sources, output.train.parts, strict=True)):
                yield f"train/{index}", {"digest": part.digest, **_origin(source), "use": "training"}
        for each, held_out in zip(output.eval, self.recipe.eval.sets, strict=True):
            yield f"eval/{each.name}", {"digest": each.digest, **_origin(held_out), "use": "evaluation"}

    def _store(self, rows: RowSet, file: str, tokenising: Tokenising) -> PromptSet:
        digests = [
            TableDigest("token_ids", "answer", "source", "columns", *["images"] * each.has_images)
            for each in rows.datasets
        ]

        def batches() -> Iterator[pa.RecordBatch]:
            for source, batch in rows.prompts(tokenising, (self.folder / file).parent):
                digests[source].add(
                    batch.set_column(batch.num_columns - 1, "images", pc.binary_join(batch["images"], " "))
                )
                yield batch

        write_prompt_batches(batches(), self.folder / file)
        parts = tuple(
            Part(rows=int(kept.sum()), weight=getattr(dataset.source, "weight", None), digest=digest.of())
            for (dataset, kept), digest in zip(rows.by_source(rows.kept), digests, strict=True)
        )
        problems: Counter[str] = Counter()
        for problem in rows.problems:
            problems[problem.kind] += problem.rows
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
        )


def _origin(source: Source) -> dict[str, str]:
    """With MLflow's names for the keys."""
    facts = {"source": source.path, "config_name": source.config, "split": source.split, "revision": source.revision}
    return {name: value for name, value in facts.items() if value}
