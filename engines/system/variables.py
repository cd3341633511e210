"""Keeps what the recipe's `pool.environment` has set, where a process adds variables of its own."""

import os
from collections.abc import Mapping

FIXED_NAMES = "REPRISE_FIXED_VARIABLES"


def unless_fixed(variables: Mapping[str, str]) -> dict[str, str]:
    fixed = os.environ.get(FIXED_NAMES, "").split()
    return {name: value for name, value in variables.items() if name not in fixed}
