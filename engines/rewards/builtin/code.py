"""The `code` reward: a response's Python program, run against the row's tests in a sandbox."""

from typing import Any

from reprise.artifacts.data.parsing.code_tests import tests_in
from reprise.artifacts.data.parsing.columns import BrokenRow
from reprise.artifacts.data.parsing.unit_tests import imported_packages, with_a_body
from reprise.artifacts.errors import InputError
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.recipe.sections.reward import Part
from reprise.engines.rewards.base import BaseReward, RewardResult, Submission, verdict
from reprise.engines.rewards.code.bubblewrap import OTHER_SANDBOX, Bubblewrap
from reprise.engines.rewards.code.program import readings
from reprise.engines.rewards.code.protocol import Trial, wall_seconds
from reprise.engines.rewards.code.sandbox_fusion import SandboxFusion
from reprise.engines.rewards.errors import GradingError

_PROBE = Submission("import fractions\ndef f(): return 1", '{"function": "f", "calls": [[[], [1]]]}')
# The starter code of problems from LeetCode uses List and Optional without importing them.
_FOR_STARTER_CODE = "from typing import *"


class CodeReward(BaseReward):
    """1 if the response's Python code passes all of the row's tests, in a sandbox."""

    needs_gold = "tests"

    def __init__(self, options: Part) -> None:
        super().__init__(options)
        self.fills_a_core = not options.url

    def load(self) -> None:
        """Raises InputError unless a right program passes in the sandbox."""
        url = self.options.url
        self._sandbox = SandboxFusion(self.options) if url else Bubblewrap(self.options.libraries)
        try:
            works = self._sandbox.passes(self._trial(_PROBE))
        except (GradingError, OSError) as error:
            remedy = f"Bubblewrap needs user namespaces, which many containers forbid: allow them. {OTHER_SANDBOX}"
            raise InputError(
                f"The `code` reward has no working sandbox. {str(error).rstrip('. ')}. "
                + ("Start the SandboxFusion server, or fix `url`." if url else remedy)
            ) from None
        if not works:
            raise InputError("Not even the shortest program passes. Raise `program_seconds` or `program_memory_mib`.")

    def __call__(self, submission: Submission) -> RewardResult:
        trial = self._trial(submission)
        if not (programs := trial.settings["readings"]):
            return verdict(False)
        return verdict(self._sandbox.passes(trial), f"program {digest_of(programs[0].strip())[:12]}")

    def accepts(self, answer: str) -> bool:
        """Raises InputError for tests that import a package which the sandbox lacks, since no row is at fault then."""
        try:
            tests = _tests_of(answer)
        except GradingError:
            return False
        if not (self.options.url or self.options.libraries):
            for code in (tests.get("script", ""), with_a_body(tests.get("starter", ""))):
                for package in sorted(imported_packages(code)):
                    raise InputError(
                        f"The data's tests import `{package}`, and the sandbox has only Python's standard library. "
                        "Install the package with `pip install --target FOLDER`, and set `reward.libraries` to FOLDER."
                    )
        return True

    def _trial(self, submission: Submission) -> Trial:
        tests = _tests_of(submission.answer)
        starter, pairs = tests.pop("starter", ""), tests.get("pairs", [])
        names = [tests["function"]] if "function" in tests else tests.get("names", [])
        settings = {
            "seconds": self.options.program_seconds,
            "wall_seconds": wall_seconds(self.options.program_seconds),
            "memory": self.options.program_memory_mib << 20,
            "preamble": _FOR_STARTER_CODE if "function" in tests else with_a_body(starter),
            "readings": readings(submission.response, names, starter, submission.cut_off),
            "pairs": len(pairs),
        }
        return Trial(settings, [side for pair in pairs for side in pair] or [tests])


def _tests_of(answer: str) -> dict[str, Any]:
    try:
        return dict(tests_in({"answer": answer}, "answer", is_named=True))
    except BrokenRow as problem:
        raise GradingError(f"The row cannot be graded: {problem}.") from None
