"""Writes a random Qwen3 with 12 words. Usage, in the engine environment: python model.py FOLDER"""

import sys

import tokenizers
import torch
import transformers

WORDS = ["<unk>", "<end>", "<user>", "<assistant>", *"01234567"]
TEMPLATE = "{% for m in messages %}<{{ m.role }}> {{ m.content }} {% endfor %}<assistant>"
CONFIG = transformers.Qwen3Config(
    vocab_size=len(WORDS),
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=32,
    max_position_embeddings=64,
    tie_word_embeddings=False,
    bos_token_id=None,
    eos_token_id=1,
)

if __name__ == "__main__":
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(sys.argv[1])
    torch.manual_seed(0)
    transformers.Qwen3ForCausalLM(CONFIG).save_pretrained(sys.argv[1])
