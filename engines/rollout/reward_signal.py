"""Notices a run in which no group has ever had a signal: all responses to each prompt got the same reward."""

from statistics import fmean

from reprise.artifacts.errors import EngineError
from reprise.engines.rl.methods import Method
from reprise.engines.rollout.groups import Group, rewarded

_SAMPLES_SHOWN = 3


class NoSignalError(EngineError):
    def __init__(self, message: str, all_are_right: bool) -> None:
        super().__init__(message)
        self.all_are_right = all_are_right


class SignalMonitor:
    def __init__(self, method: Method, most_groups: int, has_signal: bool) -> None:
        self.has_signal = has_signal or not method.learns_from_rewards_alone
        self._compares_groups = method.advantage == "batch_standardised"
        self._most_groups = most_groups
        self._groups = 0
        self._shown: list[str] = []
        self._outcomes: list[tuple[float, bool, bool]] = []

    def note(self, group: Group) -> None:
        if self.has_signal or not (samples := rewarded(group.responses)):
            return
        earlier = [reward for reward, *_ in self._outcomes[:1]] if self._compares_groups else []
        self.has_signal = len({*earlier, *(each.reward for each in samples)}) > 1
        self._groups += 1
        self._shown = [*self._shown, group.example][:_SAMPLES_SHOWN]
        self._outcomes += [(each.reward or 0.0, each.right, each.cut_off) for each in samples]

    def require_signal(self, *, run_is_over: bool = False) -> None:
        if self.has_signal or self._groups < (1 if run_is_over else self._most_groups):
            return
        reward, right, cut_off = map(fmean, zip(*self._outcomes, strict=True))
        lines = [
            f"There is no signal to learn from: in each of {self._groups} groups, every response got the same reward "
            f"({reward:.2g} on average), so there was no gradient. Nothing is registered. Some of the responses:",
            *(f"  {each}" for each in self._shown),
            "What to try:",
            *(f"  - {each}" for each in _advice(right, cut_off)),
        ]
        raise NoSignalError("\n".join(lines), all_are_right=right == 1)


def _advice(right: float, cut_off: float) -> list[str]:
    if right == 1:
        return ["Every response is right already. Use harder prompts, or check that the reward refuses a wrong one."]
    more_room = (
        [f"{cut_off:.0%} of the responses are cut off. Raise `rollout.max_new_tokens`."] if cut_off > 0.5 else []
    )
    return [
        *more_room,
        "Show the model the task first: set algorithm.name=sft, or put an `sft` phase before this one.",
        "Say in `data.system_prompt` what form the answer should have, with the labels if there are any.",
        "If a response above is right, the reward misreads it. Try another with `reprise grade`.",
        "If successes are only rare, raise `rollout.samples` or `alarms.no_signal_steps`.",
    ]
