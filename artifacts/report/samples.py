"""A prompt with a response, as one line of a log."""

from collections.abc import Mapping
from typing import Any

_LONGEST = 160


def describe_sample(sample: Mapping[str, Any]) -> str:
    """Of a row of stored samples."""
    outcome = "no reward" if sample["reward"] is None else f"reward {sample['reward']:.2g}"
    return (
        f"prompt {_ending(sample['prompt'])}, response {_both_ends(sample['response'])}"
        f"{' (cut off)' * sample['cut_off']}, gold {_both_ends(sample['answer'])}, {outcome}"
    )


def describe_example(prompt: str, response: str) -> str:
    return f"an example: prompt {_ending(prompt)}, response to learn {_both_ends(response)}"


def _ending(text: str) -> str:
    """A prompt starts with what all of them have. `repr` keeps control characters from the terminal."""
    return repr(text if len(text) <= _LONGEST else f"…{text[-_LONGEST:]}")


def _both_ends(text: str) -> str:
    return repr(text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]} … {text[-_LONGEST // 2 :]}")
