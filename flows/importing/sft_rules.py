"""What every recipe for SFT needs, whichever project its script is for."""

from reprise.flows.importing.translation import Translation

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 500
_MOST_NEW_TOKENS = 2048


def put_evaluation(job: Translation) -> None:
    """These scripts neither generate nor grade, but a run ends with a verdict."""
    draft = job.draft
    if not any(key.startswith("reward.") for key in draft.values):
        draft.put("reward.name", "f1", "Words shared with the row's reply. `math`, `label` or `json` may suit better")
    longest = int(draft.values.get("data.max_response_tokens", _MOST_NEW_TOKENS))
    draft.put("rollout.max_new_tokens", min(longest, _MOST_NEW_TOKENS), "Of a response in evaluation")
    source = "data.train.0" if "data.train.0.path" in draft.values else "data.train"
    if "eval.sets.0.path" not in draft.values and "eval.sets.0.path" not in draft.open:
        if reason := draft.open.get(f"{source}.path"):
            return draft.leave_open("eval.sets.0.path", reason)
        draft.put("eval.sets.0.path", draft.values[f"{source}.path"])
        draft.put("eval.sets.0.share", _HELD_OUT_SHARE, "Never trained on")
        draft.put("eval.sets.0.limit", _MOST_HELD_OUT)
        job.notes.append(
            f"A run ends with a verdict, so {_HELD_OUT_SHARE:.0%} of the training rows are held out for it. "
            "For a set of your own, import again with eval.sets.0.path=FILE."
        )
    for column in ("prompt_column", "answer_column"):
        if (name := draft.values.get(f"{source}.{column}")) and f"eval.sets.0.{column}" not in draft.values:
            draft.put(f"eval.sets.0.{column}", name)
    return None


def put_evaluators(job: Translation, ranks: int, nodes: int) -> None:
    """The generators have the trainer's devices once it has finished."""
    size = int(job.draft.values.get("rollout.tensor") or job.setting("train.parallel.tensor"))
    job.put("rollout.tensor", size)
    job.put("rollout.replicas", max(1, ranks // size))
    job.put("pool.nodes", nodes)
    if nodes > 1:
        job.notes.append(f"The job takes {nodes} nodes. Name their cluster in the site's file, by `pool.kind`.")
