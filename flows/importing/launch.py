"""Finds the command in a script that starts training, and splits it into flags."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from reprise.artifacts.errors import InputError
from reprise.flows.importing.shell.gaps import (
    as_tested,
    first_gap,
    origins,
    redacted,
    secrets_in,
    unknown,
    without_gaps,
)
from reprise.flows.importing.shell.reader import Command, Reader

Project = Literal["slime", "verl", "verl_sft"]
"""Relax and vime take slime's flags, and add some."""

_SIGNS: dict[Project, re.Pattern[str]] = {
    "slime": re.compile(r"--(rollout-batch-size|num-rollout|prompt-data|n-samples-per-prompt|loss-type)\b"),
    "verl": re.compile(r"\+*(actor_rollout_ref\.|algorithm\.adv_estimator=)"),
}
_VERL_SFT = re.compile(r"(^|/|verl\.trainer\.)(fsdp_)?sft_trainer(_ray)?(\.py)?$")
_OF_TORCHRUN = ("--nnodes", "--nproc-per-node")


@dataclass(frozen=True)
class Launch:
    """The training command of a script."""

    project: Project
    program: str
    flags: dict[str, list[str]]
    """By name, without dashes or pluses before it. Of two with one name, the later counts."""
    variables: dict[str, str]
    """The script's variables whose values are known."""
    secrets: set[str]
    notes: list[str]


def read_launch(script: Path, given: Mapping[str, str], directory: Path) -> Launch:
    reader = Reader(given, directory)
    reader.read(script)
    launches = [found for command in reader.commands if (found := _as_launch(command))]
    if not launches:
        problem = f"{script} has no command that starts RL or SFT with slime, Relax, vime or verl."
        advice = "Give the script that has the flags, and leave it beside the files that it sources."
        raise InputError("\n".join([f"{problem} {advice}", *(redacted(each, reader.secrets) for each in reader.notes)]))
    command, project, start = launches[0]
    words, notes = command.words[start + 1 :], list(reader.notes)
    if others := [other.place for other, *_ in launches if other.words != command.words]:
        notes.append(f"The script launches several jobs. This is the one at {command.place}, not {others[0]}.")
    whole_gaps = [word for word in words if not without_gaps(word)]
    notes += [
        f"The command has an unknown part, which may hold more flags: {origin}." for origin in origins(*whole_gaps)
    ]
    texts = {name: as_tested(" ".join(values)) for name, values in command.variables.items()}
    known = {name: text for name, text in texts.items() if text and not first_gap(text)}
    flags = (_torchrun_flags(command.words[:start]) if project == "verl_sft" else {}) | _flags(words, project)
    secrets = reader.secrets | secrets_in(command.variables) | secrets_in(flags)
    return Launch(project, command.words[start], flags, known, secrets, notes)


def _as_launch(command: Command) -> tuple[Command, Project, int] | None:
    """The command, its project, and the program's index, which is after any `ray job submit ... --` or `srun`."""
    words = command.words
    for place, word in enumerate(words):
        if _VERL_SFT.search(word) and any(re.match(r"\+*(data|model)\.\w", each) for each in words[place:]):
            return command, "verl_sft", place
    for project, sign in _SIGNS.items():
        first_sign = next((place for place, word in enumerate(words) if sign.match(word)), 0)
        for place in range(first_sign):
            follows_python = place and re.search(r"(^|/)python[\d.]*$", words[place - 1]) and words[place][:1] != "-"
            if words[place].endswith(".py") or (place and words[place - 1] == "-m") or follows_python:
                return command, project, place
    return None


def _torchrun_flags(words: Sequence[str]) -> dict[str, list[str]]:
    """The names keep their dashes, which tell them from the trainer's own keys."""
    flags = {}
    for word, following in zip(words, [*words[1:], ""], strict=True):
        name, equals, value = word.partition("=")
        if (name := name.replace("_", "-")) in _OF_TORCHRUN:
            flags[name] = [value if equals else following]
    return flags


def _flags(words: Sequence[str], project: Project) -> dict[str, list[str]]:
    flags: dict[str, list[str]] = {}
    values: list[str] = []
    for word in words:
        if word.startswith("--") or (project != "slime" and re.match(r"[+~]*[\w.@/]+=|~\w", word)):
            name, equals, value = word.partition("=")
            doubt = first_gap(name)
            values = [value + doubt] if equals or doubt else []
            if project != "slime" and "${" in value:
                values = [unknown("a Hydra interpolation")]
            flags[without_gaps(name).lstrip("-+~")] = ["null"] if name.startswith("~") else values
        elif word.strip() and not (project != "slime" and values and first_gap(word) == word):
            values.append(word)
    return flags
