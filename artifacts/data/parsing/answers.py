"""The right answer in a cell, as text. Of a worked solution, only the result. Several, or a record, become JSON."""

import json
import math
import re
from typing import Any

from reprise.artifacts.data.parsing.columns import BrokenRow, unpacked

_GSM8K_MARKER = "####"
_LABELLED = re.compile(r"(?:A|Answer): *(.+)")
_BOX = re.compile(r"\\(?:boxed|fbox)(?: *\{| +([^\s$]+))")
_BETWEEN_PARTS = re.compile(r"[\s$,]*(?:(?:and|or)\b)?[\s$]*(?:\w *= *)?")
_SPREADSHEET_ERRORS = {"#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"}
_BRACE = re.compile(r"\\.|[{}]")


def answer_in(value: Any, column: str, *, is_solution: bool) -> str:
    value = _right_answers(value, column)
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    if isinstance(value, str):
        text = _result_of(value.strip(), is_solution)
    elif isinstance(value, list):
        several = [_result_of(each.strip(), is_solution) if isinstance(each, str) else _plain(each) for each in value]
        text = json.dumps(several, ensure_ascii=False) if several and all(several) else ""
    else:
        text = _record(value) if isinstance(value, dict) else _plain(value)
    if not text or text in _SPREADSHEET_ERRORS:
        raise BrokenRow(f"`{column}` must be text, a number, a list of right answers or a JSON object")
    return text


def response_in(value: Any, column: str) -> str:
    """The whole cell, as a model is to write it. Of several right answers, the first."""
    value = _right_answers(value, column)
    if isinstance(value, list) and (len(value) == 1 or not any(isinstance(each, dict | list) for each in value)):
        value = value[0] if value else None
    text = value.strip() if isinstance(value, str) else _record(value) if isinstance(value, dict) else _plain(value)
    if not text or text in _SPREADSHEET_ERRORS:
        raise BrokenRow(f"`{column}` must be text, a number, a JSON object or a list of messages")
    return text


def _right_answers(value: Any, column: str) -> Any:
    """Out of the records in which Search-R1, SQuAD and TriviaQA keep them. Any other record is one answer."""
    record = unpacked(value) if type(value) is str and value.startswith("{") else value
    if not isinstance(record, dict):
        return value
    if record.keys() == {"target"} and column.lower().endswith("ground_truth"):
        listed = record["target"]
    elif record.keys() == {"text", "answer_start"}:
        listed = record["text"]
    elif {"value", "aliases", "normalized_aliases"} <= record.keys() and isinstance(record["aliases"], list):
        listed = [record["value"], *record["aliases"]]
    else:
        return value
    is_texts = isinstance(listed, list) and all(isinstance(each, str) for each in listed)
    return list(dict.fromkeys(listed)) if is_texts else listed


def is_blank(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip()) or value in ([], {})


def _record(value: dict[str, Any]) -> str:
    return json.dumps(value, ensure_ascii=False, default=str) if value else ""


def _plain(value: Any) -> str:
    if value is None or isinstance(value, list | dict | bytes) or (isinstance(value, float) and math.isnan(value)):
        return ""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _result_of(text: str, is_solution: bool) -> str:
    _, marker, after = text.rpartition(_GSM8K_MARKER)
    if marker and "\n" not in (after := after.strip()):
        return after
    if is_solution and (boxes := list(_BOX.finditer(text))):
        return _last_boxes(text, boxes)
    working, _, last_line = text.rpartition("\n")
    labelled = _LABELLED.fullmatch(last_line) if working else None
    return labelled[1] if labelled else text


def _last_boxes(text: str, boxes: list[re.Match[str]]) -> str:
    """Boxes that stand side by side are the parts of one answer."""
    parts: list[str] = []
    following = len(text)
    for box in reversed(boxes):
        content = box[1] or _up_to_closing_brace(text[box.end() :])
        if parts and not _BETWEEN_PARTS.fullmatch(text, box.end() + (0 if box[1] else len(content) + 1), following):
            break
        parts, following = [content.strip(), *parts], box.start()
    return ", ".join(parts)


def _up_to_closing_brace(text: str) -> str:
    depth = 1
    for found in _BRACE.finditer(text):
        depth += {"{": 1, "}": -1}.get(found[0], 0)
        if not depth:
            return text[: found.start()]
    return ""
