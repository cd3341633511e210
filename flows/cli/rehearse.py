"""`rehearse`: the user's recipe through every stage, on this machine, with a tiny twin of the model."""

import logging
from argparse import Namespace
from pathlib import Path

from reprise.artifacts.store.runs import RunRecord
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.rehearsal.layout import Room
from reprise.flows.cli.outcome import INTERRUPTED, Outcome
from reprise.flows.cli.runs import run_here
from reprise.flows.recipe_files import read_recipe
from reprise.flows.runtime.rehearsals import apart_from, forget_old, rehearsal_summary
from reprise.flows.runtime.summaries import describe_failure, describe_run
from reprise.flows.servers.local import Services
from reprise.tasks.checks.full_size import survey


def rehearse(arguments: Namespace) -> Outcome:
    recipe = read_recipe(arguments.recipe, arguments.overrides, Path.cwd())
    with apart_from(Workspace.from_environment()) as workspace:
        logging.getLogger("reprise").info("%-9s %s", "survey", "checking the recipe and all its rows, at full size")
        rehearsal, small = survey(recipe, workspace, Room.here(patient=arguments.keep_degrees))
        record = RunRecord(kind="rehearsal", recipe=small, rehearsal=rehearsal)
        summary = rehearsal_summary(run_here(Services(workspace), "rehearse", {"record": record.model_dump_json()}))
        forget_old(workspace)
    text = describe_run(summary)
    if summary["state"] == "cancelled":
        return Outcome(summary, text, "Cancelled.", INTERRUPTED)
    if summary["failure"]:
        return Outcome(summary, text, describe_failure(summary), summary["failure"]["exit_code"])
    return Outcome(summary, text)
