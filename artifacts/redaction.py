"""Keeps credentials out of what is printed or stored."""

import re


def without_credentials(text: str) -> str:
    """Removes the user and password from each URL in the text."""
    return re.sub(r"://[^/\s]*@", "://", text)
