"""The declared deployments, their names for a team, and cron schedules. All are checked before any server starts."""

import difflib
import os
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo, available_timezones

import yaml
from cronsim import CronSim, CronSimError

from reprise.artifacts.errors import InputError

PIPELINE = "pipeline"
TEAM_VARIABLE = "REPRISE_TEAM"


def team() -> str | None:
    """The name that keeps a team's work pool and deployments apart from others on a shared server."""
    if (name := os.environ.get(TEAM_VARIABLE)) and not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,39}", name):
        raise InputError(f"{TEAM_VARIABLE} is `{name}`. Use up to 40 small letters, digits and `-`, as in `search`.")
    return name or None


def work_pool() -> str:
    return "-".join(filter(None, ["reprise", team()]))


def deployment_name(name: str) -> str:
    return ".".join(filter(None, [team(), name]))


def declared_deployments() -> dict[str, dict[str, Any]]:
    project = yaml.safe_load((Path(__file__).parents[1] / "prefect.yaml").read_text())
    return {each["name"]: each for each in project["deployments"]}


class Schedule(NamedTuple):
    cron: str
    timezone: str

    @classmethod
    def of(cls, cron: str | None, timezone: str | None) -> "Schedule | None":
        if cron is None:
            if timezone:
                raise InputError("--timezone would have no effect without --cron. Give both.")
            return None
        if timezone and timezone not in (zones := available_timezones()):
            same = [
                zone for zone in sorted(zones) if timezone.lower() in (zone.lower(), zone.lower().rpartition("/")[2])
            ]
            nearest = same or difflib.get_close_matches(timezone, zones, n=1) or ["Asia/Shanghai"]
            raise InputError(f"`{timezone}` is no time zone. Give one such as {nearest[0]}.")
        schedule = cls(" ".join(cron.split()), timezone or "UTC")
        try:
            # A sixth field is the seconds, which Prefect and cronsim put at different ends.
            if len(cron.split()) == 5 and schedule.next_time():
                return schedule
        except (CronSimError, StopIteration):
            pass
        raise InputError(
            f"`{cron}` is no schedule that ever fires. "
            "Give minute, hour, day, month and weekday, in quotes: '0 22 * * FRI'."
        )

    def next_time(self) -> datetime:
        return next(CronSim(self.cron, datetime.now(ZoneInfo(self.timezone))))
