"""From prompts to scored groups of responses, within the bound on staleness.

One sample, from its row to its gradient:

1. The check stage renders and tokenises the row as a `Prompt` (artifacts/data/tokens/prompts.py).
2. producer.py starts the next prompt when buffer.py has room. That is how staleness is bounded.
3. sampler.py gets each response from a generator, has the reward grade it, and makes it a `Sample`
   (artifacts/formats/rollouts.py). It may span weight updates (partial rollout, in inference/client.py).
4. producer.py filters the group (dynamic sampling), or leaves it in the buffer as an Arrow table of those samples.
5. orchestrator/rl_loop.py takes a batch of groups, and hands the table to the trainer.
6. trainers/worker/learner.py finds the advantages and the loss (rl/objective.py), and makes the update.
"""
