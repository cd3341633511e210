"""How often the gate errs in a year of weekly runs that start from the champion. Each line is JSON.

A model gets a problem right if its skill, with noise of its own, is above the problem's difficulty. Its true accuracy
is thus known. The sets stay the same all year, and every setting of the gate has its default.
"""

import argparse
import json
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.stats import norm

from reprise.artifacts.formats.problems import Problem, ScoredResponse
from reprise.artifacts.recipe.sections.evaluation import HarnessTask, Promote
from reprise.engines.evaluation.gate import Bounds, judge

WEEKS = 52
BOUNDS = Bounds(Promote().min_gain, Promote().gain_to_show, {"guard": HarnessTask(task="any").max_drop})
NOISE = 0.05
"""Its share of the variance, at which two equal models with 50% differ on one problem in ten."""
_RIGHT, _WRONG, _CUT_OFF = [ScoredResponse(1.0)], [ScoredResponse(0.0)], [ScoredResponse(0.0, cut_off=True)]


class Truth(NamedTuple):
    target: float = 0.0
    guard: float = 0.0
    cut_off: float = 0.0


def _now_and_then(change: Truth) -> Callable[[int], Truth]:
    return lambda week: change if week % 10 == 0 else Truth()


START = Truth(0.3, 0.8)
CHANGES: dict[str, Callable[[int], Truth]] = {
    "equal": lambda _: Truth(),
    "worse by 0.5": lambda _: Truth(-0.005),
    "briefer": lambda _: Truth(cut_off=-1),
    "better by 5, guard worse by 1.5": lambda _: Truth(0.05, -0.015),
    **{f"better by {points}": _now_and_then(Truth(points / 100)) for points in (2, 5, 10)},
}


class Model(NamedTuple):
    truth: Truth
    responses: dict[str, list[Problem]]


def year(name: str, rows: int, random: np.random.Generator) -> Counter[str]:
    difficulties = {each: random.normal(0, (1 - NOISE) ** 0.5, rows) for each in ("target", "guard")}

    def model(truth: Truth) -> Model:
        responses = {}
        for each, difficulty in difficulties.items():
            rights = difficulty + random.normal(0, NOISE**0.5, rows) < norm.ppf(getattr(truth, each))
            cuts = random.random(rows) < truth.cut_off * (each == "target")
            responses[each] = [_CUT_OFF if c else _RIGHT if r else _WRONG for r, c in zip(rights, cuts, strict=True)]
        return Model(truth, responses)

    champion = model(START._replace(cut_off=0.4 * (name == "briefer")))
    references, counts = [champion], Counter[str]()  # the base model, and then the first champion too
    for week in range(1, WEEKS + 1):
        candidate = model(Truth(*np.clip(np.add(champion.truth, CHANGES[name](week)), 0, 0.99)))
        rivals = [("target", champion), *(("guard", each) for each in (champion, *references))]
        promoted = all(judge(on, "", it.responses[on], candidate.responses[on], BOUNDS).passed for on, it in rivals)
        is_within = START.guard - candidate.truth.guard <= BOUNDS.max_drops["guard"]
        if is_within and candidate.truth.target > champion.truth.target:
            counts.update(good=1, missed=not promoted)
        else:
            counts.update(bad=1, wrong=promoted)
        if promoted:
            champion, references = candidate, [*references, candidate][:2]
    counts["years_with_a_wrong"] = counts["wrong"] > 0
    counts["target"], counts["guard"] = (round(1e4 * each) for each in champion.truth[:2])
    return counts


def simulate(name: str, rows: int, years: int, seed: int) -> dict[str, float | None]:
    random, total = np.random.default_rng(seed), Counter[str]()
    for _ in range(years):
        total.update(year(name, rows, random))
    return {
        "wrong_promotions": round(total["wrong"] / total["bad"], 4),
        "years_with_one": total["years_with_a_wrong"] / years,
        "missed_gains": round(total["missed"] / total["good"], 3) if total["good"] else None,
        **{f"final_{each}": round(total[each] / years / 1e4, 3) for each in ("target", "guard")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500, help="of each set")
    parser.add_argument("--years", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for name in CHANGES:
        rates = simulate(name, arguments.rows, arguments.years, arguments.seed)
        print(json.dumps({"models": name, **rates}), flush=True)


if __name__ == "__main__":
    main()
