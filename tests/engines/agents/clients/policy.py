"""Makes a tiny model that knows `CHATS` by heart. Its arguments are the folders of a tokenizer and of the result."""

import sys

import torch
import transformers

from tests.engines.agents.clients.chats import CHATS, TEMPLATE

original, folder = sys.argv[1:]
tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(original, chat_template=TEMPLATE)
config = transformers.LlamaConfig(
    vocab_size=len(tokenizer),
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=4,
    max_position_embeddings=1024,
    tie_word_embeddings=True,
    eos_token_id=tokenizer.eos_token_id,
)
torch.manual_seed(0)
model = transformers.LlamaForCausalLM(config)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, 100)
chats = [tokenizer.apply_chat_template(*chat, return_tensors="pt").input_ids for chat in CHATS]
for _ in range(100):
    sum(model(ids, labels=ids).loss for ids in chats).backward()
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
model.save_pretrained(folder)
tokenizer.save_pretrained(folder)
