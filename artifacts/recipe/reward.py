"""The recipe's `reward` section."""

import re
from fnmatch import fnmatchcase
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from reprise.artifacts.recipe.section import Count, Section, Share
from reprise.artifacts.redaction import declare_secret, without_credentials, without_secrets

BUILT_IN = ("math", "exact", "multiple_choice", "label", "json", "f1", "format", "http")
_SUM = "sum"
_OWNERS = {
    "last_number": "math",
    "choices": "multiple_choice",
    "labels": "label",
    "pattern": "format",
    "url": "http",
    "token_variable": "http",
}


class _Settings(Section):
    """What a reward has, whether it stands alone or is a part of a sum."""

    name: str
    right_from: float = Field(
        default=1.0, description="The lowest score of a right answer, unless the reward says itself what is right."
    )
    last_number: Literal["unless_cut_off", "never"] = Field(
        default="unless_cut_off",
        description="`math`: when a response that marks no answer is graded by its last number.",
    )
    version: str | None = Field(
        default=None,
        description="`http` or a function: change it when what grades changes. Without it, the grades of a service "
        "or an installed function are never reused.",
    )
    choices: str = Field(
        default="ABCDEFGHIJ", pattern=r"^[A-Z0-9]{2,}$", description="`multiple_choice`: the options' labels."
    )
    labels: tuple[str, ...] = Field(
        default=(), description="`label`: all the labels. With them, a label is found in a sentence too."
    )
    pattern: str | None = Field(
        default=None, description="`format`: a regular expression to find. Without it, a marked final answer."
    )
    url: str | None = Field(default=None, description="`http`: where each answer is posted.")
    token_variable: str | None = Field(
        default=None, description="`http`: the name of the environment variable that holds a bearer token."
    )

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
            raise ValueError(f"this is no regular expression ({error}). Mend it") from None
        return pattern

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
    def _fit_the_name(self) -> "_Settings":
        if self.name not in BUILT_IN and ":" not in self.name and not (self.name == _SUM and isinstance(self, Reward)):
            raise ValueError(
                f"there is no reward `{self.name}`. Use one of {', '.join(BUILT_IN)}, "
                "or name a function of your own as `module:function` or `file.py:function`"
            )
        for key, owner in _OWNERS.items():
            if self.name != owner and getattr(self, key) != _Settings.model_fields[key].default:
                raise ValueError(f"`{key}` is a setting of `{owner}`, not of `{self.name}`. Remove or move it")
        if self.version is not None and self.name != "http" and ":" not in self.name:
            raise ValueError(f"`version` is for `http` or a function, not for `{self.name}`. Remove or move it")
        if self.name == "http" and not self.url:
            raise ValueError("`http` needs a `url`. Add the service's")
        return self


class Part(_Settings):
    name: str = Field(description="A reward, as in `reward.name`.")
    weight: float = Field(default=1.0, description="Its score is multiplied by this.")
    sources: tuple[str, ...] = Field(default=("*",), description="The data sources that it grades. `*` is any text.")
    except_sources: tuple[str, ...] = Field(default=(), description="Those among them that it leaves out.")
    decides: bool | None = Field(
        default=None,
        description="Whether a right answer must satisfy it. By default yes, except for `format` and a weight below 0.",
    )
    label: str | None = Field(
        default=None, pattern=r"^[\w.-]{1,50}$", description="Its name in metrics. By default, the reward's."
    )

    @property
    def is_users(self) -> bool:
        return self.name not in BUILT_IN

    @property
    def title(self) -> str:
        return self.label or self.name.rpartition(":")[2]

    def grades(self, source: str) -> bool:
        def is_among(patterns: tuple[str, ...]) -> bool:
            return any(source == pattern or fnmatchcase(source, pattern) for pattern in patterns)

        return is_among(self.sources) and not is_among(self.except_sources)


class Reward(_Settings):
    name: str = Field(
        default="math",
        description="`math`, `exact`, `multiple_choice`, `label`, `json`, `f1`, `format`, `http`, or yours as "
        "`module:function` or `file.py:function`. With `parts`, it is `sum`.",
    )
    parts: tuple[Part, ...] = Field(default=(), description="A weighted sum. Each part can be for some data sources.")
    timeout_seconds: float = Field(default=30.0, gt=0, description="The longest that grading one answer may take.")
    workers: Count = Field(default=2, description="Processes that grade, each one answer at a time.")
    max_failure_share: Share = Field(
        default=0.1, description="The stage fails once the reward or the episode has failed for more of the answers."
    )

    @model_validator(mode="before")
    @classmethod
    def _name_a_sum(cls, settings: Any) -> Any:
        return {"name": _SUM, **settings} if isinstance(settings, dict) and settings.get("parts") else settings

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
        return self

    @property
    def all_parts(self) -> dict[str, Part]:
        """By the key that names each, within this section. A reward that stands alone is a sum of one."""
        if self.parts:
            return {f"parts.{index}.name": part for index, part in enumerate(self.parts)}
        return {"name": Part(**self.model_dump(include=set(_Settings.model_fields)))}

    @property
    def all_labels(self) -> list[str]:
        return [label for part in self.all_parts.values() for label in part.labels]

    def renamed(self, key: str, name: str) -> "Reward":
        """`key` is one of `all_parts`."""
        if not self.parts:
            return self.model_copy(update={"name": name})
        parts = self.all_parts
        parts[key] = parts[key].model_copy(update={"name": name})
        return self.model_copy(update={"parts": tuple(parts.values())})
