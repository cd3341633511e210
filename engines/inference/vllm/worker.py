"""Weight sync and checksums in each of vLLM's ranks, added through `--worker-extension-cls`.

vLLM's own weight transfer needs vLLM in the trainer, and has no back end for CPUs. So the ranks have the same
receiver as SGLang's.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

from reprise.artifacts.files.tensor_files import stored_tensors
from reprise.engines.accelerators import find_accelerator
from reprise.engines.inference.process import Start
from reprise.engines.models.checksums import part_checksums
from reprise.engines.models.hugging_face import read_tensor
from reprise.engines.sync.plan import decode_links
from reprise.engines.sync.receiver import WeightReceiver


class Rank:
    model_runner: Any
    vllm_config: Any
    _is_receiving = False

    def prepare_for_requests(self) -> None:
        start = Start.of_this_process()
        accelerator = find_accelerator(start.accelerator)
        accelerator.prepare_vllm_rank(self.model_runner)
        self._receiver = WeightReceiver(get_tp_group().device_group, accelerator, start.timeout_seconds)
        self._keep_logprobs_whole()

    def _keep_logprobs_whole(self) -> None:
        """vLLM gives them without the temperature, or else with top-k and top-p too. The trainer has the first only."""
        sampler, whole = self.model_runner.sampler.topk_topp_sampler, []
        # A vendor's plug-in may build its sampler without the flag.
        sampler.logprobs_mode = self.model_runner.sampler.logprobs_mode = "processed_logprobs"

        def before_top_k_and_top_p(_: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
            logits, _generators, top_k, top_p = arguments
            if top_k is not None or top_p is not None:
                whole.append(logits.log_softmax(dim=-1, dtype=torch.float32))

        sampler.register_forward_pre_hook(before_top_k_and_top_p)
        sampler.register_forward_hook(lambda _, __, result: (result[0], whole.pop()) if whole else None)

    def join_trainer(self, links: str) -> None:
        self._receiver.join(decode_links(links))

    def receive_weights(self, folder: str | None) -> None:
        self._take(self._receiver.tensors(Path(folder) if folder else None))

    def read_folder(self, folder: str) -> None:
        # A layer is held back until it is whole, so its tensors must follow each other.
        stored = sorted(stored_tensors(Path(folder)).items())
        self._take((name, read_tensor(tensor)) for name, tensor in stored)

    def finish_receiving(self) -> None:
        with self._loading() as model:
            finalize_layerwise_reload(model, self.vllm_config.model_config)
            for head in _tied_heads(model):  # one that keeps a packed copy is not told that the embedding has changed
                head.quant_method.process_weights_after_loading(head)
        self._is_receiving = False

    def part_checksums(self, parts: list[str]) -> list[int]:
        return part_checksums(self.model_runner.get_model().named_parameters(), parts)

    def note_parameters(self) -> None:
        modules = self.model_runner.get_model().modules()
        self._noted = [(module, dict(module.named_parameters(recurse=False))) for module in modules]

    def restore_parameters(self) -> None:
        """As it wakes, a vendor's plug-in may replace the experts by transposed views, which no update fits."""
        while self._noted:
            module, parameters = self._noted.pop()
            for name, parameter in parameters.items():
                module.register_parameter(name, parameter)

    def _take(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Each layer is loaded as from a checkpoint, and rearranged for its kernel in place."""
        with self._loading() as model:
            if not self._is_receiving:
                find_accelerator(Start.of_this_process().accelerator).before_vllm_update(model)
                initialize_layerwise_reload(model)
                self._is_receiving = True
            model.load_weights(tensors)

    @contextmanager
    def _loading(self) -> Iterator[Any]:
        with torch.no_grad(), set_current_vllm_config(self.vllm_config):
            yield self.model_runner.get_model()


def _tied_heads(model: torch.nn.Module) -> list[Any]:
    tables: list[Any] = [each for each in model.modules() if isinstance(each, VocabParallelEmbedding)]
    embeddings = {id(each.weight) for each in tables if not isinstance(each, ParallelLMHead)}
    return [each for each in tables if isinstance(each, ParallelLMHead) and id(each.weight) in embeddings]
