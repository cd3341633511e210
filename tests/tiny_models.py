"""Small random models, made by transformers alone. Usage: python -m tests.tiny_models FOLDER"""

import sys
from pathlib import Path

import tokenizers
import torch

from reprise.engines.accelerators.cpu.torchvision_stubs import declare_missing_operators

declare_missing_operators()

import transformers  # noqa: E402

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


def save_all(folder):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", chat_template=TEMPLATE)
    for name, config in CONFIGS.items():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        # Norms of one and biases of zero would hide a wrong mapping.
        for key, parameter in model.named_parameters():
            torch.nn.init.normal_(parameter, mean=float("norm" in key), std=0.1)
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


if __name__ == "__main__":
    save_all(Path(sys.argv[1]))
