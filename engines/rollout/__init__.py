"""From prompts to scored groups of responses, within the bound on staleness.

One sample, from its row to its gradient:

1. The check stage renders and tokenises the row as a `Prompt` (artifacts/data/tokens/prompts.py).
2. producer.py starts the next prompt when buffer.py has room. That is how staleness is bounded.
3. dispatcher.py sends its row number to a replica's rollout worker (worker.py), in that replica's actor.
4. There, sampler.py gets each response from the generator, has the reward grade it, and makes it a `Sample`
   (artifacts/formats/rollouts.py). It may span weight updates (partial rollout, in inference/client.py).
5. The group's samples stay in Ray's object store, as an Arrow table. The driver gets their summaries (groups.py).
6. producer.py filters the group (dynamic sampling), or leaves it in the buffer.
7. orchestrator/rl_loop.py takes a batch of groups, and orchestrator/batches.py gives each rank handles on its share.
8. trainers/worker/learner.py finds the advantages and the loss (rl/objective.py), and makes the update.
"""
