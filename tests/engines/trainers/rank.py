"""One rank of a real Megatron trainer, which makes the calls of a pickled plan."""

import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from reprise.engines.accelerators import find_accelerator
from reprise.engines.models.shape import ModelShape
from reprise.engines.models.weight_map import weight_map
from reprise.engines.rl.packing import Answer, Tree, pack


def first_choices(trainer, token_ids):
    """The most likely next token at each place, from the whole vocabulary."""
    from reprise.engines.trainers.megatron.model import forward_packed

    packed = pack([Tree(token_ids[:1], [Answer(token_ids[1:], [])])], 1, torch.device("cpu"))
    return (forward_packed(trainer._policy, packed)[:, 0] @ trainer._policy.output_weight.T).argmax(dim=1).tolist()


def main(folder, rank):
    settings, calls = pickle.loads((folder / "plan").read_bytes())
    find_accelerator(settings.accelerator).prepare_megatron()
    from reprise.engines.trainers.megatron import logprobs
    from reprise.engines.trainers.megatron.trainer import MegatronTrainer

    logprobs.LOGITS_PER_CHUNK = 2048  # so that tiny batches have several chunks too
    MegatronTrainer.first_choices = first_choices
    size = settings.train.parallel.ranks
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)
    trainer = MegatronTrainer(settings)
    results = [getattr(trainer, method)(*arguments) for method, *arguments in calls]
    weights = {}
    for weight in weight_map(ModelShape.read(settings.model)):
        weights |= trainer.weights.gather(weight)
    if rank == 0:
        torch.save((results, weights), folder / "results")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
