"""A set's scores as the terminal, Prefect, the report and MLflow show them."""

from reprise.artifacts.outputs import Confusion, FinishedGain, LabelScore, Measures, PhaseScore, SetScore


def is_f1(score: SetScore) -> bool:
    """Its `accuracy` is then the mean F1."""
    return score.metric == "f1"


def score_rows(score: SetScore) -> list[dict[str, str]]:
    """One for each measure. They have `before` and `gain` only if there is a starting model to compare with."""
    rows = []
    title = "F1" if is_f1(score) else "accuracy" if score.samples == 1 else f"avg@{score.samples}"
    before = _figures(score.starting_model, title) if score.starting_model else None
    for measure, figure in _figures(score, title).items():
        earlier = {"before": before.get(measure, "")} if before else {}
        rows.append({"set": f"{score.name}, {score.rows} rows", "measure": measure, **earlier, "score": figure})
    if score.baseline is not None:
        gain = _gain(score.accuracy - score.baseline, score)
        rows = [row | {"gain": "" if number else gain} for number, row in enumerate(rows)]
    if part := score.both_finished:
        gain = _gain(part.gain, part)
        rows.append(rows[0] | {"measure": "both finished", "before": "", "score": f"{part.share:.1%}", "gain": gain})
    return rows


def phase_row(score: PhaseScore) -> dict[str, str]:
    return {
        "phase": score.phase,
        "set": score.set,
        "before": f"{score.before:.1%}",
        "after": f"{score.accuracy:.1%}",
        "paired gain": _gain(score.accuracy - score.before, score),
        "cut off": f"{score.cut_off:.1%}",
    }


def label_row(score: LabelScore, is_compared: bool) -> dict[str, str]:
    before = {"before": "" if score.baseline is None else f"{score.baseline:.1%}"} if is_compared else {}
    after = {"after" if is_compared else "accuracy": f"{score.accuracy:.1%}"}
    return {"label": score.label, "rows": str(score.rows), **before, **after}


def confusion_row(confusion: Confusion) -> dict[str, str]:
    taken_for = confusion.taken_for or "(no label, or several)"
    return {"label": confusion.label, "taken for": taken_for, "responses": str(confusion.responses)}


def _gain(gain: float, interval: SetScore | PhaseScore | FinishedGain) -> str:
    return f"{gain:+.1%} ({interval.low:+.1%} to {interval.high:+.1%})"


def _figures(measures: Measures, title: str) -> dict[str, str]:
    accuracy = f"{measures.accuracy:.1%} ({measures.accuracy_low:.1%} to {measures.accuracy_high:.1%})"
    shares = {f"pass@{k}": share for k, share in measures.pass_at.items()}
    others = {**shares, "majority": measures.majority, "cut off": measures.cut_off}
    return {
        title: accuracy,
        **{name: f"{share:.1%}" for name, share in others.items() if share is not None},
    }


def score_metrics(score: SetScore) -> dict[str, float]:
    """MLflow allows no @ in a name."""
    values = _numbers(score) | score.model_dump(include={"rows", "baseline", "low", "high"}, exclude_none=True)
    if score.starting_model:
        values |= {f"starting_model/{name}": value for name, value in _numbers(score.starting_model).items()}
    if score.both_finished:
        values |= {f"both_finished/{name}": value for name, value in score.both_finished}
    if is_f1(score):
        values = {name.replace("accuracy", "f1"): value for name, value in values.items()}
    return {f"{score.name}/{name}": value for name, value in values.items()}


def _numbers(measures: Measures) -> dict[str, float]:
    plain = measures.model_dump(include=set(Measures.model_fields) - {"pass_at"}, exclude_none=True)
    return plain | {f"pass_at_{k}": share for k, share in measures.pass_at.items()}
