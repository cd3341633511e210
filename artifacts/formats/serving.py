"""The settings with which a registered version is served: its prompt format, its engine and its environment."""

from typing import Any, Literal

from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.files.documents import Document
from reprise.artifacts.recipe.schema import Precision, Recipe
from reprise.artifacts.recipe.sections.base import RawSettings
from reprise.artifacts.recipe.sections.data import Source, TemplateOptions
from reprise.artifacts.recipe.sections.image import Image
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.artifacts.redaction import without_secrets

SERVING = "serving.json"
_LEAST_CACHE_TOKENS = 16384
# A model is served on one machine, whichever pool trained it.
_OF_THE_POOL = {"accelerator", "device", "environment", "timeout_seconds"}
_OF_THE_IMAGE = {"packages", "patches", "indexes", "mirrors", "python"}


class ServingSettings(Document):
    system_prompt: str | None
    template_options: TemplateOptions
    prompt_template: str | None
    templated: bool
    stop: tuple[str, ...]
    stop_ids: tuple[int, ...]
    """If empty, those that the model's files declare."""
    max_new_tokens: int
    precision: Precision | Literal["auto"]
    backend: str
    raw: RawSettings
    tensor: int
    concurrency: int
    cache_tokens: int
    """Never all free memory: a version starts beside the one that it replaces."""
    trainer: str
    """With `backend`, it picks the engine environment."""
    pool: Pool
    image: Image

    @classmethod
    def of(cls, recipe: Recipe, precision: Precision | None, stop_ids: tuple[int, ...] = ()) -> "ServingSettings":
        rollout, source = recipe.rollout, main_source(recipe)
        has_agent = rollout.agent.is_set  # whose requests reached the model as they were, and must go on doing so
        longest = rollout.longest_prompt(recipe.data.max_prompt_tokens) + recipe.eval_new_tokens
        return cls(
            system_prompt=None if has_agent else recipe.data.system_prompt,
            template_options=recipe.data.template_options,
            prompt_template=None if has_agent else source.prompt_template,
            templated=source.templated,
            stop=rollout.stop,
            stop_ids=stop_ids,
            max_new_tokens=recipe.eval_new_tokens,
            precision=precision or recipe.model.precision,
            backend=rollout.backend,
            raw=rollout.raw,
            tensor=rollout.size_of(0),
            concurrency=rollout.concurrency,
            cache_tokens=rollout.cache_tokens or max(_LEAST_CACHE_TOKENS, 2 * longest),
            trainer=recipe.train.backend,
            pool=Pool(**recipe.pool.model_dump(include=_OF_THE_POOL)),
            image=Image(**recipe.image.model_dump(include=_OF_THE_IMAGE)),
        )

    def content(self) -> dict[str, Any]:
        """As it is stored."""
        return self.model_dump(mode="json") | {
            "pool": self.pool.model_dump(mode="json", include=_OF_THE_POOL),
            "image": self.image.model_dump(mode="json", include=_OF_THE_IMAGE),
        }

    def redacted(self) -> dict[str, Any]:
        return _redacted(self.content())


def name_of(content: dict[str, Any]) -> str:
    """The file's name is a digest of the stored content, so it stays the same when a later release adds a field."""
    return f"serving-{digest_of(content)[:12]}.json"


def main_source(recipe: Recipe) -> Source:
    """The set whose prompts a client's are like. A guard set is of another task."""
    return next((each for each in recipe.eval.sets if each.max_drop is None), recipe.data.sources[0])


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_redacted(item) for item in value]
    return without_secrets(value) if isinstance(value, str) else value
