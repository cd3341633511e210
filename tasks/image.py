"""The image stage: builds or finds the engine environment, which is a virtual environment or a container image."""

from typing import Any

from reprise.artifacts.formats.outputs import Environment
from reprise.engines.images.spec import spec_of
from reprise.engines.pools.backends import provide_environment, require_buildable
from reprise.tasks.base.context import Context
from reprise.tasks.base.stage import Stage
from reprise.tasks.base.starting_point import note_recipe


class Image(Stage[Environment]):
    name = "image"
    output_type = Environment
    reusable = False  # the build belongs to the workspace or the registry, and is looked up there

    def reads(self) -> dict[str, Any]:
        pool, image = self.recipe.pool, self.recipe.image
        return {
            "accelerator": pool.accelerator,
            "pool": pool.kind,
            **image.model_dump(mode="json", exclude_defaults=True),
            "spec": spec_of(self.recipe).digest,
        }

    def produce(self) -> Environment:
        return provide_environment(self.recipe, self.context.workspace.images, self.logs / "build.log", self.log_info)

    def report(self, output: Environment) -> None:
        if output.image:
            self.log_info(output.image)

    def did_no_work(self, output: Environment) -> bool:
        return not output.built


class ImageAlone(Image):
    """For a run that only builds the image, and so has no check stage before it."""

    @classmethod
    def run_in(cls, context: Context) -> None:
        require_buildable(context.run.recipe)
        note_recipe(context)
        super().run_in(context)
