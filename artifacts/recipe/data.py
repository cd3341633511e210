"""The recipe's `data` section."""

import re
from itertools import takewhile
from pathlib import Path, PurePath
from typing import Any, ClassVar, Literal

from pydantic import Field, TypeAdapter, field_validator, model_validator

from reprise.artifacts.recipe.section import Count, Section

BUILT_IN_PREFIX = "builtin:"
HUB_PREFIX = "hf:"
NO_IMAGES = NO_ANSWERS = "none"
WILDCARD = re.compile(r"[*?]|\[[^]/]+\]")
_SUFFIX = re.compile(r"\.(parquet|jsonl|ndjson|json|csv|tsv)(\.gz|\.zst)?$", re.IGNORECASE)
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

TemplateOptions = dict[str, bool | int | str]
Action = Literal["keep", "drop", "refuse"]


def format_of(name: str) -> str | None:
    """Such as `jsonl`, for a name that ends as a data file's does."""
    found = _SUFFIX.search(name)
    return found[1].lower() if found else None


class Source(Section):
    usual_splits: ClassVar[tuple[str, ...]] = ("test", "validation")

    path: str = Field(min_length=1, description="A data file, a folder, a glob, or a data set's name on the hub.")
    name: str | None = Field(default=None, description="The `data_source` of rows that have none. Default: the file's.")
    config: str | None = Field(default=None, description="Which configuration of a hub data set or a folder.")
    split: str | None = Field(
        default=None, description="Which split of those. The default is `train` for training, else `test`."
    )
    revision: str | None = Field(default=None, description="A branch, tag or commit of a hub data set.")
    encoding: str | None = Field(default=None, description="Of text files that are not UTF-8, such as `gb18030`.")
    prompt_column: str | None = Field(default=None, description="The prompt's column, if it has no usual name.")
    prompt_template: str | None = Field(
        default=None, description="Makes the prompt from columns, as in `{Body} {Question}`."
    )
    answer_column: str | None = Field(
        default=None, description="The answer's column, if it has no usual name; or `none`."
    )
    first_option: Literal["A", "0", "1"] | None = Field(
        default=None, description="The label of a row's first option. Default: as the answers name them."
    )
    response_column: str | None = Field(
        default=None, description="For `sft`, the column that the model learns to write. Default: the answer's, whole."
    )
    response_template: str | None = Field(
        default=None, description="Makes that response from columns, as in `{Equation} = {Answer}`."
    )
    image_column: str | None = Field(
        default=None, description="The images' column, if not `images` or `image`; or `none`."
    )
    image_folder: str | None = Field(default=None, description="Where their paths start. Default: the data's folder.")
    templated: bool = Field(default=False, description="The prompts have the chat template already, and stay as is.")
    limit: Count | None = Field(
        default=None, description="Use only this many prompts, chosen by a hash, each with all its repeats."
    )

    @field_validator("encoding")
    @classmethod
    def _be_known(cls, name: str | None) -> str | None:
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
        """As far as its path tells."""
        name = PurePath(self.path).name
        return bool(format_of(name)) and not self.path.startswith(HUB_PREFIX) and not WILDCARD.search(self.path)

    def image_folders(self, file: Path) -> list[Path]:
        """Where the paths in one of its files may start: beside the file, or at the top."""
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
        """The keys that make it read a copy of its files, among which nothing is left to choose."""
        images = (
            {} if self.path.startswith(HUB_PREFIX) else {"image_folder": self.image_folder or str(self._top)}
        )  # they are not copied
        if self.is_one_file and format_of(snapshot.name):
            return {"path": str(snapshot), **images}
        return {
            "path": f"{snapshot}/**/*",
            "name": self.title,
            **dict.fromkeys(("config", "split", "revision")),
            **images,
        }


class TrainSource(Source):
    usual_splits = ("train",)

    weight: float | None = Field(
        default=None, gt=0, description="Its share of the prompts in a mix. Without weights, all rows count alike."
    )


class HeldOutSource(Source):
    share: float | None = Field(
        default=None,
        gt=0,
        le=0.5,
        description="Takes this share of the rows, by a hash of the prompt. They are never trained on.",
    )


class Data(Section):
    train: TrainSource | tuple[TrainSource, ...] = Field(description="A source, or a list of sources to mix.")
    system_prompt: str | None = Field(default=None, description="Put before each prompt that has none of its own.")
    template_options: TemplateOptions = Field(
        default={}, description="Variables of the chat template, such as `enable_thinking: false`."
    )
    max_prompt_tokens: Count = Field(default=1024, description="The longest training prompt, template included.")
    max_response_tokens: Count = Field(
        default=4096, description="For `sft`, the longest response to train on, with a conversation's later turns."
    )
    max_image_tokens: Count | None = Field(default=None, description="Larger images are scaled down to so many tokens.")
    too_long: Literal["drop", "refuse"] = Field(default="drop", description="What is done with longer training rows.")
    broken_rows: Literal["drop", "refuse"] = Field(
        default="refuse",
        description="What is done with rows that cannot be read. A held-out set without a `share` may have none.",
    )
    duplicates: Action = Field(
        default="keep", description="What is done with training rows that repeat an earlier prompt."
    )
    conflicts: Action = Field(
        default="drop", description="What is done with training prompts that have differing answers."
    )
    overlap: Literal["drop", "refuse"] = Field(
        default="drop", description="What is done with training rows that an evaluation set has."
    )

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
        """To a template, the text `false` is true."""

        def typed(text: str) -> bool | int | str:
            return int(text) if re.fullmatch(r"0|-?[1-9]\d{0,17}", text) else _SWITCHES.get(text.lower(), text)

        return {name: typed(value) if isinstance(value, str) else value for name, value in options.items()}

    def on_broken_rows(self, source: Source) -> tuple[Action, str]:
        """What is done with those of a source, and that as a sentence. A `share` is one of the sound rows."""
        if isinstance(source, HeldOutSource) and not source.share:
            return "refuse", "Every row of a held-out set is scored, so none can be left out."
        if self.broken_rows == "drop":
            return "drop", "Such rows are left out (`data.broken_rows`)."
        return "refuse", "To leave such rows out, set data.broken_rows=drop."

    @property
    def sources(self) -> tuple[TrainSource, ...]:
        return self.train if isinstance(self.train, tuple) else (self.train,)
