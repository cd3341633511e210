"""Closes the record of an attempt, whether its own flow does that or a later process."""

import time

from reprise.artifacts.report.page import write_report
from reprise.artifacts.store.runs import RECORD, Progress, Run, as_crashed
from reprise.artifacts.tracking.journal import Tracker
from reprise.artifacts.tracking.notices import Notices


def close_record(run: Run, tracker: Tracker, notices: Notices) -> None:
    """The caller holds the run's lock. A record that is closed stays as it is."""
    progress = run.record.progress
    if progress.ended:
        return
    as_crashed(progress)
    run.save()
    try:
        tracker.pipeline_run.set_tags({"reprise.state": progress.state})
        for file in (run.folder / RECORD, *write_report(run)):
            tracker.pipeline_run.log_file(file)
    finally:
        tracker.end_open_runs(progress.state)
        if failure := progress.failure:
            notices.add("failure", describe_ending(progress), **failure.model_dump(mode="json", exclude={"exit_code"}))
        progress.ended = time.time()  # last, so that a kill before it leaves all of this to the watcher
        run.save()


def describe_ending(progress: Progress) -> str:
    if failure := progress.failure:
        subject = f"The {failure.stage} stage" if failure.stage else "The run"
        return f"{subject} failed. {failure.message}" + (f"\nLog: {failure.log}" if failure.log else "")
    if verdict := progress.verdict:
        return f"Version {verdict.version} of {verdict.name} is {'' if verdict.promoted else 'not '}promoted."
    return progress.skipped_because or f"The run is {progress.state}."
