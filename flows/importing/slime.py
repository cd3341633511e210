"""The rules for the RL scripts of slime, Relax and vime. tables/slime.yaml has the flags and their defaults."""

from reprise.flows.importing import rules
from reprise.flows.importing.layout_rules import is_megatron, put_data_parallel, put_replicas
from reprise.flows.importing.translation import Translation, Untranslatable

_REWARDS = {"math": "math", "dapo": "math", "deepscaler": "math", "gpqa": "multiple_choice"}
_ALGORITHMS = {"grpo": "grpo", "gspo": "gspo", "cispo": "cispo", "reinforce_plus_plus": "reinforce_pp"}
_FOLDERS = ("hf-checkpoint", "ref-load", "load", "save")
_PROMPT_TOKENS = 2048


def put_engines(job: Translation) -> None:
    with job.rule("train.backend"):
        job.put("train.backend", job.choice("trainer", {"megatron": "megatron", "fsdp": "fsdp"}))
    if (signs := job.given("other_architecture")) and is_megatron(job):
        job.problems.append(
            f"--{signs[0]} shows an architecture that Reprise's Megatron does not train. Import again with "
            "train.backend=fsdp train.parallel.tensor=1 train.parallel.pipeline=1."
        )
    words = [*job.launch.flags, *job.launch.flags.get("rollout-function-path", [])]
    job.draft.put("rollout.backend", "vllm" if any(each.startswith(("vllm-", "vime.")) for each in words) else "sglang")
    job.mark("start", "dropped", "Reprise starts from `model.path`, which needs no conversion")
    folders = {flag: "".join(job.launch.flags.get(flag, [])).rstrip("/") for flag in _FOLDERS}
    model = folders["hf-checkpoint"]
    for flag in ("ref-load", "load"):
        if folders[flag] not in ("", model, f"{model}_torch_dist", folders["save"]):
            job.notes.append(f"The script starts from --{flag}. If that has other weights, set `model.path` to them.")


def put_data(job: Translation) -> None:
    put_train_data(job)
    _put_columns(job, "data.train", "")
    with job.rule("data.system_prompt"):
        job.put("data.system_prompt", job.text("system_prompt"))
    with job.rule("data.max_prompt_tokens"):
        if job.text("prompt_tokens"):
            job.put("data.max_prompt_tokens", job.count("prompt_tokens"))
        else:
            job.draft.put("data.max_prompt_tokens", _PROMPT_TOKENS, "The script has no limit. Raise it as needed")
            job.draft.put("data.too_long", "refuse")
    with job.rule("rollout.max_new_tokens"):
        job.put("rollout.max_new_tokens", job.count("response_tokens"))
    with job.rule("rollout.stop"):
        job.put("rollout.stop", job.values("stop") or None)
    sources = put_eval_paths(job)
    for source in sources if job.given("eval_data") else ():
        _put_columns(job, source, "eval_")
        with job.rule(f"{source}.temperature"):
            rules.put_sampling(job, source, job.number("eval_temperature"))
    with job.rule("reward.name"):
        if job.given("own_reward"):
            raise Untranslatable("own_reward", "rewrite it to take `response` and `answer`, and give file.py:function")
        rules.put_reward(job, job.choice("reward", _REWARDS), f"the script's `{job.text('reward')}`")
    with job.rule(rules.agent_key(job)):
        if job.given("own_episode"):
            raise Untranslatable("own_episode", rules.AS_AN_AGENT)
    with job.rule(rules.agent_key(job)):
        if job.text("own_rollout") and not _has_unbounded_staleness(job):
            raise Untranslatable("own_rollout", rules.AS_AN_AGENT)


def put_train_data(job: Translation) -> None:
    with job.rule("data.train.path"):
        job.put("data.train.path", _data_path(job, "data", job.required("data")))
    with job.rule("data.template_options"):
        rules.put_template_options(job, job.mapping("chat_options"))


def put_eval_paths(job: Translation) -> list[str]:
    """Returns the sets' keys."""
    sets = 1
    with job.rule("eval.sets.0.path"):
        if not (words := job.values("eval_data")):
            raise Untranslatable("", "Reprise needs a held-out set, and the script has no --eval-prompt-data")
        pairs = list(zip(words[::2], words[1::2], strict=False)) or [("aime", words[0])]
        for index, (name, path) in enumerate(pairs):
            job.put(f"eval.sets.{index}.path", _data_path(job, "eval_data", path))
            job.put(f"eval.sets.{index}.name", name)
        sets = len(pairs)
    return [f"eval.sets.{index}" for index in range(sets)]


def _data_path(job: Translation, name: str, path: str) -> str:
    if "@[" in path or path.startswith("["):
        raise Untranslatable(name, "it is a slice or a list of files. Use `limit`, or a list of sources")
    return rules.anchored(job, path)


def _put_columns(job: Translation, source: str, prefix: str) -> None:
    for column in ("prompt_column", "answer_column"):
        with job.rule(f"{source}.{column}"):
            job.put(f"{source}.{column}", job.text(prefix + column))
    with job.rule(f"{source}.templated"):
        job.put(f"{source}.templated", not job.is_on("chat"))
    with job.rule(f"{source}.image_column"):
        if (media := job.mapping("media_columns")).keys() - {"image"}:
            raise Untranslatable("media_columns", "Reprise takes images, but no audio or video")
        job.put(f"{source}.image_column", media.get("image"))


def _has_unbounded_staleness(job: Translation) -> bool:
    return (job.text("own_rollout") or "").endswith(".generate_rollout_fully_async")


def put_batches(job: Translation) -> None:
    with job.rule("rollout.prompts"):
        if job.given("prompts") or not job.given("responses_per_update"):
            job.put("rollout.prompts", job.count("prompts"))
        else:
            job.put("rollout.prompts", job.count("responses_per_update") // job.count("rollout.samples"))
    with job.rule("train.updates_per_step"):
        size = job.positive("responses_per_update")
        if job.text("updates") or not size:
            job.put("train.updates_per_step", job.count("updates"))
        elif (responses := int(job.setting("rollout.prompts")) * int(job.setting("rollout.samples"))) % size:
            raise Untranslatable("responses_per_update", f"it does not divide a step's {responses} responses")
        else:
            job.put("train.updates_per_step", responses // size)
    with job.rule("train.save_every"):
        job.put("train.save_every", job.positive("save_every"))
    rules.put_length(job)


def put_algorithm(job: Translation) -> None:
    with job.rule("algorithm.name"):
        job.consider("loss_type")
        job.put("algorithm.name", job.choice("estimator", _ALGORITHMS))
    name = job.draft.values.get("algorithm.name")
    with job.rule("algorithm.advantage"):
        if job.given("own_advantage"):
            raise Untranslatable("own_advantage", "rewrite it as docs/how-to/custom-loss.md shows")
        if job.is_on("without_deviation") and name != "reinforce_pp":
            job.put("algorithm.advantage", "centred")
    with job.rule():
        if job.is_on("whiten") and name != "reinforce_pp":
            raise Untranslatable("whiten", "Reprise standardises over the group or over the batch, not both")
    with job.rule("algorithm.clip_high"):
        job.put("algorithm.clip_high", job.number("clip_high"))
    with job.rule("algorithm.dual_clip"):
        job.put("algorithm.dual_clip", job.number("dual_clip") if job.text("dual_clip") and name != "cispo" else None)
    with job.rule("algorithm.loss_average"):
        if job.given("own_average"):
            raise Untranslatable("own_average", "choose `sequence`, `token` or `constant` in place of that function")
        job.put("algorithm.loss_average", "token" if job.is_on("per_token") else "sequence")
    with job.rule("algorithm.kl.coefficient"):
        job.consider("kl_estimator", "kl_loss_weight", "kl_in_loss")
        if job.number("kl_reward_weight") and name == "reinforce_pp":  # its other estimators never apply it
            rules.put_kl(job, "kl_reward_weight", "kl_estimator", "reward")
        elif job.number("kl_loss_weight") * job.is_on("kl_in_loss"):
            rules.put_kl(job, "kl_loss_weight", "kl_estimator", "loss")
    with job.rule("algorithm.correction.mode"):
        job.consider("tis_low", "tis_high")
        if job.is_on("tis"):
            own = job.text("own_tis") or "vanilla_tis_function"
            if not (mode := {"vanilla_tis_function": "truncate", "icepop_function": "mask"}.get(own.split(".")[-1])):
                raise Untranslatable("own_tis", "choose `truncate` or `mask` in place of that function")
            job.put("algorithm.correction.mode", mode)
            job.put("algorithm.correction.low", job.number("tis_low"))
            job.put("algorithm.correction.high", job.number("tis_high"))
        else:
            job.put("algorithm.correction.mode", "in_ratio" if job.is_on("generator_ratio") else "none")
    with job.rule():
        if group_filter := job.text("group_filter"):
            if not group_filter.endswith(".check_reward_nonzero_std"):
                raise Untranslatable("group_filter", "Reprise replaces only groups whose rewards are all equal")
            job.put("algorithm.dynamic_sampling.enabled", True)
    with job.rule("algorithm.teacher.path"):
        if job.is_on("distils"):
            raise Untranslatable("distils", "give the teacher as a Hugging Face model")
    with job.rule():
        job.put("algorithm.teacher.coefficient", job.number("teacher_weight") if job.given("distils") else None)
    for switch, key in (("replay", "train.replay_experts"), ("overlap_gather", "train.overlap_gather")):
        with job.rule(key):
            job.put(key, job.is_on(switch) or None)
    note_dropout(job)


def note_dropout(job: Translation) -> None:
    for name in ("attention_dropout", "hidden_dropout"):
        with job.rule():
            job.mark(name, "dropped", "Reprise has no dropout")
            if job.number(name):
                job.notes.append(f"The script trains with {name.replace('_', ' ')}, which Reprise does not have.")
                raise Untranslatable(name, "Reprise has no dropout")


def put_schedule(job: Translation, steps_are_updates: bool = False) -> None:
    """Megatron counts optimizer updates, while Reprise counts steps, each of which may have several updates."""

    def steps_of(name: str) -> int:
        return -(-job.count(name, least=0) // (1 if steps_are_updates else int(job.setting("train.updates_per_step"))))

    with job.rule("train.optimizer.decay"):
        job.put("train.optimizer.decay", decay := job.choice("decay", rules.DECAYS))
        if job.number("least_rate") and decay != "constant":
            job.put("train.optimizer.min_learning_rate", job.number("least_rate"))
        if job.text("decay_updates") and decay != "constant":
            job.put("train.optimizer.decay_until", steps_of("decay_updates"))
    with job.rule("train.optimizer.warmup_steps"):
        if job.text("warmup_share") and job.text("decay_updates"):
            job.put("train.optimizer.warmup_steps", round(job.number("warmup_share") * steps_of("decay_updates")))
        elif job.text("warmup_share") and job.number("warmup_share"):
            job.put("train.optimizer.warmup_steps", round(rules.share_of_steps(job, "warmup_share")))
        elif job.number("warmup_updates"):
            job.put("train.optimizer.warmup_steps", steps_of("warmup_updates"))


def put_roles(job: Translation) -> None:
    with job.rule("placement.colocate"):
        job.put("placement.colocate", job.is_on("colocate") and not job.is_on("hybrid"))
    with job.rule("rollout.max_staleness"):
        if job.is_on("fully_async") or job.is_on("hybrid"):
            job.put("rollout.max_staleness", job.count("staleness", least=0))
        elif job.launch.program.endswith("train_async.py"):
            job.put("rollout.max_staleness", job.count("sync_interval"))
            if _has_unbounded_staleness(job):
                job.notes.append("The script has no bound on staleness. `rollout.max_staleness` sets one.")
        else:
            job.consider("staleness")
            if job.text("staleness") != "0":
                job.mark("staleness", "unmapped", "the script is not asynchronous, so the recipe has 0")
            job.put("rollout.max_staleness", 0)
    with job.rule():
        job.put("rollout.sync", "disk" if job.text("transport") == "disk" else None)
    with job.rule("train.parallel.data"):
        put_data_parallel(job, devices_of(job, "actor"))
    ref_workers = 0
    with job.rule():
        ref_workers = _put_ref_workers(job)
    with job.rule("rollout.replicas"):
        ranks, shares = devices_of(job, "actor"), job.setting("placement.colocate")
        devices = ranks if shares and not job.given("rollout_devices") else devices_of(job, "rollout")
        per_node = max(job.count("node_size"), 0 if job.given("resources") else job.count("ranks_per_node"))
        put_replicas(job, devices, ranks + ref_workers + devices * (not shares), per_node)


def devices_of(job: Translation, role: str) -> int:
    if not job.given("resources"):
        return job.count("nodes") * job.count("ranks_per_node") if role == "actor" else job.count("rollout_devices")
    match job.mapping("resources").get(role, [1, 0]):
        case [1, int(devices)] if devices > 0 or role not in ("actor", "rollout"):
            return devices
    raise Untranslatable("resources", f"`{role}` is not given as [1, devices]")


def _put_ref_workers(job: Translation) -> int:
    """Places Relax's roles that only compute log-probabilities, if they have work. Returns their devices."""
    if not job.given("resources") or job.draft.values.get("placement.colocate"):
        return 0
    values, taken = job.draft.values, 0
    scores_again = (
        values.get("algorithm.correction.mode") != "in_ratio" and int(job.setting("train.updates_per_step")) > 1
    )
    roles = {
        "reference": ("reference", "algorithm.kl.coefficient" in values),
        "actor_fwd": ("old_policy", scores_again),
    }
    for role, (key, has_work) in roles.items():
        if (devices := devices_of(job, role)) and has_work:
            job.put(f"placement.{key}.devices", devices)
            for degree in ("tensor", "pipeline"):
                own = job.mapping("ref_worker_settings").get(f"{degree}_model_parallel_size")
                job.put(f"placement.{key}.{degree}", own or job.count(degree))
            taken += devices
        elif devices:
            job.notes.append(f"The script's `{role}` would have no work here, which frees {devices} device(s).")
    return taken
