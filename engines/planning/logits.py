"""What a rank holds while it turns a row's last states into log-probabilities, and back into a gradient."""

from reprise.engines.planning.footprint import FLOAT, Moment
from reprise.engines.planning.job import Job
from reprise.engines.trainers.base import LOGITS_PER_CHUNK


def scoring(job: Job, scored: float, vocabulary: int, gradient: float, backward: bool) -> list[Moment]:
    """As `trainers/logprobs.py` does it. `gradient` is the bytes of the output layer's, if that is trained."""
    rows = max(1, LOGITS_PER_CHUNK // vocabulary)
    chunk, has_several = min(scored, rows) * vocabulary, scored > rows
    # The product, its shifted copy and the exponentials. Earlier chunks are computed again beside the gradient.
    forward: Moment = {"logits": chunk * (job.width + 2 * FLOAT), "buffers": gradient * has_several}
    if not backward:
        return [forward]
    return [
        forward,
        {"logits": chunk * FLOAT * (3 if job.recipe.algorithm.entropy_bonus else 2), "buffers": gradient * has_several},
        {"logits": chunk * job.width, "buffers": gradient * (1 + has_several)},
        # The sum of two chunks' gradients is a third tensor.
        {"buffers": 3 * gradient * has_several},
    ]


def scoring_at_once(job: Job, tokens: int, scored: float, vocabulary: int) -> list[Moment]:
    """A model whose rows are not packed gives the logits of every token, and the scored ones are copied out."""
    return [{"logits": vocabulary * (tokens * job.width + scored * (job.width + 2 * FLOAT))}]
