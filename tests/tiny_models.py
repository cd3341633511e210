"""Small random models, made by transformers alone. Usage: python -m tests.tiny_models FOLDER [NAME...]"""

import copy
import sys
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

# Not a multiple of anything, so Megatron pads it. With two tensor ranks, each has real rows.
VOCABULARY = 101
WORDS = ["<unk>", "<end>", "<user>", "<assistant>", "<system>", "say", *map(str, range(VOCABULARY - 6))]
TEMPLATE = "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}<assistant>"
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    "bos_token_id": None,
    "eos_token_id": 1,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}


def scaled(rope_type, **options):
    return SHAPE | {"rope_parameters": {"rope_type": rope_type, "rope_theta": 500.0, "factor": 4.0, **options}}


LLAMA_3 = scaled("llama3", original_max_position_embeddings=64, low_freq_factor=1.0, high_freq_factor=4.0)
YARN = scaled("yarn", original_max_position_embeddings=64)
# This vocabulary is padded to 192 on one tensor rank, and to 256 on two.
DEEPER = {"num_hidden_layers": 4, "vocab_size": 150}
CONFIGS = {
    "llama": transformers.LlamaConfig(**LLAMA_3, tie_word_embeddings=False, attention_bias=True),
    "qwen2": transformers.Qwen2Config(**scaled("linear") | DEEPER, tie_word_embeddings=True),
    "qwen3": transformers.Qwen3Config(**SHAPE, tie_word_embeddings=True, head_dim=32),
    "moe": transformers.Qwen3MoeConfig(**YARN, **EXPERTS, norm_topk_prob=True, head_dim=32),
    "moe-raw": transformers.Qwen3MoeConfig(**SHAPE, **EXPERTS, norm_topk_prob=False),
}
# Qwen3.5-27B's and Qwen3.5-35B-A3B's configs, with smaller sizes.
HYBRID = SHAPE | {
    "vocab_size": VOCABULARY + 4,
    "num_hidden_layers": 4,
    "full_attention_interval": 4,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}
TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64, "patch_size": 4}
SEEING = {
    "vision_config": TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": []},
    **{f"{name}_token_id": VOCABULARY + n for n, name in enumerate(("vision_start", "vision_end", "image", "video"))},
}
HYBRID_EXPERTS = {key: value for key, value in (HYBRID | EXPERTS).items() if key != "intermediate_size"}
OF_VL = SHAPE | {
    "vocab_size": VOCABULARY + 4,
    "head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "mrope_interleaved": True,
        "mrope_section": [4, 2, 2],
    },
}
DEEP_STACK = SEEING | {"vision_config": SEEING["vision_config"] | {"depth": 2, "deepstack_visual_indexes": [0]}}
WITHOUT_A_WEIGHT_MAP = {
    "qwen3.5": transformers.Qwen3_5Config(text_config=HYBRID, **SEEING),
    "qwen3.5-moe": transformers.Qwen3_5MoeConfig(
        text_config=HYBRID_EXPERTS | {"shared_expert_intermediate_size": 24}, **SEEING
    ),
    "qwen3-vl": transformers.Qwen3VLConfig(text_config=OF_VL, **DEEP_STACK),
    "qwen3-vl-moe": transformers.Qwen3VLMoeConfig(text_config=OF_VL | EXPERTS, **DEEP_STACK),
    "mixtral": transformers.MixtralConfig(**SHAPE, num_local_experts=4),
    "gemma2": transformers.Gemma2Config(**SHAPE, head_dim=16, sliding_window=5, final_logit_softcapping=2.0),
    "gpt2": transformers.GPT2Config(
        vocab_size=VOCABULARY, n_positions=256, n_embd=64, n_layer=2, n_head=4, bos_token_id=None, eos_token_id=1
    ),
}


def processor_of(tokenizer):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.pad_token = "<end>"
    # SGLang finds an image in the decoded text, where Qwen's tokenizer puts no space between its tokens.
    spaced = tokenizers.decoders.Replace(tokenizers.Regex(r"^(?!<\|)"), " ")
    tokenizer.backend_tokenizer.decoder = tokenizers.decoders.Sequence([spaced, tokenizers.decoders.Fuse()])
    tokenizer.add_tokens(["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"], special_tokens=True)
    sizes = {"patch_size": TOWER["patch_size"], "size": {"shortest_edge": 64, "longest_edge": 1024}}
    images, videos = transformers.Qwen2VLImageProcessor(**sizes), transformers.Qwen3VLVideoProcessor(**sizes)
    return transformers.Qwen3VLProcessor(images, tokenizer, videos, chat_template=TEMPLATE)


def save_all(folder, configs=CONFIGS):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", chat_template=TEMPLATE)
    for name, config in configs.items():
        torch.manual_seed(0)
        sees = hasattr(config, "vision_config")
        model = (transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM).from_config(
            config
        )
        # Norms of one and biases of zero would hide a wrong mapping.
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, mean=float(parameter.mean() == 1), std=0.1)
        if name.startswith("qwen3.5"):  # the real configs have it, and transformers would leave it out
            model.config.text_config.full_attention_interval = HYBRID["full_attention_interval"]
        model.save_pretrained(
            folder / name, save_original_format=not name.startswith("qwen3.5")
        )  # Qwen3.5's files have the experts stacked
        if name == "qwen3-vl-moe":  # the real files have the experts transposed
            tensors = load_file(file := folder / name / "model.safetensors")
            save_file({key: (t.mT if ".experts." in key else t).contiguous() for key, t in tensors.items()}, file)
        (processor_of(tokenizer) if sees else tokenizer).save_pretrained(folder / name)


if __name__ == "__main__":
    folder, *names = sys.argv[1:]
    save_all(Path(folder), {name: WITHOUT_A_WEIGHT_MAP[name] for name in names} or CONFIGS)
