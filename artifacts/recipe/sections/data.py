"""The recipe's `data` section, and the keys of a data source."""

import re
from itertools import takewhile
from pathlib import Path, PurePath
from typing import Any, ClassVar, Literal

from pydantic import Field, TypeAdapter, field_validator, model_validator

from reprise.artifacts.recipe.sections.base import Count, Section

BUILT_IN_PREFIX = "builtin:"
HUB_PREFIX = "hf:"
NO_IMAGES = NO_ANSWERS = "none"
WILDCARD = re.compile(r"[*?]|\[[^]/]+\]")
_SUFFIX = re.compile(r"\.(parquet|jsonl|ndjson|json|csv|tsv)(\.gz|\.zst)?$", re.IGNORECASE)
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

TemplateOptions = dict[str, bool | int | str]
Action = Literal["keep", "drop", "refuse"]


def format_of(name: str) -> str | None:
    """The format that a file's extension names, such as `jsonl`. None if it is not a data file."""
    found = _SUFFIX.search(name)
    return found[1].lower() if found else None


class Source(Section):
    """Where the rows of a data set come from, and which columns to read."""

    usual_splits: ClassVar[tuple[str, ...]] = ("test", "validation")

    path: str = Field(min_length=1)
    """A data file (Parquet, JSON Lines, JSON, CSV or TSV), a folder, a glob, or the name of a data set on the Hugging
    Face hub."""
    name: str | None = None
    """The `data_source` of rows that have no such column, by which a reward can be chosen. Null means the name of the
    file or data set."""
    config: str | None = None
    """The configuration (subset) to read from a hub data set or a folder. Null means its default or only one."""
    split: str | None = None
    """The split to read from a hub data set or a folder. Null means `train` for training, `validation` for validation,
    and `test` or else `validation` for evaluation. If there is only one split, that one is read."""
    revision: str | None = None
    """The branch, tag or commit of a hub data set. Null means its main branch."""
    encoding: str | None = None
    """Python's name for the encoding of text files, such as `gb18030`. Null means UTF-8."""
    prompt_column: str | None = None
    """The column that holds the prompt, as text or as chat messages. A dot reaches into a nested column. Null looks for
    a usual name, such as `prompt`, `question` or `messages`."""
    prompt_template: str | None = None
    """Builds the prompt from several columns, as in `{Body} {Question}`. Null uses the prompt column."""
    answer_column: str | None = None
    """The column that holds the gold answer (ground truth), or `none` to read no answers. Null looks for a usual name,
    such as `answer` or `reward_model.ground_truth`."""
    first_option: Literal["A", "0", "1"] | None = None
    """For multiple-choice rows, the label of the first option in the prompt. Null follows the gold answers: letters, or
    positions that count from 0 or 1."""
    response_column: str | None = None
    """For `sft`, the column that the model learns to write. Null looks for a usual name, such as `response` or
    `completion`, and otherwise takes the whole cell of the answer."""
    response_template: str | None = None
    """For `sft`, builds the response from several columns, as in `{Equation} = {Answer}`. Null uses the response
    column."""
    image_column: str | None = None
    """The column that holds the images, or `none` to read no images. Null looks for `images` or `image`."""
    image_folder: str | None = None
    """The folder that relative image paths start from. Null means the folder of the data."""
    templated: bool = False
    """Says that the prompts already have the chat template applied, so they are tokenized as they are."""
    limit: Count | None = None
    """Uses only this many distinct prompts, chosen by a hash, each with all its repeats. Null uses all rows."""

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(f"there is no encoding `{name}`; use Python's name, such as gb18030 or cp1251") from None
        return name

    @model_validator(mode="after")
    def _keys_have_an_effect(self) -> "Source":
        if self.prompt_column and self.prompt_template:
            raise ValueError("`prompt_column` and `prompt_template` both give the prompt; remove one")
        if self.response_column and self.response_template:
            raise ValueError("`response_column` and `response_template` both give the response; remove one")
        if self.revision and not self.path.startswith(HUB_PREFIX):
            raise ValueError("`revision` is for a data set on the hub; remove it")
        if (self.config or self.split) and (self.is_one_file or self.path.startswith(BUILT_IN_PREFIX)):
            raise ValueError("`config` and `split` choose among the files of a folder or a hub data set; remove them")
        return self

    @property
    def is_one_file(self) -> bool:
        """Whether the path names a single data file. The disk is not asked."""
        name = PurePath(self.path).name
        return bool(format_of(name)) and not self.path.startswith(HUB_PREFIX) and not WILDCARD.search(self.path)

    def image_folders(self, file: Path) -> list[Path]:
        """The folders that image paths in this file may start from: the file's own, or the source's top folder."""
        top = Path(self.image_folder or self._top)
        return [top / file.parent.relative_to(self._top), top] if file.parent.is_relative_to(self._top) else [top]

    @property
    def _top(self) -> Path:
        start = Path(*takewhile(lambda part: not WILDCARD.search(part), Path(self.path).parts))
        return start.parent if self.is_one_file else start

    @property
    def title(self) -> str:
        """The data set's name."""
        if self.name or self.path.startswith(HUB_PREFIX):
            return self.name or self.path.removeprefix(HUB_PREFIX)
        parts = PurePath(_SUFFIX.sub("", self.path)).parts
        return next(filter(None, (WILDCARD.sub("", part).strip("-_. /") for part in reversed(parts))), "data")

    @property
    def selection(self) -> str:
        """Equal for two sources that read the same files."""
        choices = filter(None, [self.revision, self.config, self.split or self.usual_splits[0]])
        return self.path if self.is_one_file else f"{self.path} ({', '.join(choices)})"

    def redirected_to(self, snapshot: Path) -> dict[str, Any]:
        """The keys that make this source read its snapshot, which holds only the chosen split and no image files."""
        is_on_hub = self.path.startswith(HUB_PREFIX)
        images = {} if is_on_hub else {"image_folder": self.image_folder or str(self._top)}
        if self.is_one_file and format_of(snapshot.name):
            return {"path": str(snapshot), **images}
        return {
            "path": f"{snapshot}/**/*",
            "name": self.title,
            **dict.fromkeys(("config", "split", "revision")),
            **images,
        }


class TrainSource(Source):
    """A source of training rows."""

    usual_splits = ("train",)

    weight: float | None = Field(default=None, gt=0)
    """This source's relative share of the prompts in a mix. Give every source a weight, or none. With null, the rows of
    all sources are shuffled together."""


class HeldOutSource(Source):
    """A source of rows that are scored and never trained on."""

    share: float | None = Field(default=None, gt=0, le=0.5)
    """Holds out about this fraction of the source, chosen by a hash of the prompt, so that training can use the rest of
    the same file. Null takes the whole source."""


class Data(Section):
    """The training data, and how its rows become prompts."""

    train: TrainSource | tuple[TrainSource, ...]
    """The training data: one source, or a list of sources to mix."""
    system_prompt: str | None = None
    """A system message for every prompt that has none of its own. Null adds none."""
    template_options: TemplateOptions = Field(default={})
    """Variables for the model's chat template (chat template kwargs), such as `enable_thinking: false`."""
    max_prompt_tokens: Count = 1024
    """The maximum length of a training prompt, in tokens, with the chat template. `data.too_long` says what happens to
    longer ones."""
    max_response_tokens: Count = 4096
    """For `sft`, the maximum length of the response to train on, in tokens, with all later turns of a conversation."""
    max_image_tokens: Count | None = None
    """Images that would take more tokens than this are scaled down. Null leaves the size to the model's own limits."""
    too_long: Literal["drop", "refuse"] = "drop"
    """Whether training rows that are too long are dropped, or stop the run before it starts. Rows are never
    truncated."""
    broken_rows: Literal["drop", "refuse"] = "refuse"
    """Whether rows that cannot be read are dropped, or stop the run before it starts. In a held-out set without a
    `share`, they always stop it."""
    duplicates: Action = "keep"
    """Whether training rows that repeat an earlier prompt are kept, are dropped, or stop the run before it starts."""
    conflicts: Action = "drop"
    """Whether training rows that give one prompt different gold answers are kept, are dropped, or stop the run before
    it starts."""
    overlap: Literal["drop", "refuse"] = "drop"
    """Decontamination: whether training rows that are also in an evaluation set are dropped, or stop the run before it
    starts."""

    @field_validator("train", mode="before")
    @classmethod
    def _one_or_several(cls, written: object) -> object:
        """Left to itself, pydantic would report each mistake once for either form."""
        if not isinstance(written, list | tuple):
            return TrainSource.model_validate(written)
        sources = TypeAdapter(tuple[TrainSource, ...]).validate_python(written)
        if not sources:
            raise ValueError("the list is empty; give a source, as in {path: train.jsonl}")
        if len({each.weight is None for each in sources}) > 1:
            raise ValueError("only some sources have a `weight`; give each one, or none")
        return sources

    @field_validator("template_options")
    @classmethod
    def _typed(cls, options: TemplateOptions) -> TemplateOptions:
        """Converts switches and whole numbers, since a Jinja template would take the text `false` as true."""

        def typed(text: str) -> bool | int | str:
            return int(text) if re.fullmatch(r"0|-?[1-9]\d{0,17}", text) else _SWITCHES.get(text.lower(), text)

        return {name: typed(value) if isinstance(value, str) else value for name, value in options.items()}

    def on_broken_rows(self, source: Source) -> tuple[Action, str]:
        """The action for a source's broken rows, and a sentence that explains it to the user."""
        if isinstance(source, HeldOutSource) and not source.share:
            return "refuse", "Every row of a held-out set is scored, so none can be left out."
        if self.broken_rows == "drop":
            return "drop", "Such rows are left out (`data.broken_rows`)."
        return "refuse", "To leave such rows out, set data.broken_rows=drop."

    @property
    def sources(self) -> tuple[TrainSource, ...]:
        return self.train if isinstance(self.train, tuple) else (self.train,)
