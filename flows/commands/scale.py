"""`scale`: adds or removes generator replicas while a run trains."""

from argparse import Namespace

from reprise.artifacts.errors import InputError
from reprise.artifacts.jobs import Attempt, Scale
from reprise.artifacts.manifests import LOGS
from reprise.artifacts.workspace import Workspace
from reprise.engines.rl.placement import Devices
from reprise.flows.commands.outcome import Outcome


def scale(arguments: Namespace) -> Outcome:
    run, replicas = Workspace.from_environment().find_run(arguments.run), arguments.replicas
    if replicas < 1:
        raise InputError(f"A run needs at least one replica, and {replicas} were asked for.")
    stages, phases = run.summary()["stages"], run.record.recipe.each_phase()
    phase = next((name for name in phases if stages.get(f"train.{name}", {}).get("state") == "running"), None)
    train, recipe = (stages[f"train.{phase}"], phases[phase]) if phase else (stages.get("train", {}), run.recipe)
    logs = run.folder / "train" / (train.get("fingerprint") or "") / LOGS
    if train.get("state") != "running" or not Attempt.count(logs):
        raise InputError(f"Run {run.id} is not training now. Set `rollout.replicas` when you start or retry it.")
    if recipe.algorithm.is_supervised:
        raise InputError(f"Run {run.id} is in supervised fine-tuning, which has no replicas.")
    Devices.of(recipe).require_room_for(replicas)
    Scale(replicas=replicas).write(Attempt.numbered(logs, Attempt.count(logs)).scale)
    return Outcome({"run": run.id, "replicas": replicas}, f"Run {run.id} is changing its replicas to {replicas}.")
