"""A scripted policy that notes all it samples, and chat templates. `CHAT_TEMPLATES=FOLDER` adds that folder's."""

import asyncio
import os
import shutil
from array import array
from itertools import count
from pathlib import Path
from typing import NamedTuple

from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.engines.inference.base import Completion

END = 2  # SmolLM2's <|im_end|>
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]
# Like Qwen2.5's, it leaves earlier turns as they are, and writes calls as JSON.
PLAIN = """
{%- if tools %}{{ '<|im_start|>system\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content }}
{%- for call in m.tool_calls %}{{ '<tool_call>\\n' + call.function | tojson + '\\n</tool_call>' }}{% endfor %}
{{- '<|im_end|>\\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
# Like Qwen3's, it drops the thinking of the turns before the user's last message.
FORGETFUL = """
{%- set last = namespace(user=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index %}{% endif %}{% endfor %}
""" + PLAIN.replace("m.content", "(m.content.split('</think>')[-1].lstrip() if loop.index < last.user else m.content)")
TEMPLATES = {"plain": PLAIN, "forgetful": FORGETFUL}
if folder := os.environ.get("CHAT_TEMPLATES"):
    TEMPLATES |= {file.stem: file.read_text() for file in sorted(Path(folder).glob("*.jinja"))}


def with_template(smollm, folder, name):
    for file in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(smollm / file, folder / file)
    (folder / "chat_template.jinja").write_text(TEMPLATES[name])
    return Tokenizer(folder)


class Sampled(NamedTuple):
    prompt: list[int]
    completion: Completion
    sampling: object
    seed: int


class Policy:
    """Writes its replies letter by letter, as no tokenizer would, so that any text which is tokenised again shows."""

    def __init__(self, tokenizer, *replies):
        self.tokenizer, self.replies, self.sampled = tokenizer, list(replies), []
        self.may_go_on = asyncio.Event()
        self.may_go_on.set()
        self._numbers = count(1)

    async def prefill(self, *_):
        pass

    def finish_response(self):
        pass

    async def complete(self, prompt, sampling, seed):
        reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        whole = [*(token for each in self.tokenizer.encode(list(reply)) for token in each), END]
        tokens = whole[: sampling.max_new_tokens]
        await self.may_go_on.wait()
        numbers = [next(self._numbers) for _ in tokens]
        # The weights change every few tokens. A token's "expert" is the token itself.
        experts = array("i", [*prompt, *tokens][:-1]).tobytes() if sampling.with_experts else None
        completion = Completion(tokens, [-n / 4 for n in numbers], [n // 7 for n in numbers], tokens != whole, experts)
        self.sampled.append(Sampled(list(prompt), completion, sampling, seed))
        return completion
