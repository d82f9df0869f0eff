"""Gives a request's earlier answers to vLLM's suffix decoding, which alone knows only the requests that it finished."""

from copy import copy
from functools import lru_cache
from itertools import cycle, groupby
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method
from vllm.v1.worker.gpu.spec_decode.suffix.config import SuffixSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.suffix.speculator import SuffixSpeculator

from sgpo_core.config.defaults import GPU_FULL_BATCH, draft_length
from sgpo_core.rollout.drafts import unspelled

_METHOD = "sgpo"
# The earlier answers of a full batch of pairs, twice over. With its index it takes 150 MB of each GPU.
_CORPUS_TOKENS = 2**22


def drafting_options(most: int) -> dict[str, Any]:
    """For `LLM`."""
    register_speculative_method(_METHOD, _Config)
    lengths = groupby(range(1, GPU_FULL_BATCH + 1), lambda rows: draft_length(rows, most, GPU_FULL_BATCH))
    by_batch = [(min(own := list(batches)), max(own), length) for length, batches in lengths]
    config = {"method": _METHOD, "suffix_decoding_corpus_tokens": _CORPUS_TOKENS}
    config |= {"num_speculative_tokens": most, "num_speculative_tokens_per_batch_size": by_batch}
    return {"speculative_config": config}


class _Config(SuffixSpeculatorConfig):  # type: ignore[misc]
    speculator_class = f"{__name__}.Speculator"


class Speculator(SuffixSpeculator):  # type: ignore[misc]
    """vLLM's index keeps eight places for each run of tokens, and the problems of a batch would take each other's.

    So each problem with earlier answers gets a vocabulary of its own, by an offset to its token ids.
    """

    req_states: Any

    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        super().__init__(vllm_config, device, req_states)
        self._requests, self._vocabulary = req_states, vllm_config.model_config.get_vocab_size()
        self._offsets = torch.zeros(self.max_num_reqs, 1, dtype=torch.int32, device=device)
        self._unused_offsets = cycle(range(self._vocabulary, 2**31 - self._vocabulary, self._vocabulary))
        # Each sample of a group, and each turn of an episode, brings the same answers again.
        self._offset_of = lru_cache(GPU_FULL_BATCH)(self._add_to_corpus)

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        super().add_request(req_index, new_req_data)
        arguments = new_req_data.sampling_params and new_req_data.sampling_params.extra_args
        earlier = (arguments or {}).get("earlier")
        self._offsets[req_index].fill_(self._offset_of(earlier) if earlier else 0)

    def on_requests_finished(self, finished_req_ids: Any) -> None:
        self._show_requests()
        super().on_requests_finished(finished_req_ids)

    @torch.inference_mode()
    def propose(self, input_batch: Any, *arguments: Any, **options: Any) -> Any:
        if options.get("num_speculative_tokens") == 0:
            return self.drafts[: input_batch.num_reqs]
        self._show_requests()
        return super().propose(input_batch, *arguments, **options).remainder_(self._vocabulary)

    def _show_requests(self) -> None:
        self.req_states = copy(self._requests)
        self.req_states.all_token_ids = SimpleNamespace(gpu=self._requests.all_token_ids.gpu + self._offsets)

    def _add_to_corpus(self, earlier: str) -> int:
        """As if they were finished requests, with those parts of vLLM's `RequestState` that it reads of such."""
        answers, offset = [own[: self.max_model_len] for own in unspelled(earlier)], next(self._unused_offsets)
        lengths = [len(answer) for answer in answers]
        padded = np.array([np.pad(answer, (0, max(lengths) - len(answer))) for answer in answers], np.int32)
        self.req_states = SimpleNamespace(
            req_id_to_index={slot: slot for slot in range(len(answers))},
            prompt_len=SimpleNamespace(np=[0] * len(answers)),
            total_len=SimpleNamespace(gpu=async_tensor_h2d(lengths, self.device, torch.int32)),
            all_token_ids=SimpleNamespace(gpu=async_tensor_h2d(padded + offset, self.device, torch.int32)),
        )
        super().on_requests_finished(range(len(answers)))
        return offset
