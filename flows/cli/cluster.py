"""`reprise image` and `reprise pool`: a recipe's Containerfile, image and RayCluster, without Prefect or MLflow."""

import time
import uuid
from argparse import Namespace
from pathlib import Path
from typing import Any

import yaml

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.images.container import ensure_image
from reprise.engines.images.containerfile import image_tag, render
from reprise.engines.images.sources import require_useful_mirrors
from reprise.engines.images.spec import spec_of
from reprise.engines.planning.job import in_phase
from reprise.engines.pools.backends import POOLS, require_pool_settings
from reprise.engines.pools.kuberay.manifest import RUN_LABEL, expiring_in, network_policy, owned_by, ray_cluster
from reprise.engines.pools.kuberay.pool import KubeRayPool
from reprise.engines.pools.placement import Devices
from reprise.flows.cli.outcome import Outcome
from reprise.flows.recipe_files import read_recipe

_RUN = "preview"
_UNKNOWN_DIGEST = "sha256:DIGEST-FROM-THE-IMAGE-STAGE"


def image(arguments: Namespace) -> Outcome:
    """Prints the Containerfile, or builds and pushes the image, whatever the kind of pool."""
    recipe = read_recipe(arguments.recipe, arguments.overrides, Path.cwd()).resolved()
    if recipe.image.prebuilt:
        raise InputError("`image.prebuilt` names an image, so there is none to build. Add image.prebuilt=null.")
    if recipe.image.insecure_registry and not recipe.image.repository:
        raise InputError("`image.insecure_registry` would have no effect without `image.repository`. Set that too.")
    spec = spec_of(recipe)
    require_useful_mirrors(spec, recipe.image)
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


def pool(arguments: Namespace) -> Outcome:
    """Prints the objects that a `kuberay` pool would create. It builds nothing and asks no server."""
    recipe = read_recipe(arguments.recipe, arguments.overrides, Path.cwd()).resolved()
    workspace = Workspace.from_environment()
    if not POOLS[recipe.pool.kind].is_managed:
        raise InputError("An `existing` pool has no manifest, as Reprise does not create it. Render a `kuberay` one.")
    settings = recipe.pool.model_copy(update={"kind": KubeRayPool.kind})
    recipe = recipe.model_copy(update={"pool": settings})
    require_pool_settings(settings)
    KubeRayPool.require_storage(settings, workspace.root, model=None)
    for name, phase in recipe.each_phase().items():
        with in_phase(name):
            Devices.of(phase).require_room_for(phase.rollout.replicas)
    labels = owned_by(workspace.root) | {RUN_LABEL: _RUN} | expiring_in(settings.kubernetes.grace_seconds)
    manifest = ray_cluster(recipe, workspace.root, f"reprise-{_RUN}", _image(recipe), labels)
    text = yaml.dump_all([manifest, network_policy(manifest)], Dumper=_Dumper, sort_keys=False, width=1 << 16)
    return Outcome({"text": text, "digest": digest_of(manifest["spec"])}, text.rstrip("\n"))


def _image(recipe: Recipe) -> str:
    name, _, digest = (recipe.image.prebuilt or recipe.image.repository or "IMAGE.REPOSITORY").partition("@")
    return f"{name}@{digest or _UNKNOWN_DIGEST}"


class _Dumper(yaml.SafeDumper):
    """Quotes the values that Python's YAML takes for text and Kubernetes' for a number or a flag, as 1e5 and y."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag: str = super().resolve(kind, value, implicit)
        is_plain_text = tag == self.DEFAULT_SCALAR_TAG and implicit[0]
        return "ambiguous" if is_plain_text and (value[:1].isdigit() or value.lower() in ("y", "n")) else tag
