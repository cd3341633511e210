"""The recipe's `reward` section, with the names and the options of the built-in rewards."""

import json
import re
from fnmatch import fnmatchcase
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from reprise.artifacts.recipe.sections.base import Count, Section, Share, mappings_in
from reprise.artifacts.redaction import declare_secret, without_credentials, without_secrets

_OF_A_SERVICE = ("url", "token_variable", "version", "requests_per_minute")
BUILT_IN: dict[str, tuple[str, ...]] = {
    "math": ("last_number",),
    "exact": (),
    "multiple_choice": ("choices",),
    "label": ("labels",),
    "json": (),
    "f1": (),
    "format": ("pattern",),
    "code": ("program_seconds", "program_memory_mib", "libraries", "url", "token_variable"),
    "http": _OF_A_SERVICE,
    "judge": (*_OF_A_SERVICE, "model", "rubric", "max_score", "rank_groups", "show_columns", "extra_body"),
    "reward_model": (*_OF_A_SERVICE, "model", "sigmoid_temperature"),
}
"""Each built-in reward, with the keys of `_Options` that are its own. Its code is `engines/rewards/builtin/NAME.py`.

They are registered here so that whatever reads or overrides a recipe refuses a wrong name or option at once.
"""
_OPTIONS_OF_A_FUNCTION = ("version",)
_SUM = "sum"
_REQUIRED = {
    "http": {"url": "the service's address"},
    "judge": {"url": "the server's address, such as http://HOST:PORT/v1", "rubric": "what a good response is like"},
    "reward_model": {"url": "the server's address", "model": "its name on the hub, or the full path of its folder"},
}
_JUDGES_SECONDS = 120.0
_WORKERS_FOR_CODE = 16


class _Options(Section):
    """The keys of a reward, whether it stands alone or is a part of a sum."""

    name: str
    right_from: float = 1.0
    """The lowest score at which a response counts as right, unless the reward itself returns `right` or `acc`. At 1,
    evaluation gives partial credit for scores between 0 and 1. With any other value, it measures accuracy."""
    last_number: Literal["unless_cut_off", "never"] = "unless_cut_off"
    """For `math`: when a response that marks no final answer is graded by its last number."""
    version: str | None = None
    """For `http`, `judge`, `reward_model` or your own function: any text, which you change when the grading changes.
    Without it, the grades of a service or of an installed function are never reused."""
    choices: str = Field(default="ABCDEFGHIJ", pattern=r"^[A-Z0-9]{2,}$")
    """For `multiple_choice`: the labels of the options, one character each."""
    labels: tuple[str, ...] = ()
    """For `label`: all the labels. With them, a label is also found within a sentence."""
    pattern: str | None = None
    """For `format`: a regular expression that the response must contain. Null asks for one marked final answer."""
    program_seconds: float = Field(default=10.0, gt=0)
    """For `code`: the time in which a response's program must pass all its tests. A slower one scores 0.
    Waiting for a core does not count."""
    program_memory_mib: int = Field(default=1024, ge=64)
    """For `code`: the memory that each process of a program may take, in MiB."""
    libraries: str | None = Field(default=None, pattern=r"^/")
    """For `code`: the absolute path of a folder of Python packages that programs and tests may import. Null allows only
    the standard library."""
    url: str | None = None
    """For `http`: the address to which each response is posted. For `judge` or `reward_model`: the server's address.
    For `code`: a SandboxFusion server, where null runs programs in bubblewrap."""
    token_variable: str | None = None
    """With `url`: the name of the environment variable that holds the service's bearer token or API key."""
    requests_per_minute: float | None = Field(default=None, gt=0)
    """For `http`, `judge` or `reward_model`: the most requests that a job sends in a minute, evenly spaced.
    Null sets no limit."""
    model: str | None = None
    """For `judge`: the model's name on the server. For `reward_model`: its name on the hub or the full path of its
    folder, from which the tokenizer and the chat template are read."""
    rubric: str | None = None
    """For `judge`: what makes a response good or bad, in your words."""
    max_score: Count = 10
    """For `judge`: it grades from 0 to this, and the reward is its grade divided by this. 1 asks for pass or fail."""
    rank_groups: bool = False
    """For `judge`: in training, it compares all responses to a prompt in one request, in shuffled order. Evaluation and
    validation still score each response alone."""
    show_columns: tuple[str, ...] = ()
    """For `judge`: the row's columns that it is shown too, such as criteria for that row."""
    extra_body: str | None = None
    """For `judge`: more fields of the request, as a JSON object in quotes, such as `'{"max_tokens": 2000}'`. A null in
    it removes that field."""
    sigmoid_temperature: float = Field(default=1.0, gt=0)
    """For `reward_model`: its score is divided by this before the sigmoid. Raise it if rewards crowd at 0 and 1."""

    @field_validator("labels")
    @classmethod
    def _have_text(cls, labels: tuple[str, ...]) -> tuple[str, ...]:
        if not all(label.strip() for label in labels):
            raise ValueError("one of them is empty. Remove it")
        return labels

    @field_validator("pattern")
    @classmethod
    def _compile(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"this is no regular expression ({error}). Fix it") from None
        return pattern

    @field_validator("extra_body", mode="before")
    @classmethod
    def _be_a_json_object(cls, text: Any) -> Any:
        try:
            fields = json.loads(text) if text is not None else {}
        except (ValueError, TypeError):
            fields = None
        if not isinstance(fields, dict):
            raise ValueError("""write a JSON object within single quotes, such as '{"max_tokens": 2000}'""")
        if ours := {"messages", "stream"}.intersection(fields):
            raise ValueError(f"Reprise sets `{min(ours)}` itself. Remove it")
        return text

    @field_validator("url")
    @classmethod
    def _be_an_address_without_secrets(cls, url: str | None) -> str | None:
        if url is None:
            return None
        if without_credentials(url) != url:
            raise ValueError("it holds a secret, and recipes are stored. Name a variable in `token_variable` instead")
        address = urlsplit(url)
        if address.scheme not in ("http", "https") or not address.hostname or address.port == 0:
            raise ValueError("write it as http://HOST:PORT/PATH or https://HOST/PATH")
        return url

    @field_validator("token_variable")
    @classmethod
    def _name_a_variable(cls, name: str | None) -> str | None:
        if name is not None and not (name.isidentifier() and without_secrets(name) == name):
            raise ValueError("give the name of a variable, such as JUDGE_TOKEN, and not the token")
        return name and declare_secret(name)  # whoever reads the recipe hides the value from then on

    @model_validator(mode="after")
    def _fit_the_name(self) -> "_Options":
        if self.name not in BUILT_IN and ":" not in self.name and not (self.name == _SUM and isinstance(self, Reward)):
            raise ValueError(
                f"there is no reward `{self.name}`. Use one of {', '.join(BUILT_IN)}, "
                "or name a function of your own as `module:function` or `file.py:function`"
            )
        own = _OPTIONS_OF_A_FUNCTION if ":" in self.name else BUILT_IN.get(self.name, ())
        for key, field in _Options.model_fields.items():
            owners = [f"`{name}`" for name, keys in BUILT_IN.items() if key in keys]
            owners += ["a function"] if key in _OPTIONS_OF_A_FUNCTION else []
            if owners and key not in own and getattr(self, key) != field.default:
                raise ValueError(
                    f"`{key}` is a setting of {' or '.join(owners)}, not of `{self.name}`. Remove or move it"
                )
        for key, what in _REQUIRED.get(self.name, {}).items():
            if not (getattr(self, key) or "").strip():
                raise ValueError(f"`{self.name}` needs a `{key}`. Add {what}")
        return self


class Part(_Options):
    """One reward within a weighted sum."""

    name: str
    """A built-in reward or your own function, as in `reward.name`."""
    weight: float = 1.0
    """Its score is multiplied by this. A weight below 0 makes it a penalty."""
    sources: tuple[str, ...] = ("*",)
    """The data sources whose rows it grades. `*` stands for any text."""
    except_sources: tuple[str, ...] = ()
    """The data sources among `sources` that it does not grade."""
    decides: bool | None = None
    """Whether a response must satisfy this part to count as right. Null means yes, except for `format` and for a weight
    below 0. If no part decides, all do."""
    label: str | None = Field(default=None, pattern=r"^[\w.-]{1,50}$")
    """Its name in metrics. Null means the reward's name."""

    @property
    def is_users(self) -> bool:
        return self.name not in BUILT_IN

    @property
    def is_a_service(self) -> bool:
        return "version" in BUILT_IN.get(self.name, ())

    @property
    def title(self) -> str:
        return self.label or self.name.rpartition(":")[2]

    def grades(self, source: str) -> bool:
        def is_among(patterns: tuple[str, ...]) -> bool:
            return any(source == pattern or fnmatchcase(source, pattern) for pattern in patterns)

        return is_among(self.sources) and not is_among(self.except_sources)


class Reward(_Options):
    """How a response is scored: by one reward, or by a weighted sum of several."""

    name: str = Field(
        default="math",
        description=f"A built-in reward ({', '.join(f'`{name}`' for name in BUILT_IN)}), or your own function as "
        "`module:function` or `file.py:function`. With `parts`, it is `sum`.",
    )
    parts: tuple[Part, ...] = ()
    """The rewards of a weighted sum. Each can be limited to some data sources."""
    timeout_seconds: float = Field(default=30.0, gt=0)
    """The longest that grading one response may take. A response that takes longer gets no reward. For a
    service it bounds each request. With a `judge`, the default is 120."""
    workers: Count = 2
    """The number of processes that grade for each replica. Each runs one plain function at a time. Services need
    none. If `code` grades all rows in bubblewrap, the default is 16, of which no more start than there are cores."""
    concurrency: Count = 32
    """The most responses that an `async` function grades at a time for each replica, or a service for the whole job.
    It is at least `workers`."""
    max_failure_share: Share = 0.1
    """The stage fails once the reward or the episode has failed for a larger share of the responses."""

    @model_validator(mode="before")
    @classmethod
    def _name_a_sum(cls, settings: Any) -> Any:
        return {"name": _SUM, **settings} if isinstance(settings, dict) and settings.get("parts") else settings

    @model_validator(mode="before")
    @classmethod
    def _give_a_judge_time_to_think(cls, settings: Any) -> Any:
        parts = [settings, *mappings_in(settings.get("parts"))] if isinstance(settings, dict) else []
        has_a_judge = any(part.get("name") == "judge" for part in parts)
        return {"timeout_seconds": _JUDGES_SECONDS, **settings} if has_a_judge else settings

    @model_validator(mode="before")
    @classmethod
    def _run_programs_on_many_cores(cls, settings: Any) -> Any:
        parts = [settings, *mappings_in(settings.get("parts"))] if isinstance(settings, dict) else []
        is_for_code = any(
            part.get("name") == "code" and not any(map(part.get, ("url", "sources", "except_sources")))
            for part in parts
        )
        return {"workers": _WORKERS_FOR_CODE, **settings} if is_for_code else settings

    @model_validator(mode="after")
    def _be_one_reward_or_a_sum(self) -> "Reward":
        if self.parts and self.name != _SUM:
            raise ValueError(
                f"it has both the name `{self.name}` and `parts`. Set `reward.name=sum`, or `reward.parts=[]`"
            )
        if self.name == _SUM and not self.parts:
            raise ValueError("a sum needs `parts`. Add them, or set `reward.name`")
        if self.parts and self.right_from != 1:
            raise ValueError("in a sum, each part says what is right. Move `right_from` to a part")
        # A slow program must score 0, and not become a failed reward.
        least = max((each.program_seconds + 10 for each in self.all_parts.values() if each.name == "code"), default=0)
        if self.timeout_seconds < least:
            raise ValueError(
                f"`timeout_seconds` must be at least 10 more than `program_seconds`. Raise it to {least:g}"
            )
        return self

    @property
    def all_parts(self) -> dict[str, Part]:
        """By the key that names each, such as `parts.0.name`. A reward that stands alone is one part, at `name`."""
        if self.parts:
            return {f"parts.{index}.name": part for index, part in enumerate(self.parts)}
        return {"name": Part(**self.model_dump(include=set(_Options.model_fields)))}

    @property
    def at_a_time(self) -> int:
        return max(self.concurrency, self.workers)

    @property
    def all_labels(self) -> list[str]:
        return [label for part in self.all_parts.values() for label in part.labels]

    def renamed(self, key: str, name: str) -> "Reward":
        """A copy in which the part at `key`, a key of `all_parts`, has another name."""
        if not self.parts:
            return self.model_copy(update={"name": name})
        parts = self.all_parts
        parts[key] = parts[key].model_copy(update={"name": name})
        return self.model_copy(update={"parts": tuple(parts.values())})
