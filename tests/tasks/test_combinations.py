"""What a back end cannot do is refused before any device is taken, with the nearest that it can."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers

from reprise.artifacts.data.tokens.prompts import read_prompts
from reprise.artifacts.errors import InputError
from reprise.engines.inference.backends import GENERATORS
from reprise.engines.models.config import read_model_config
from reprise.engines.trainers.backends import TRAINERS
from reprise.tasks.checks.preflight import preflight
from tests.files import write_rows
from tests.flows.user import User
from tests.pictures import noise
from tests.tasks.test_stages import check, train

pytestmark = pytest.mark.integration  # the tiny models come from the engine environment
FSDP = "train.backend=fsdp"
MARKS = ("vision_start", "image", "vision_end", "video")
GPT2 = {"model_type": "gpt2", "n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 256, "vocab_size": 101}


@pytest.fixture
def folder(tmp_path, tiny_models):
    user = User(tmp_path, tiny_models / "llama")
    for name in ("qwen2", "moe"):
        shutil.copytree(tiny_models / name, user.folder / name)
    (shutil.copytree(tiny_models / "llama", user.folder / "gpt2") / "config.json").write_text(json.dumps(GPT2))
    return user.folder


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.path=gpt2", "`gpt2` is not supported on Megatron. Set train.backend=fsdp"),
        (f"{FSDP} train.parallel.tensor=2", "is for Megatron.*set train.parallel.data=2"),
        (f"{FSDP} train.overlap_gather=true", "`train.overlap_gather` is not for `fsdp`"),
        (f"{FSDP} model.path=gpt2 train.parallel.context=2", "not known whether `gpt2` keeps packed sequences apart"),
        (f"{FSDP} train.lora.alpha=8", "Set its `rank` too"),
        (f"{FSDP} train.lora.rank=2 train.lora.targets.0=query", "`query`, which is no linear layer. Use: down_proj, "),
        (f"{FSDP} train.freeze_vision=false", "the model takes no images"),
        ("train.lora.rank=2", "`train.lora` is not for `megatron`. Remove it, or set train.backend=fsdp"),
        ("train.replay_experts=true", "the model has no experts"),
        ("algorithm.name=distil", "Set `algorithm.teacher.path`"),
        ("algorithm.teacher.coefficient=2", "Set its `path` too"),
        ("algorithm.teacher.path=qwen2 algorithm.kl.coefficient=0.1", "Remove `algorithm.kl`"),
        ("model.path=qwen2 algorithm.teacher.path=moe", "scores 101 ids, but the student can write 150"),
        ("model.path=moe algorithm.teacher.path=qwen2 train.parallel.expert=2", "For the teacher: .*no experts"),
    ],
)
def test_it_is_refused(folder, overrides, message):
    with pytest.raises(InputError, match=message):
        check(folder, *overrides.split()).produce()


def test_another_teacher_starts_afresh_and_one_with_other_tokens_is_refused(folder):
    taught = "algorithm.name=distil", "algorithm.teacher.path=qwen2"
    assert train(folder, *taught).lineage != train(folder, *taught, "algorithm.teacher.path=moe").lineage
    file = folder / "qwen2/tokenizer.json"
    file.write_text(file.read_text().replace('"say"', '"tell"'))
    with pytest.raises(InputError, match="does not give 'say' the id 5"):
        check(folder, *taught).produce()


def test_what_the_images_engines_would_fail_on_is_refused(folder):
    with pytest.raises(InputError, match=r"FSDP needs transformers 5\.12 or later, and the image has 5\.3\.0"):
        TRAINERS["fsdp"].require_transformers("5.3.0")
    with pytest.raises(InputError, match=r"SGLang 0\.5\.15\.post1 may tokenise a prompt with images again"):
        GENERATORS["sglang"].require_images("0.5.15.post1")
    saved_again = {"model_type": "qwen3_5", "text_config": GPT2 | {"model_type": "qwen3_5_text"}}
    (folder / "gpt2/config.json").write_text(json.dumps(saved_again))
    with pytest.raises(InputError, match="full_attention_interval"):
        preflight(check(folder, FSDP, "model.path=gpt2").recipe)


def test_the_images_of_every_set_are_where_its_prompts_say(folder):
    words = tokenizers.Tokenizer.from_file(str(folder / "gpt2/tokenizer.json"))
    words.add_special_tokens([f"<{name}_token>" for name in MARKS])
    words.save(str(folder / "gpt2/tokenizer.json"))
    ids = {f"{name}_token_id": 101 + number for number, name in enumerate(MARKS)}
    config = {"model_type": "qwen3_vl", "text_config": GPT2 | {"model_type": "qwen3_vl_text"}, **ids}
    (folder / "gpt2/config.json").write_text(json.dumps(config))
    (folder / "gpt2/preprocessor_config.json").write_text("{}")
    for name in ("train", "test"):
        (folder / f"{name}.png").write_bytes(noise((9, 9), name))
        write_rows(folder / f"{name}.jsonl", [{"question": "say", "answer": 7, "image": f"{name}.png"}])
    stage = check(folder, FSDP, "model.path=gpt2")
    inputs = stage.produce()
    files = [Path(file) for each in inputs.sets for file in read_prompts(stage.folder / each.file)[0].images]
    assert len({file.read_bytes() for file in files}) == 2
    assert set(ids.values()) < set(inputs.model.stop_ids)


def test_fsdp_takes_an_architecture_that_has_no_weight_map(folder):
    preflight(check(folder, FSDP, "model.path=gpt2", "train.parallel.data=2").recipe)
    model_config = read_model_config(folder / "gpt2")
    assert (model_config.hidden, model_config.kv_heads, model_config.max_positions) == (64, 4, 256)
