"""The stored samples that the report shows: changed responses, agents' transcripts, and failures by cause."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from reprise.artifacts.files.documents import DamagedError, open_table, reading
from reprise.artifacts.formats.outputs import SetScore
from reprise.artifacts.formats.problems import read_problems
from reprise.artifacts.formats.rollouts import FILTERED, TRAINED

Row = dict[str, Any]
_SHOWN = ("prompt", "answer", "response", "reward", "error", "conversations")
_EXAMPLES_OF_A_KIND, _MOST_CAUSES, _MOST_CONVERSATIONS, _MOST_MESSAGES = 5, 10, 4, 40
_BY_OUTCOME: dict[object, str] = {
    (False, True): "Now right",
    (True, False): "Now wrong",
    (False, False): "Still wrong",
    (True, True): "Still right",
}
_BY_DIRECTION: dict[object, str] = {1: "A higher score", -1: "A lower score", 0: "The same score"}


class Change(NamedTuple):
    """The rows of one kind of change, such as "Now right", with a few of their responses before and after."""

    title: str
    rows: int
    examples: list[tuple[Row, Row]]


class Cause(NamedTuple):
    text: str
    responses: int
    latest: Row


class Failures(NamedTuple):
    failed: int
    responses: int
    causes: list[Cause]
    """The commonest first."""


def changes(folder: Path, score: SetScore) -> list[Change]:
    try:
        before, after = (_first_responses(folder / name) for name in (score.baseline_responses, score.answers))
    except DamagedError:
        return []
    titles = _BY_OUTCOME if score.metric == "accuracy" else _BY_DIRECTION
    kinds: dict[object, list[tuple[Row, Row]]] = {kind: [] for kind in titles}
    for pair in zip(before, after, strict=True):
        old, new = (each["score"] for each in pair)
        if old is not None and new is not None:
            kinds.get((old, new) if score.metric == "accuracy" else (new > old) - (new < old), []).append(pair)
    return [Change(titles[kind], len(found), found[:_EXAMPLES_OF_A_KIND]) for kind, found in kinds.items() if found]


def training_files(stage_folder: Path) -> list[Path]:
    """In the order of their steps."""
    files = [file for kind in (FILTERED, TRAINED) for file in (stage_folder / kind).glob("step-*.parquet")]
    return sorted(files, key=lambda file: file.name)


def training_episodes(stage_folder: Path) -> dict[str, Row]:
    """Of the first step and the last."""
    files = sorted((stage_folder / TRAINED).glob("step-*.parquet"))
    return {
        f"Step {file.stem.removeprefix('step-').lstrip('0')}: {title}": row
        for file in dict.fromkeys(files[:1] + files[-1:])
        for title, row in best_and_worst(file).items()
    }


def best_and_worst(file: Path) -> dict[str, Row]:
    """Empty unless the file has an agent's episodes."""
    with suppress(DamagedError):
        if rows := [row for row in _read(file, _SHOWN) if row["conversations"] and row["reward"] is not None]:
            rows.sort(key=lambda row: row["reward"])
            return {"the best episode": rows[-1], "the worst episode": rows[0]}
    return {}


def failures(files: Sequence[Path]) -> Failures:
    """A cause is an error without the details after a colon. Numbers are ignored, so like errors count together."""
    places, responses = dict[str, list[tuple[Path, int]]](), 0
    for file in files:
        with suppress(DamagedError):
            rows = _read(file, ["error"])
            responses += len(rows)
            for place, row in enumerate(rows):
                if row["error"]:
                    places.setdefault(re.sub(r"\d+", "0", _cause(row)), []).append((file, place))
    causes = []
    for found in sorted(places.values(), key=len, reverse=True)[:_MOST_CAUSES]:
        file, place = found[-1]
        with suppress(DamagedError):
            latest = _read(file, _SHOWN)[place]
            causes.append(Cause(_cause(latest), len(found), latest))
    return Failures(sum(map(len, places.values())), responses, causes)


def transcript(conversations: str) -> Iterator[tuple[str, str]]:
    """A stored episode as headings, each with its text. A long one loses its middle."""
    branches = json.loads(conversations)
    for number, messages in _ends(list(enumerate(branches, 1)), _MOST_CONVERSATIONS):
        if len(branches) > 1:
            yield f"Conversation {number} of {len(branches)}", ""
        for index, message in enumerate(_ends(messages, _MOST_MESSAGES)):
            if index == _MOST_MESSAGES // 2 and len(messages) > _MOST_MESSAGES:
                yield f"{len(messages) - _MOST_MESSAGES} messages are left out", ""
            yield from _message(message)


def _message(message: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    role, content, calls = message["role"], message.get("content") or "", message.get("tool_calls") or ()
    if thinking := message.get("reasoning_content"):
        yield f"{role} thinks", thinking
    if isinstance(content, list):
        content = "\n".join(part.get("text", f"[{part.get('type')}]") for part in content)
    if content or not calls:
        yield role, content
    for call in calls:
        yield f"{role} calls {call['function']['name']}", str(call["function"].get("arguments", ""))


def _ends(items: list[Any], most: int) -> list[Any]:
    return items if len(items) <= most else items[: most // 2] + items[-most // 2 :]


def _cause(row: Row) -> str:
    return re.split(r"(?<! failed): ", row["error"], maxsplit=1)[0]


def _first_responses(file: Path) -> list[Row]:
    rows = _read(file, _SHOWN)
    return [rows[problem[0].place] | {"score": problem[0].score} for problem in read_problems(file)]


def _read(file: Path, columns: Sequence[str]) -> list[Row]:
    """A column that the file lacks is None."""
    with reading(file):
        return [dict.fromkeys(columns) | row for row in open_table(file).read(list(columns)).to_pylist()]
