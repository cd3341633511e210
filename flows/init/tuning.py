"""The rules of thumb of `reprise init`: its models, learning rates, epochs and set sizes. "Host" means the CPU."""

import math

from reprise.engines.models.architecture import ModelConfig

HOST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE_MODELS = ("Qwen/Qwen3-8B", "Qwen/Qwen3-4B", "Qwen/Qwen3-1.7B", "Qwen/Qwen3-0.6B")
"""The first that fits is taken."""

MOST_LABELS_IN_A_PROMPT = 80
RL_PROMPTS, RL_SAMPLES = 8, 8
HOST_MINUTES = 20
"""The time budget of a phase on a CPU."""
FEWEST_ROWS, FEWEST_ROWS_TO_VALIDATE = 10, 100
MOST_EVAL_ROWS = 500
LEAST_RESPONSE_LIMIT = 512

_HIDDEN, _LAYERS, _TOKENS_PER_MINUTE = 576, 30, 24_000  # SmolLM2-135M's, on two cores


def sft_rate(hidden: int, has_adapters: bool = False) -> float:
    """2e-4 for SmolLM2-135M, where more was no better. It falls to the usual 2e-5 at a hidden size of 2,560."""
    whole = _rounded(2e-4 * min(1, _HIDDEN / hidden) ** 1.5, figures=1)
    return max(2e-4, 2 * whole) if has_adapters else whole


def rl_rate(hidden: int) -> float:
    return _rounded(max(1e-6, sft_rate(hidden) / 10), figures=1)


def batch_size(rows: int) -> int:
    return min(16, rows)


def epochs(rows: int) -> int:
    return next(count for most, count in ((200, 8), (600, 5), (1_200, 3), (30_000, 2), (math.inf, 1)) if rows <= most)


def warmup_steps(steps: int) -> int:
    return min(steps // 5, max(10, min(steps // 50, 100)))


def rl_steps(on_host: bool) -> int:
    return 50 if on_host else 200


def host_minutes(tokens: float, model: ModelConfig) -> float:
    """Roughly how long SFT on so many tokens takes on a CPU."""
    return tokens / _TOKENS_PER_MINUTE * (model.hidden / _HIDDEN) ** 2 * model.layers / _LAYERS


def eval_share(rows: int) -> float:
    """Fewer than a hundred rows seldom show a gain."""
    return _rounded(min(0.25, min(max(0.1 * rows, 100), MOST_EVAL_ROWS) / rows), figures=2)


def validation_share(rows: int) -> float:
    return _rounded(min(0.1, most_validation_rows(generates=False) / rows), figures=2)


def most_validation_rows(generates: bool) -> int:
    """RL scores them by generating, which is far slower than a loss."""
    return 100 if generates else 300


def room_for(tokens: int) -> int:
    """A token limit with some headroom, for data whose longest text has so many tokens."""
    step = 8 if tokens < 64 else 64
    return step * math.ceil((1.5 * tokens + 8) / step)


def reasoning_tokens(on_host: bool, thinks: bool) -> int:
    """Enough for the starting model to finish a problem, so that a gain does not come from mere brevity."""
    return 4096 if thinks else 384 if on_host else 2048


def _rounded(number: float, figures: int) -> float:
    return float(f"{number:.{figures - 1}e}")
