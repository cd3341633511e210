"""`image`: prints a recipe's Containerfile, or builds and pushes its image."""

import time
import uuid
from argparse import Namespace
from pathlib import Path

from reprise.artifacts.workspace import Workspace
from reprise.engines.images.choice import spec_to_build
from reprise.engines.images.container import ensure_image
from reprise.engines.images.containerfile import image_tag, render
from reprise.flows.commands.outcome import Outcome
from reprise.flows.recipe_files import read_recipe


def image(arguments: Namespace) -> Outcome:
    recipe = read_recipe(arguments.recipe, arguments.overrides, Path.cwd()).resolved()
    spec = spec_to_build(recipe)
    text = render(spec, recipe.image)
    data = {"text": text, "digest": spec.digest, "tag": image_tag(spec, recipe.image)}
    if arguments.action == "render":
        return Outcome(data, text.removesuffix("\n"))

    workspace, start = Workspace.from_environment(), time.monotonic()
    log = workspace.logs / f"image-{uuid.uuid4().hex[:8]}.log"
    environment = ensure_image(spec, workspace.images, log, print, recipe.image)
    seconds = round(time.monotonic() - start, 2)
    print(f"built in {seconds:.0f} s" if environment.built else "nothing has changed, so nothing was built")
    result = {"image": environment.image, "python": str(environment.python), "built": environment.built}
    return Outcome({**data, **result, "seconds": seconds}, str(environment.image))
