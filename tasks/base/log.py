"""Progress lines: to the flow run's log in Prefect, and to whoever listens to the `reprise` logger."""

import logging

from prefect import get_run_logger

from reprise.artifacts.redaction import without_secrets


def log_info(stage: str, message: str, level: int = logging.INFO) -> None:
    message = without_secrets(message)
    get_run_logger().log(level, "%s: %s", stage, message)
    logger = logging.getLogger("reprise")
    if logger.handlers:
        logger.log(level, "%-9s %s%s", stage, "warning: " if level >= logging.WARNING else "", message)


def log_warning(stage: str, message: str) -> None:
    log_info(stage, message, logging.WARNING)
