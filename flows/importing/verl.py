"""The rules for verl's RL trainers. tables/verl.yaml has the keys and their defaults."""

import math
import re

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.parsing import parse_yaml
from reprise.flows.importing import rules
from reprise.flows.importing.layout_rules import is_megatron, put_data_parallel, put_replicas
from reprise.flows.importing.translation import FlagStatus, Translation, Untranslatable

TRAINERS = {"megatron": "megatron"} | dict.fromkeys(("dp", "fsdp", "fsdp2", "veomni", "torchtitan"), "fsdp")
_CONFIGS = re.compile(r"(fully_async_|one_step_off_)?ppo(_megatron)?_trainer")
_ALGORITHMS = {
    "grpo": "grpo",
    "grpo_vectorized": "grpo",
    "rloo": "rloo",
    "rloo_vectorized": "rloo",
    "reinforce_plus_plus": "reinforce_pp",
}
_USUAL_NODE = 8
_LOSSES = {"vanilla": "ppo", "gspo": "gspo", "cispo": "cispo"}
_AVERAGES = {"token-mean": "token", "seq-mean-token-mean": "sequence", "seq-mean-token-sum-norm": "constant"}


def put_engines(job: Translation) -> None:
    with job.rule("train.backend"):
        config = job.required("config").removesuffix(".yaml")
        if job.given("trainer") and job.required("trainer").lower() in TRAINERS:
            job.put("train.backend", job.choice("trainer", TRAINERS))
        else:
            has_megatron = "megatron" in config or any(".megatron." in flag for flag in job.launch.flags)
            job.put("train.backend", "megatron" if has_megatron else "fsdp")
            job.mark("trainer", "unmapped", "Reprise has no such trainer, and uses the most similar one")
        job.mark("config_folder", "dropped", "the defaults are those of verl's own config")
        if not _CONFIGS.fullmatch(config):
            note_unread_config(job)
    with job.rule("rollout.backend"):
        job.put("rollout.backend", job.choice("generator", {"vllm": "vllm", "sglang": "sglang"}))


def note_unread_config(job: Translation) -> None:
    for name in ("config", "config_folder"):
        job.mark(name, "unmapped", "that file is not read")
    if job.given("config"):
        job.notes.append("The script's own Hydra config is not read, so verl's usual defaults are assumed.")


def put_data(job: Translation) -> None:
    for source in put_sources(job, "data.train", "data", "rows"):
        _put_columns(job, source)
    for source in put_sources(job, "eval.sets", "eval_data", "eval_rows"):
        _put_columns(job, source)
        with job.rule(f"{source}.temperature"):
            job.consider("eval_samples_at_all")  # verl's generators go by the temperature alone
            rules.put_sampling(job, source, job.number("eval_temperature"))
    put_template_options(job)
    with job.rule("rollout.stop"):
        job.put("rollout.stop", _stop_strings(job) if job.text("stop") else None)
    with job.rule("data.too_long"):
        drops, cuts = job.is_on("drops_long"), job.text("truncation") != "error"
        job.put("data.too_long", "drop" if drops or cuts else "refuse")
        if cuts and not drops:
            job.mark("truncation", "unmapped", "Reprise drops long prompts, and never cuts them")
    with job.rule("reward.name"):
        if job.is_on("reward_model"):
            raise Untranslatable("reward_model", "serve the reward model, and use the reward `http`")
        job.choice("reward_manager", dict.fromkeys(("naive", "dapo", "prime")))
        if file := job.text("reward_file"):
            job.put("reward.name", f"{rules.anchored(job, file)}:{job.required('reward_function')}")
        else:
            rules.put_reward(job, "math", "verl's built-in rewards, which is right only for maths data")
    with job.rule(rules.agent_key(job)):
        if job.is_on("multi_turn"):
            raise Untranslatable("multi_turn", rules.AS_AN_AGENT)
        if job.text("agent_loop") != "single_turn_agent":
            raise Untranslatable("agent_loop", rules.AS_AN_AGENT)
        if job.text("own_agent_loops"):
            raise Untranslatable("own_agent_loops", rules.AS_AN_AGENT)
    for name, key in (("eval_every", "eval.every"), ("save_every", "train.save_every")):
        with job.rule(key):
            job.put(key, job.positive(name))


def put_template_options(job: Translation) -> None:
    with job.rule("data.template_options"):
        job.consider("chat_options")
        options = {flag.rpartition(".")[2]: job.launch.flags[flag] for flag in job.given("chat_options")}
        if problem := job.withheld([value for values in options.values() for value in values]):
            raise Untranslatable("chat_options", problem)
        rules.put_template_options(job, {name: " ".join(values) for name, values in options.items()})


def _stop_strings(job: Translation) -> list[str]:
    """They may hold commas and brackets, so only a parser can split them."""
    try:
        found = parse_yaml(text := " ".join(job.values("stop")), "")
    except InputError:
        raise Untranslatable("stop", "its value is not a list of strings") from None
    if isinstance(found, list) and all(isinstance(each, str) for each in found):
        return found
    return [found if isinstance(found, str) else text]


def put_sources(job: Translation, section: str, name: str, limit: str) -> list[str]:
    """Writes one source for each file, and returns the sources' keys."""
    first, sources = "data.train" if section == "data.train" else f"{section}.0", []
    with job.rule(f"{first}.path"):
        if not (paths := [rules.anchored(job, each) for each in job.items(name)]):
            raise Untranslatable(name, "the script gives no file")
        paths = paths[:1] if job.draft.is_fixed(f"{section}.path") else paths  # the user's one source replaces all
        sources = [f"{section}.{index}" for index in range(len(paths))] if paths[1:] else [first]
        for index, (source, path) in enumerate(zip(sources, paths, strict=True)):
            job.put(f"{source}.path", path)
            if paths[1:]:  # their files are often all called test.parquet
                job.put(f"{source}.name", f"{'-'.join(path.rpartition('.')[0].split('/')[-2:])}-{index}")
    with job.rule():
        if (rows := job.positive(limit)) and sources[1:]:
            raise Untranslatable(limit, "Reprise limits each source, not their sum")
        job.put(f"{first}.limit", rows)
    return sources or [first]


def _put_columns(job: Translation, source: str) -> None:
    for column in ("prompt_column", "image_column"):
        with job.rule(f"{source}.{column}"):
            # verl does not mind if the images' column is missing, and Reprise finds `images` itself.
            job.put(f"{source}.{column}", None if (name := job.text(column)) == "images" else name)
            if name == "images":
                job.mark(column, "dropped", "Reprise finds that column itself")
    job.draft.put(f"{source}.answer_column", "reward_model.ground_truth")


def put_batches(job: Translation) -> None:
    if job.launch.program.endswith("fully_async_main"):
        return _put_streamed_batches(job)
    with job.rule("rollout.prompts"):
        job.put("rollout.prompts", job.count("prompts"))
    with job.rule("train.updates_per_step"):
        if (prompts := int(job.setting("rollout.prompts"))) % (size := job.count("prompts_per_update")):
            raise Untranslatable("prompts_per_update", f"it does not divide a step's {prompts} prompts")
        job.put("train.updates_per_step", prompts // size)
    rules.put_length(job)
    return None


def _put_streamed_batches(job: Translation) -> None:
    """For verl's fully asynchronous trainer, a step is all that it trains on between two weight syncs."""
    with job.rule("rollout.prompts", "train.updates_per_step"):
        job.consider("prompts")
        updates = job.count("streamed_batches") * job.count("rounds_per_sync")
        job.put("rollout.prompts", updates * job.count("prompts_per_update"))
        job.put("train.updates_per_step", updates)
    with job.rule("train.steps"):
        job.put("train.steps", max(1, job.count("streamed_prompts") // job.setting("rollout.prompts")))


def put_algorithm(job: Translation) -> None:
    with job.rule("algorithm.name"):
        if job.is_on("distils"):
            raise Untranslatable("distils", "use `distil`, with `algorithm.teacher.path`")
        job.put("algorithm.name", name := job.choice("estimator", _ALGORITHMS))
        job.put("algorithm.advantage", "centred" if not job.is_on("with_deviation") and name == "grpo" else None)
    for flag in job.given("critic") if "algorithm.name" in job.draft.values else ():
        job.decided[flag] = FlagStatus("dropped", "with this estimator, verl has no critic either")
    with job.rule("algorithm.loss"):
        job.put("algorithm.loss", job.choice("loss", _LOSSES))
    loss = job.draft.values.get("algorithm.loss")
    with job.rule("algorithm.loss_average"):
        job.consider("loss_average")
        job.put("algorithm.loss_average", "sequence" if loss == "gspo" else job.choice("loss_average", _AVERAGES))
    with job.rule("algorithm.dual_clip"):
        job.put("algorithm.dual_clip", job.number("dual_clip") if job.text("dual_clip") and loss == "ppo" else None)
    with job.rule("algorithm.kl.coefficient"):
        job.consider("kl_loss_weight", "kl_estimator", "kl_reward_weight", "kl_reward_estimator")
        in_loss, in_reward = job.is_on("kl_in_loss"), job.is_on("kl_in_reward")
        if in_loss and job.number("kl_loss_weight"):
            rules.put_kl(job, "kl_loss_weight", "kl_estimator", "loss")
            if in_reward:
                job.mark("kl_in_reward", "unmapped", "Reprise puts the KL in the loss or in the reward, not both")
        elif in_reward:
            rules.put_kl(job, "kl_reward_weight", "kl_reward_estimator", "reward")
    with job.rule("algorithm.correction.mode"):
        _put_correction(job)
    with job.rule("algorithm.dynamic_sampling.enabled"):
        job.put("algorithm.dynamic_sampling.enabled", job.is_on("group_filter") or None)
    with job.rule("algorithm.overlong_tokens"):
        job.consider("overlong_tokens", "overlong_end", "overlong_penalty")
        if job.is_on("overlong") and job.text("reward_manager") == "dapo":  # no other manager applies it
            _put_overlong_penalty(job)
    with job.rule():
        job.put("train.replay_experts", job.choice("replay", {"disabled": None, "r3": True}))
    put_trained_parts(job)


def _put_overlong_penalty(job: Translation) -> None:
    """verl's buffer ends at `max_resp_len`, and ours at the script's limit of a response. Its start and slope stay."""
    theirs = tokens = job.count("overlong_tokens")
    if job.text("overlong_end"):
        tokens += job.count("rollout.max_new_tokens") - job.count("overlong_end")
    if tokens > 0:
        job.put("algorithm.overlong_tokens", tokens)
        job.put("algorithm.overlong_penalty", job.number("overlong_penalty") * tokens / theirs)
        job.notes.append("If verl scored this data -1 or 1, halve `algorithm.overlong_penalty` to keep its weight.")


def _put_correction(job: Translation) -> None:
    level, bounds = job.text("correction_level"), (job.text("correction_bounds") or "2.0").split("_")
    if job.is_on("generator_ratio"):
        job.put("algorithm.correction.mode", "in_ratio")
        for name in ("correction_level", "correction_bounds") if level else ():
            job.mark(name, "unmapped", "with the ratio taken to the generator, Reprise adds no importance weights")
    elif not level:
        job.put("algorithm.correction.mode", "none")
    else:
        job.put("algorithm.correction.mode", "mask" if bounds[1:] else "truncate")
        job.put(
            "algorithm.correction.level", job.choice("correction_level", {"token": "token", "sequence": "sequence"})
        )
        job.put("algorithm.correction.low", bounds[0] if bounds[1:] else None)
        job.put("algorithm.correction.high", bounds[-1])


def put_trained_parts(job: Translation) -> None:
    """LoRA, and the vision tower."""
    with job.rule("train.lora.rank"):
        if rank := job.positive("lora_rank"):
            if is_megatron(job):
                raise Untranslatable("lora_rank", "Reprise trains adapters with `train.backend: fsdp` alone")
            job.put("train.lora.rank", rank)
            job.put("train.lora.alpha", job.number("lora_alpha"))
            job.put("train.lora.targets", None if (targets := job.items("lora_targets")) == ["all-linear"] else targets)
    with job.rule():
        if not job.is_on("freeze_vision") and job.given("image_column") and "train.lora.rank" not in job.draft.values:
            job.notes.append(
                "If the model has a vision tower, verl trains it. For that, set `train.freeze_vision: false`."
            )


def put_schedule(job: Translation) -> None:
    with job.rule("train.optimizer.beta1", "train.optimizer.beta2"):
        for key, beta in zip(("beta1", "beta2"), job.items("betas"), strict=False):
            job.put(f"train.optimizer.{key}", beta)
    with job.rule("train.optimizer.decay"):
        job.put("train.optimizer.decay", decay := job.choice("decay", rules.DECAYS))
        job.consider("least_rate", "least_share", "decay_steps")
        if decay != "constant":
            least = job.number("least_rate") or job.number("least_share") * job.number("train.optimizer.learning_rate")
            job.put("train.optimizer.min_learning_rate", least)
            job.put("train.optimizer.decay_until", job.positive("decay_steps"))
    with job.rule("train.optimizer.warmup_steps"):
        if steps := job.positive("warmup_steps"):
            job.put("train.optimizer.warmup_steps", steps)
        elif job.number("warmup_share"):
            job.put("train.optimizer.warmup_steps", int(rules.share_of_steps(job, "warmup_share")))


def put_roles(job: Translation) -> None:
    with job.rule("train.parallel.data"):
        put_data_parallel(job, job.count("nodes") * job.count("ranks_per_node"))
    with job.rule("placement.colocate", "rollout.max_staleness"):
        is_apart = bool(job.positive("rollout_nodes"))
        job.put("placement.colocate", not is_apart)
        job.put("rollout.max_staleness", math.ceil(job.number("staleness")) if is_apart else 0)
    with job.rule("rollout.replicas"):
        per_node, nodes = job.count("ranks_per_node"), job.positive("rollout_nodes")
        ranks, own = job.count("nodes") * per_node, nodes * job.count("rollout_per_node") if nodes else 0
        is_one_node = job.count("nodes") == 1 and nodes == 1 and ranks + own <= _USUAL_NODE
        put_replicas(job, own or ranks, ranks + own, ranks + own if is_one_node else per_node)
