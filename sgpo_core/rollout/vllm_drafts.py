"""Gives a request's earlier answers to vLLM's suffix decoding, which alone knows only the requests that it finished."""

from itertools import groupby
from types import SimpleNamespace
from typing import Any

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
    req_states: Any

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        super().add_request(req_index, new_req_data)
        arguments = new_req_data.sampling_params and new_req_data.sampling_params.extra_args
        if answers := unspelled((arguments or {}).get("earlier", "")):
            running, self.req_states = self.req_states, self._as_finished_requests(answers)
            self.on_requests_finished(self.req_states.req_id_to_index)
            self.req_states = running

    def _as_finished_requests(self, answers: list[list[int]]) -> SimpleNamespace:
        """The parts of vLLM's `RequestState` that its corpus is filled from."""
        answers = [answer[: self.max_model_len] for answer in answers]
        lengths = [len(answer) for answer in answers]
        padded = [answer + [0] * (max(lengths) - len(answer)) for answer in answers]
        return SimpleNamespace(
            req_id_to_index={slot: slot for slot in range(len(answers))},
            prompt_len=SimpleNamespace(np=[0] * len(answers)),
            total_len=SimpleNamespace(gpu=async_tensor_h2d(lengths, self.device, torch.int32)),
            all_token_ids=SimpleNamespace(gpu=async_tensor_h2d(padded, self.device, torch.int32)),
        )
