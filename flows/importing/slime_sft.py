"""The rules for slime's SFT scripts, which have `--loss-type sft_loss`."""

from reprise.flows.importing import rules, slime
from reprise.flows.importing.layout_rules import put_data_parallel, put_evaluators
from reprise.flows.importing.slime import put_engines as put_engines
from reprise.flows.importing.translation import Translation, Untranslatable

_TOKENS = 4096


def put_data(job: Translation) -> None:
    slime.put_train_data(job)
    with job.rule("data.train.prompt_column"):
        job.put("data.train.prompt_column", job.text("prompt_column"))
    with job.rule():
        rules.require_usual_column(job, "tools_column", "tools")
    with job.rule("data.max_prompt_tokens", "data.max_response_tokens"):
        limit = job.count("prompt_tokens") if job.text("prompt_tokens") else None
        for key in ("data.max_prompt_tokens", "data.max_response_tokens"):
            job.put(key, limit)
            if not limit:
                job.draft.put(key, _TOKENS, "The script has no limit. Raise it as needed")
                job.draft.put("data.too_long", "refuse")
    if job.given("eval_data"):
        for source in slime.put_eval_paths(job):
            with job.rule(f"{source}.prompt_column"):
                job.put(f"{source}.prompt_column", job.text("eval_prompt_column"))
            with job.rule(f"{source}.answer_column"):
                job.put(f"{source}.answer_column", job.text("eval_answer_column"))
    job.mark("chat", "dropped", "Reprise does this anyway")
    job.mark("loss_mask", "dropped", "Reprise finds the assistant's tokens from the model's chat template")
    for name in ("no_advantages", "no_generators"):
        job.mark(name, "dropped", "`sft` does this anyway")


def put_batches(job: Translation) -> None:
    """A step of SFT is one update, where a rollout of slime's may hold several."""
    with job.rule("train.batch_size"):
        if job.positive("responses_per_update"):
            job.put("train.batch_size", job.count("responses_per_update"))
        else:
            job.put("train.batch_size", job.count("prompts") // (job.positive("updates") or 1))
        job.consider("prompts")
    for name, key in (("steps", "train.steps"), ("save_every", "train.save_every")):
        with job.rule(key):
            job.put(key, job.count(name) * _updates(job) if job.text(name) else None)
    rules.put_epochs(job)


def _updates(job: Translation) -> int:
    size = int(job.setting("train.batch_size"))
    if (rows := job.positive("prompts") or size) % size:
        raise Untranslatable("responses_per_update", f"it does not divide a rollout's {rows} rows")
    return rows // size


def put_algorithm(job: Translation) -> None:
    with job.rule("algorithm.name"):
        job.consider("loss_type", "own_rollout")
        job.put("algorithm.name", "sft")
    job.mark("per_token", "dropped", "`sft` does this anyway")
    if not job.given("per_token"):
        job.notes.append("The script gives each row the same weight in the loss. Reprise gives it to each token.")
    slime.note_dropout(job)


def put_schedule(job: Translation) -> None:
    slime.put_schedule(job, steps_are_updates=True)


def put_roles(job: Translation) -> None:
    with job.rule("train.parallel.data"):
        put_data_parallel(job, slime.devices_of(job, "actor"))
    with job.rule():
        ranks = slime.devices_of(job, "actor")
        nodes = -(-ranks // job.count("node_size")) if job.given("resources") else job.count("nodes")
        put_evaluators(job, ranks, nodes)
