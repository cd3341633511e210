"""`reprise import` on scripts for SFT, and on those whose objective Reprise lacks."""

from pathlib import Path

import pytest

from reprise.artifacts.recipe.keys import flatten
from reprise.flows.cli import _execute
from reprise.flows.recipe_files import read_recipe
from tests.files import write_rows
from tests.flows.importing.test_import import SLIME as SLIME_RL
from tests.flows.importing.test_import import VERL as VERL_RL
from tests.flows.importing.test_import import folder, imported, named  # noqa: F401 (a fixture)

SLIME = """python3 train_async.py --hf-checkpoint /models/small --prompt-data /data/all.parquet --input-key messages \\
  --rollout-function-path slime.rollout.sft_rollout.generate_rollout --loss-type sft_loss --debug-train-only \\
  --disable-compute-advantages-and-returns --rollout-batch-size 64 --global-batch-size 32 --lr 1e-5 """
VERL = """torchrun --standalone --nnodes=1 --nproc_per_node=4 -m verl.trainer.sft_trainer \\
  data.train_files=/data/train.parquet model.path=org/small optim.lr=1e-6 """
VERL_FSDP = """torchrun --nnodes 2 --nproc-per-node 8 -m verl.trainer.fsdp_sft_trainer \\
  data.train_files=/data/train.parquet data.val_files=/data/test.parquet model.partial_pretrain=org/small \\
  trainer.total_training_steps=50 """


def settings():
    return flatten(read_recipe("run.yaml", [], Path.cwd()).model_dump())


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (
            SLIME + "--num-epoch 3 --save-interval 10 --lr-warmup-iters 6 --tensor-model-parallel-size 2",
            {
                "train.batch_size": 32,
                "train.epochs": 3,
                "train.save_every": 20,
                "train.updates_per_step": 1,
                "train.optimizer.warmup_steps": 6,
                "train.parallel.data": 4,
                "rollout.replicas": 4,
                "pool.nodes": 1,
                "data.train.prompt_column": "messages",
                "data.train.templated": False,
                "eval.sets.0.path": "/data/all.parquet",
                "eval.sets.0.prompt_column": "messages",
                "eval.sets.0.share": 0.05,
            },
        ),
        (
            SLIME + "--num-rollout 50 --lr-warmup-fraction 0.1 --eval-prompt-data held /data/test.jsonl",
            {"train.steps": 100, "train.optimizer.warmup_steps": 10, "eval.sets.0.share": None},
        ),
        (
            VERL,
            {
                "train.backend": "fsdp",
                "train.batch_size": 256,
                "train.epochs": 4,
                "train.micro_batch_tokens": 8192,
                "train.optimizer.learning_rate": 1e-6,
                "train.optimizer.decay": "constant",
                "train.parallel.data": 4,
                "data.train.prompt_column": "messages",
                "data.max_response_tokens": 1024,
                "validation.sets": (),
            },
        ),
        (
            VERL + "engine=megatron engine.tensor_model_parallel_size=2 optim.lr_decay_style=cosine optim.min_lr=1e-7 "
            "data.messages_key=dialogue data.val_files=/data/val.parquet trainer.test_freq=7 data.max_length=2048",
            {
                "train.backend": "megatron",
                "train.parallel.data": 2,
                "train.optimizer.min_learning_rate": 1e-7,
                "validation.sets.0.prompt_column": "dialogue",
                "validation.every": 7,
                "data.max_prompt_tokens": 2048,
            },
        ),
        (VERL + "data.val_files=/data/train.parquet", {"validation.sets": ()}),
        (
            VERL_FSDP + "data.prompt_key=extra_info data.prompt_dict_keys=['question'] data.response_key=extra_info "
            "+data.response_dict_keys=['answer'] model.lora_rank=32 ulysses_sequence_parallel_size=2",
            {
                "train.steps": 50,
                "train.epochs": None,
                "train.lora.rank": 32,
                "train.lora.alpha": 16,
                "train.optimizer.learning_rate": 1e-5,
                "train.optimizer.decay": "cosine",
                "train.optimizer.warmup_steps": 5,
                "train.optimizer.beta2": 0.95,
                "train.parallel.data": 8,
                "pool.nodes": 2,
                "data.train.prompt_column": "extra_info.question",
                "validation.sets.0.path": "/data/test.parquet",
                "eval.sets.0.answer_column": "extra_info.answer",
            },
        ),
        (
            VERL_FSDP + "data.multiturn.enable=true data.multiturn.messages_key=conversation",
            {"data.train.prompt_column": "conversation", "data.train.answer_column": None},
        ),
    ],
    ids=range(7),
)
def test_the_recipe_means_what_the_script_meant(script, expected):
    result = imported(script)
    assert (result["fill_in"], result["problems"]) == ([], [])
    found = settings()
    assert found["algorithm.name"] == "sft"
    assert {key: found[key] for key in expected} == expected


def test_a_warm_up_as_a_share_counts_the_rows():
    write_rows(Path("rows.jsonl"), [{"question": f"{n}?", "answer": "a"} for n in range(100)])
    script = VERL_FSDP.replace("total_training_steps=50", "total_epochs=2")
    imported(script + "data.train_files=rows.jsonl data.train_batch_size=4")
    assert settings()["train.optimizer.warmup_steps"] == 5


def test_a_script_that_takes_arguments_says_how_to_give_them():
    result = imported(VERL.replace("=4", "=$1"))
    assert named(result, "fill_in") == ["train.parallel.data"]
    assert any("bash run.sh ARGUMENT" in note for note in result["notes"])


@pytest.mark.parametrize(
    "script",
    [
        SLIME_RL + "--loss-type custom_loss --custom-loss-function-path mine.dpo",
        SLIME_RL + "--loss-type $LOSS",
        SLIME_RL + "--loss-type sft_loss",
        SLIME_RL + "--dpo-beta 0.1",
        SLIME_RL + "--rollout-function-path slime.rollout.sft_rollout.generate_rollout",
        VERL_RL.replace("verl.trainer.main_ppo", "recipe.spin.main_spin"),
        VERL_RL.replace("main_ppo", "main_generation_server"),
        VERL_RL + "+actor_rollout_ref.actor.dpo_beta=0.1",
        VERL + "+trainer.dpo_beta=0.1",
        VERL.replace("sft_trainer", "rm_trainer"),
    ],
    ids=range(10),
)
def test_another_objective_is_refused(script):
    Path("run.sh").write_text(script)
    assert (_execute(["import", "run.sh"]).exit_code, Path("run.yaml").exists()) == (2, False)


def test_the_user_may_name_the_algorithm_that_takes_its_place():
    result = imported(VERL_RL.replace("verl.trainer.main_ppo", "mine.main"), "algorithm.name=grpo")
    assert any("takes the place of the script's objective" in note for note in result["notes"])
    Path("run.sh").write_text(VERL)
    assert "is for SFT" in _execute(["import", "run.sh", "--force", "algorithm.name=grpo"]).problem
