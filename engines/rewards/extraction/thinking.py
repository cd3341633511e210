"""A response's thinking block, which no built-in reward takes an answer from."""

_BLOCKS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("\u25c1think\u25b7", "\u25c1/think\u25b7"),
)


def with_opened_thought(before: str, response: str) -> str:
    """Some chat templates open the block themselves, and a reward must see that."""
    before = before.rstrip()
    return next((opening for opening, _ in _BLOCKS if before.endswith(opening)), "") + response


def closing_of(opening: str) -> str:
    return dict(_BLOCKS)[opening]


def after_thinking(response: str) -> str:
    """Empty if the thought is unfinished."""
    for opening, closing in _BLOCKS:
        response = response.rpartition(closing)[2]
        if opening in response:
            return ""
    return response
