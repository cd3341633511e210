"""`reprise import`. The expected values are those of the other projects' own sources."""

import json
from pathlib import Path

import pytest

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.keys import flatten
from reprise.engines.rl.methods import Method
from reprise.flows.cli import _execute
from reprise.flows.recipe_files import read_recipe
from tests.engines.planning.jobs import write_configs
from tests.files import SAVED_AS, write_rows

SLIME = """ray job submit --address=http://127.0.0.1:8265 -- python3 train.py \\
  --hf-checkpoint /models/small --prompt-data /data/train.jsonl --label-key label --rm-type math \\
  --eval-prompt-data held /data/test.jsonl --rollout-max-response-len 512 --num-rollout 30 \\
  --rollout-batch-size 16 --n-samples-per-prompt 4 --global-batch-size 32 --rollout-num-gpus 8 """
VERL = """python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo actor_rollout_ref.model.path=org/small \\
  actor_rollout_ref.rollout.name=sglang actor_rollout_ref.rollout.n=4 trainer.total_training_steps=9 """
ACTOR = "actor_rollout_ref.actor"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REPRISE_HOME", str(tmp_path / "workspace"))


def imported(script, *arguments):
    Path("run.sh").write_text(script)
    outcome = _execute(["import", "run.sh", "--force", *arguments])
    assert outcome.exit_code == 0, outcome.problem
    return outcome.data


def settings():
    """Of the written recipe, with what its algorithm comes to."""
    recipe = read_recipe("run.yaml", [], Path.cwd())
    return flatten(recipe.model_dump()) | vars(Method.of(recipe.algorithm, recipe.rollout))


def named(result, state):
    return [each.get("flag") or each["key"] for each in result[state]]


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (
            SLIME,
            {
                "train.optimizer.decay": "linear",
                "train.optimizer.weight_decay": 0.01,
                "train.updates_per_step": 2,
                "train.parallel.data": 8,
                "rollout.max_staleness": 0,
                "rollout.replicas": 8,
                "pool.nodes": 2,
                "pool.accelerator": "cuda",
                "data.train.prompt_column": "input",
                "data.train.templated": True,
                "eval.sets.0.temperature": 1,
                "correction": "none",
                "seed": 42,
            },
        ),
        (SLIME + "--advantage-estimator gspo --eps-clip 0.1", {"loss": "gspo", "clip_high": 0.1, "correction": "none"}),
        (SLIME + "--lr 1 --lr=2e-6 --kl-coef 0.1", {"train.optimizer.learning_rate": 2e-6, "kl_coefficient": 0}),
        (SLIME + "--rollout-stop '</answer>' ', '", {"rollout.stop.0": "</answer>", "rollout.stop.1": ", "}),
        (
            VERL + """'+actor_rollout_ref.rollout.stop=["a, b","]"]'""",
            {"rollout.stop.0": "a, b", "rollout.stop.1": "]"},
        ),
        (SLIME.replace("--num-rollout 30", "--num-epoch 2"), {"train.epochs": 2, "train.steps": None}),
        (SLIME + "--kl-loss-coef 0.1", {"kl_coefficient": 0}),
        (SLIME + "--use-kl-loss --kl-loss-coef 0.1", {"kl_coefficient": 0.1, "kl_estimator": "k1"}),
        (SLIME + "--use-tis --tis-clip 3", {"correction": "truncate", "correction_high": 3}),
        (
            SLIME + "--use-rollout-logprobs --calculate-per-token-loss",
            {"correction": "in_ratio", "loss_average": "token"},
        ),
        (SLIME + "--lr-warmup-iters 10 --rollout-top-k -1", {"train.optimizer.warmup_steps": 5, "rollout.top_k": None}),
        (SLIME + "--rollout-temperature 0.7 --eval-top-p 0.5", {"eval.sets.0.temperature": 0.7, "rollout.top_p": 1}),
        (SLIME + "--eval-top-k 1 --n-samples-per-eval-prompt 4", {"eval.sets.0.temperature": 0}),
        (SLIME + "--colocate --context-parallel-size 2", {"pool.nodes": 1, "train.parallel.data": 4}),
        (SLIME.replace("train.py", "train_async.py"), {"rollout.max_staleness": 1}),
        (SLIME + "--vllm-enforce-eager", {"rollout.backend": "vllm", "rollout.raw.enforce-eager": "true"}),
        (
            f"export HCCL_BUFFSIZE=1\n{SLIME} --colocate --sglang-cuda-graph-bs 1 2",
            {"pool.accelerator": "npu", "rollout.sync": "broadcast", "rollout.raw.cuda-graph-bs.1": "2"},
        ),
        (
            SLIME.replace("--rollout-num-gpus 8", "").replace("train.py", "-m relax.entrypoints.train")
            + """--resource '{"actor": [1, 2], "rollout": [1, 4], "reference": [1, 1], "actor_fwd": [1, 1]}'"""
            + " --fully-async --max-staleness 2",
            {
                "train.parallel.data": 2,
                "rollout.replicas": 4,
                "rollout.max_staleness": 2,
                "placement.old_policy.devices": 1,
                "placement.reference.devices": 0,
            },
        ),
        (
            VERL,
            {
                "train.backend": "fsdp",
                "train.recompute": "full",
                "train.updates_per_step": 4,
                "train.optimizer.weight_decay": 0.01,
                "rollout.prompts": 1024,
                "rollout.replicas": 4,
                "rollout.max_staleness": 0,
                "placement.colocate": True,
                "data.max_prompt_tokens": 512,
                "data.too_long": "refuse",
                "dual_clip": 3,
                "loss_average": "token",
                "correction": "none",
                "kl_coefficient": 0,
            },
        ),
        (
            VERL + "actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.enable_prefix_caching=False",
            {"rollout.backend": "vllm", "rollout.raw.enable-prefix-caching": "false"},
        ),
        (
            VERL + "+actor_rollout_ref.rollout.engine_kwargs.sglang.attention_backend=triton",
            {"rollout.raw.attention-backend": "triton"},
        ),
        (VERL + f"{ACTOR}.use_kl_loss=True", {"kl_coefficient": 0.001, "kl_estimator": "k3"}),
        (
            VERL + f"{ACTOR}.policy_loss.loss_mode=gspo",
            {"loss_average": "sequence", "dual_clip": None, "clip_low": 0.2},
        ),
        (
            VERL
            + f"model_engine=megatron ++{ACTOR}.megatron.tensor_model_parallel_size=4 {ACTOR}.optim.betas=[0.8,0.9]",
            {"train.parallel.data": 2, "train.recompute": "none", "train.optimizer.beta2": 0.9},
        ),
        (
            VERL + """data.val_files="['/a/test.parquet', '/b/test.parquet']" data.train_files=[/a/x.csv,/b/x.csv]""",
            {"eval.sets.1.path": "/b/test.parquet", "data.train.1.path": "/b/x.csv"},
        ),
        (
            VERL
            + "algorithm.rollout_correction.rollout_is=token algorithm.rollout_correction.rollout_is_threshold=0.5_5",
            {"correction": "mask", "correction_low": 0.5, "correction_high": 5},
        ),
        (
            VERL + "+data.apply_chat_template_kwargs.enable_thinking=False",
            {"data.template_options.enable_thinking": False},
        ),
        (
            VERL.replace("trainer.main_ppo", "experimental.fully_async_policy.fully_async_main")
            + f"{ACTOR}.ppo_mini_batch_size=8 rollout.total_rollout_steps=320",
            {"rollout.prompts": 32, "train.steps": 10, "correction": "in_ratio", "placement.colocate": False},
        ),
    ],
    ids=lambda value: value[-40:] if isinstance(value, str) else "",
)
def test_the_recipe_means_what_the_script_meant(script, expected):
    result = imported(script)
    assert (result["fill_in"], result["problems"]) == ([], [])
    found = settings()
    assert {key: found[key] for key in expected} == expected


def test_each_flag_is_in_one_list():
    result = imported(SLIME + "--num-layers 2 --use-opsm --hidden-dropout 0.1 --attention-dropout 0 --sglang-port 1")
    assert named(result, "unmapped") == ["--use-opsm", "--hidden-dropout", "--sglang-port"]
    assert named(result, "dropped") == ["--num-layers", "--attention-dropout"]
    assert named(result, "mapped") == [word for word in SLIME.partition(".py")[2].split() if word.startswith("--")]
    assert "# Unmapped: --use-opsm" in Path("run.yaml").read_text()


@pytest.mark.parametrize(
    ("script", "key"),
    [
        (SLIME + "--advantage-estimator ppo", "algorithm.name"),
        (VERL.replace("algorithm.adv_estimator=grpo", ""), "algorithm.name"),
        (SLIME + "--custom-rm-path mine.score", "reward.name"),
        (SLIME + "--custom-advantage-function-path mine.f", "algorithm.advantage"),
        (SLIME + "--lr $RATE", "train.optimizer.learning_rate"),
        (SLIME + '--system-prompt "$(cat prompt.txt)"', "data.system_prompt"),
        (SLIME.replace("--eval-prompt-data held /data/test.jsonl", ""), "eval.sets.0.path"),
        (SLIME + "--lr fast", "train.optimizer.learning_rate"),
        (SLIME + "--global-batch-size 48", "train.updates_per_step"),
        (f"if probe; then MORE=(--use-tis); fi\n{SLIME} ${{MORE[@]}}", "algorithm.correction.mode"),
        (VERL + f"{ACTOR}.optim.lr='${{critic.optim.lr}}'", "train.optimizer.learning_rate"),
    ],
    ids=range(11),
)
def test_what_cannot_be_known_is_named_and_keeps_the_recipe_from_loading(script, key):
    assert named(imported(script), "fill_in") == [key]
    with pytest.raises(InputError, match="FILL_IN"):
        settings()


def test_variables_and_overrides_fill_in_and_count_in_what_follows_from_them():
    script = SLIME + "--rollout-batch-size $(probe) --hf-checkpoint $MODELS/small"
    assert {"model.path", "rollout.prompts", "train.updates_per_step"} == set(named(imported(script), "fill_in"))
    result = imported(script, "--env", "MODELS=/m", "rollout.prompts=64")
    assert (result["fill_in"], named(result, "dropped")) == ([], ["--rollout-batch-size"])
    assert (settings()["model.path"], settings()["train.updates_per_step"]) == ("/m/small", 8)


def test_engines_that_the_devices_image_lacks_are_reported():
    assert "Set rollout.backend=vllm" in imported(VERL + "trainer.device=npu", "pool.device=910b")["problems"][0]


def test_one_source_of_the_users_replaces_the_scripts_list():
    imported(VERL + "data.train_files=[/a/x.csv,/b/x.csv]", "data.train.path=/c/x.csv")
    assert settings()["data.train.path"] == "/c/x.csv"


def test_a_script_for_megatron_moves_to_fsdp_with_as_many_ranks():
    script = SLIME + "--spec a b --tensor-model-parallel-size 2 --recompute-granularity full"
    assert not imported(script, "train.backend=fsdp", "train.parallel.tensor=1")["problems"]
    assert (settings()["train.parallel.data"], settings()["train.recompute"]) == (8, "full")


@pytest.mark.parametrize("end", [1000, 800, 1100, 1500])
def test_the_overlong_penalty_is_verls_at_every_length(end):
    options = "reward.reward_kwargs"
    buffer = f"+{options}.overlong_buffer_cfg"
    result = imported(
        f"{VERL} data.max_response_length=1000 reward.reward_manager.name=dapo {buffer}.enable=True {buffer}.len=200 "
        f"{buffer}.penalty_factor=0.5 +{options}.max_resp_len={end}"
    )
    tokens, penalty = settings()["overlong_tokens"], settings()["overlong_penalty"]
    ours = [penalty * max(0, length - 1000 + tokens) / (tokens or 1) for length in range(1001)]
    assert ours == pytest.approx([0.5 * max(0, length - (end - 200)) / 200 for length in range(1001)])
    assert "KV cache" not in str(result["dropped"])
    imported(Path("run.sh").read_text(), "rollout.max_new_tokens=700")
    assert (settings()["overlong_tokens"], settings()["overlong_penalty"]) == (tokens, penalty)


@pytest.mark.parametrize("device", ["a100-80g", "l40s"])
def test_the_plan_accepts_a_script_with_long_responses(tmp_path, device):
    write_configs(tmp_path)
    layout = "--tensor-model-parallel-size 4 --recompute-granularity full --rollout-num-gpus-per-engine 1"
    imported(f"{SLIME} --rollout-max-response-len 16384 --rollout-batch-size 256 --global-batch-size 256 {layout}")
    outcome = _execute(["plan", "run.yaml", "model.path=4b", f"pool.device={device}"])
    assert outcome.data["fits"], outcome.problem or outcome.text


def test_a_share_of_the_epochs_becomes_steps_where_the_data_is_here():
    script = VERL.replace("total_training_steps=9", "total_epochs=3")
    script += f"data.train_files=a.jsonl data.train_batch_size=4 {ACTOR}.ppo_mini_batch_size=4"
    assert not imported(script)["fill_in"]
    assert (settings()["train.epochs"], settings()["train.steps"]) == (3, None)
    script += f" {ACTOR}.optim.lr_warmup_steps_ratio=0.5"
    assert "1.5 * its rows / 4" in imported(script)["fill_in"][0]["reason"]
    write_rows(Path("a.jsonl"), [{"prompt": "a", "reward_model": {"ground_truth": "1"}}] * 16)
    imported(script)
    assert settings()["train.optimizer.warmup_steps"] == 6


@pytest.mark.parametrize(
    ("script", "problem"),
    [
        (VERL + "actor_rollout_ref.rollout.n=1", "`rollout.samples` is 1"),
        (SLIME + "--multi-latent-attention", "with train.backend=fsdp"),
    ],
    ids=range(2),
)
def test_what_reprise_would_refuse_is_reported(script, problem):
    assert problem in imported(script)["problems"][0]
    assert "# Fix: " in Path("run.yaml").read_text()


@pytest.mark.parametrize(
    ("flags", "is_noted"),
    [
        ("--ref-load /models/small_torch_dist --load /out --save /out/", False),
        ("--ref-load /models/small-tuned_torch_dist", True),
        ("--load /earlier --save /out", True),
    ],
)
def test_weights_that_may_not_be_the_models_are_noted(flags, is_noted):
    assert any("starts from" in note for note in imported(SLIME + flags)["notes"]) == is_noted


def test_secrets_reach_neither_the_recipe_nor_the_output():
    Path("run.sh").write_text(f"""
        export HF_TOKEN=hush-one; INPUT_KEY=question; NOW=$(curl -H 'key: hush-two' x)
        source /nowhere/$HF_TOKEN.sh
        {SLIME} --wandb-key hush-three --sglang-api-key=hush-four --own-flag hush-five --input-key $INPUT_KEY \\
          --system-prompt "use $HF_TOKEN" --rm-url http://me:hush-six@host --wandb-group $NOW --rm-type $API_KEY \\
          --prompt-data /data/hush-three.jsonl --label-key ${{NEW_TOKEN:=hush-eight}}""")
    outcome = _execute(["import", "run.sh", "--env", "API_KEY=hush-seven"])
    assert "hush" not in json.dumps(outcome.data) + outcome.text + Path("run.yaml").read_text()
    assert "prompt_column: question" in Path("run.yaml").read_text()


@pytest.mark.parametrize("text", ["no", "null", "a: b # c", "两\n行\u2028", " 025"])
def test_text_stays_text(text):
    imported(f"{SLIME} --system-prompt '{text}'")
    assert settings()["data.system_prompt"] == text


@pytest.mark.parametrize("form", ["bom", "crlf"])
def test_a_script_reads_alike_however_it_was_saved(form):
    expected = imported(SLIME)
    Path("run.sh").write_bytes(SAVED_AS[form](SLIME))
    assert _execute(["import", "run.sh", "--force"]).data == expected


def test_flags_after_a_broken_continuation_are_reported():
    result = imported(SLIME + "\\\n  # --lr 1e-5 \\\n  --use-tis\n")
    assert any("line 6: bash takes this line for a new command" in note for note in result["notes"])


@pytest.mark.parametrize(
    "script",
    [
        SLIME + "--custom-generate-function-path search.generate",
        VERL + "actor_rollout_ref.rollout.multi_turn.enable=True",
        VERL + "actor_rollout_ref.rollout.agent.default_agent_loop=tool_agent",
        VERL + "actor_rollout_ref.rollout.agent.agent_loop_config_path=loops.yaml",
    ],
    ids=range(4),
)
def test_a_loop_of_turns_is_left_open_for_an_agent_or_what_the_user_names(script):
    assert "rollout.agent.function" in named(imported(script), "fill_in")
    assert "docs/how-to/agents.md" in Path("run.yaml").read_text()
    for key in ("rollout.agent.function", "rollout.agent.command", "rollout.episode"):
        assert not any(each.startswith("rollout.") for each in named(imported(script, f"{key}=mine:run"), "fill_in"))


def test_a_file_is_replaced_only_when_asked():
    Path("run.sh").write_text(SLIME)
    Path("run.yaml").write_text("mine")
    assert "--force" in _execute(["import", "run.sh"]).problem
    assert "is the script" in _execute(["import", "run.sh", "-o", "run.sh", "--force"]).problem
    assert (Path("run.yaml").read_text(), Path("run.sh").read_text()) == ("mine", SLIME)


def test_a_script_without_a_launch_is_refused():
    Path("run.sh").write_text("echo python3 train.py --num-rollout 3\nsource other.sh")
    outcome = _execute(["import", "run.sh"])
    assert outcome.exit_code == 2
    assert "no command that starts" in outcome.problem and "other.sh is not here" in outcome.problem


def test_an_override_keeps_its_path_when_the_recipe_goes_to_another_folder():
    Path("out").mkdir()
    rows = write_rows(Path("rows.jsonl"), [{"question": "1+1", "answer": 2}]).absolute()
    imported(SLIME, "--output", "out/run.yaml", "data.train.path=rows.jsonl", "model.path=org/small")
    recipe = read_recipe("out/run.yaml", [], Path.cwd())
    assert (recipe.data.train.path, recipe.model.path) == (str(rows), "org/small")


@pytest.mark.parametrize("override", ["pool.environment.HF_TOKEN=hf_123456", "pool.environment={API_KEY: hf_123456}"])
def test_a_secret_in_an_override_is_refused_and_not_written(override):
    Path("run.sh").write_text(SLIME)
    outcome = _execute(["import", "run.sh", override])
    assert (outcome.exit_code, Path("run.yaml").exists()) == (2, False)
    assert "looks like a secret" in outcome.problem and "hf_123456" not in outcome.problem
