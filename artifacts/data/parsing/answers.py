"""Reading a cell as the gold answer (ground truth), or as the response that SFT learns."""

import json
import math
import re
from typing import Any

from reprise.artifacts.data.parsing.boxes import boxed_answer
from reprise.artifacts.data.parsing.columns import BrokenRow, unpacked

_GSM8K_MARKER = "####"
_LABELLED = re.compile(r"(?:A|Answer): *(.+)")
_SPREADSHEET_ERRORS = {"#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"}


def answer_in(value: Any, column: str, *, is_solution: bool) -> str:
    """The answer as text. A worked solution gives only its result. Several answers, or a record, become JSON."""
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
    """Unwraps the lists of answers in the records of Search-R1, SQuAD and TriviaQA. Any other record is one answer."""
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
    if is_solution and (boxed := boxed_answer(text)) is not None:
        return boxed
    working, _, last_line = text.rpartition("\n")
    labelled = _LABELLED.fullmatch(last_line) if working else None
    return labelled[1] if labelled else text
