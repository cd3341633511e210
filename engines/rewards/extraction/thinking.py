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
    """Puts the opening tag before the response, if the chat template has ended the prompt (`before`) with it."""
    before = before.rstrip()
    return next((opening for opening, _ in _BLOCKS if before.endswith(opening)), "") + response


def closing_of(opening: str) -> str:
    return dict(_BLOCKS)[opening]


def after_thinking(response: str) -> str:
    """The response without its thinking block. Empty if that block is never closed."""
    for opening, closing in _BLOCKS:
        response = response.rpartition(closing)[2]
        if opening in response:
            return ""
    return response


def without_leading_thought(text: str, before: str = "") -> str:
    """For text that is graded as a whole, where a tag further on must hide nothing. Empty if the block is never closed.

    `before` is the prompt, which the chat template may have ended with the opening tag.
    """
    for opening, closing in _BLOCKS:
        if text.lstrip().startswith(opening) or (before.rstrip().endswith(opening) and closing in text):
            return text.partition(closing)[2]
    return text
