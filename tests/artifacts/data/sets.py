"""Shorthands for the tests of data sets."""

import json

import tokenizers

from reprise.artifacts.data.sets.datasets import read_dataset
from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.data import TrainSource

WORDS = ["<unk>", "<s>", "<end>", "<user>", "<assistant>", "<system>", "<tools>", "<calm>", "say", *map(str, range(50))]
TEMPLATE = (
    "{{ bos_token }} {% if tools %}<tools> {{ tools | tojson }} {% endif %}"
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "<assistant>{% if enable_thinking is defined and not enable_thinking %} <calm>{% endif %}"
)


def save_tokenizer(folder):
    """Like Llama's, it adds a BOS of its own, and its template has one too."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(["<s>", "<end>", "<user>"])
    words.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    folder.mkdir()
    words.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "<end>"}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def dataset(path, kind=TrainSource, first=None, supervised=False, **options):
    return read_dataset(kind(path=str(path), **options), first, supervised=supervised)


def examples(path, **options):
    read = dataset(path, **options)
    if read.broken:
        raise InputError(read.first_broken[0])
    return [row for batch in read.batches() for row in batch.to_pylist()]


def pairs(path, **options):
    return [(json.loads(each["messages"])[-1]["content"], each["answer"]) for each in examples(path, **options)]
