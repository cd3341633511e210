"""The rules for verl's SFT trainers: `sft_trainer`, and the earlier `fsdp_sft_trainer`."""

from reprise.flows.importing import rules, verl
from reprise.flows.importing.layout_rules import put_data_parallel, put_evaluators
from reprise.flows.importing.translation import Translation, Untranslatable
from reprise.flows.importing.verl import put_schedule as put_schedule


def put_engines(job: Translation) -> None:
    with job.rule("train.backend"):
        if (name := job.required("trainer").lower()) in verl.TRAINERS:
            job.put("train.backend", verl.TRAINERS[name])
        else:
            job.put("train.backend", "megatron" if name.startswith("m") else "fsdp")
            job.mark("trainer", "unmapped", "Reprise has no such trainer, and uses the most similar one")
    verl.note_unread_config(job)


def put_data(job: Translation) -> None:
    sources = verl.put_sources(job, "data.train", "data", "rows")
    files = [job.launch.flags.get(flag) for flag in ("data.train_files", "data.val_files")]
    if files[0] and files[0] == files[1]:
        job.mark("validation_data", "unmapped", "these are the training rows, which cannot choose a checkpoint")
    elif _validates(job):
        sources += verl.put_sources(job, "validation.sets", "validation_data", "validation_rows")
        job.notes.append("verl only reports on `data.val_files`. Reprise exports the checkpoint that is best on them.")
        with job.rule():
            job.put("validation.every", _interval(job, "validate_every"))
    else:
        job.mark("validation_data", "dropped", "it names no file")
        job.mark("validate_every", "dropped", "there is no validation set")
    for source in sources:
        with job.rule(f"{source}.prompt_column"):
            _put_columns(job, source)
    with job.rule():
        rules.require_usual_column(job, "tools_column", "tools")
    verl.put_template_options(job)
    with job.rule("data.max_prompt_tokens", "data.max_response_tokens"):
        # verl limits their sum. With that limit on each, every row that it takes is taken.
        job.put("data.max_prompt_tokens", job.count("tokens"))
        job.put("data.max_response_tokens", job.count("tokens"))
    with job.rule("data.too_long"):
        job.put("data.too_long", "drop" if (cuts := job.text("truncation") != "error") else "refuse")
        if cuts:
            job.mark("truncation", "unmapped", "Reprise drops long rows, and never cuts them")
    with job.rule():
        if job.text("own_dataset"):
            job.problems.append("The script reads its rows with a class of its own. See `reprise data check --show`.")
            job.mark("own_dataset", "unmapped", "it names code that is written for that project")


def _validates(job: Translation) -> bool:
    try:
        return bool(job.text("validation_data"))
    except Untranslatable:  # the rule that reads the files will say why
        return True


def _interval(job: Translation, name: str) -> int | None:
    if job.text(name) == "after_each_epoch":
        raise Untranslatable(name, "Reprise counts this in steps")
    return job.positive(name)


def _put_columns(job: Translation, source: str) -> None:
    if job.is_on("conversations"):
        return job.put(f"{source}.prompt_column", job.required("messages_column"))
    for role, key in (("prompt", "prompt_column"), ("response", "answer_column")):
        inner = [each for each in job.items(f"{role}_keys") if each.lower() not in ("null", "none")]
        job.put(f"{source}.{key}", ".".join([*job.items(f"{role}_column")[:1], *inner]))
    return None


def put_batches(job: Translation) -> None:
    with job.rule("train.batch_size"):
        job.put("train.batch_size", job.count("batch"))
    with job.rule():
        job.put("train.save_every", _interval(job, "save_every"))
    rules.put_length(job)


def put_algorithm(job: Translation) -> None:
    job.draft.put("algorithm.name", "sft")
    verl.put_trained_parts(job)


def put_roles(job: Translation) -> None:
    with job.rule("train.parallel.data"):
        put_data_parallel(job, job.count("nodes") * job.count("ranks_per_node"))
    with job.rule():
        put_evaluators(job, job.count("nodes") * job.count("ranks_per_node"), job.count("nodes"))
