"""The error with which a built-in reward gives a response no score."""


class GradingError(Exception):
    """Its message becomes the grade's error, and no traceback is printed."""
