"""Checks that weights arrived: their receiver must give a fixed text, the probe, the trainer's log-probabilities."""

from collections.abc import Sequence

from reprise.artifacts.data.tokens.prompts import Prompt
from reprise.artifacts.errors import EngineError
from reprise.artifacts.formats.checkpoints import Probe
from reprise.artifacts.recipe.schema import Precision

_PROBE_TOKENS = 64
# For the mean difference in log-probability. Two correct implementations differ by rounding alone.
TOLERANCES: dict[Precision, float] = {"float32": 1e-3, "bfloat16": 0.2}


def probe_tokens(prompts: Sequence[Prompt]) -> list[int]:
    return max((prompt.token_ids for prompt in prompts), key=len)[-_PROBE_TOKENS:]


def require_agreement(probe: Probe, logprobs: Sequence[float], precision: Precision, receiver: str) -> float:
    differences = [abs(ours - theirs) for ours, theirs in zip(probe.logprobs, logprobs, strict=True)]
    error = sum(differences) / len(differences)
    if not error <= TOLERANCES[precision]:  # NaN fails too
        raise EngineError(
            f"{receiver} does not hold the trainer's weights: their log-probabilities differ by {error:.2g} "
            f"on average, and {TOLERANCES[precision]:g} is the most that {precision} explains."
        )
    return error
