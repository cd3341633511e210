"""A recipe's own loss and advantage: frozen with the stage, and tried before any device is taken."""

import json
import os
from dataclasses import asdict
from pathlib import Path

from reprise.artifacts.errors import InputError
from reprise.artifacts.outputs import Environment
from reprise.artifacts.recipe.schema import Algorithm, Rollout
from reprise.artifacts.user_code import UserFunction
from reprise.engines.processes import last_line, run_to_end
from reprise.engines.rl.methods import Method


def user_functions(method: Method) -> dict[str, UserFunction]:
    return {key: UserFunction.parse(reference) for key, reference in method.user_functions.items()}


def require_working(
    algorithm: Algorithm, rollout: Rollout, environment: Environment, code: Path, log: Path, seconds: int
) -> None:
    arguments = [json.dumps(asdict(Method.of(algorithm, rollout))), str(rollout.prompts), str(rollout.samples)]
    command = [str(environment.python), "-m", "reprise.engines.rl.trial", *arguments]
    if run_to_end(command, log, {**os.environ, "PYTHONPATH": str(code)}, seconds):
        raise InputError(last_line(log), log)
