"""A model's folder without weights: a config, and a tokenizer of a few hundred words."""

import json

import tokenizers

TEMPLATE = "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}<assistant>"
SPECIAL = ["<unk>", "<user>", "<assistant>", "<end>"]
WORDS = [*SPECIAL, "say", *map(str, range(315))]
STOP = WORDS.index("<end>")


def describe(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(SPECIAL)
    words.save(str(folder / "tokenizer.json"))
    files = {"config.json": config, "tokenizer_config.json": {"eos_token": "<end>"}, "preprocessor_config.json": {}}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder
