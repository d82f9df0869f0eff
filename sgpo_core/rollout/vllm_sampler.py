"""vLLM inside a rank's own process. The ranks of one replica make the same calls and get the same rollouts."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import torch
from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind

from sgpo_core.cost.work import decoding_work
from sgpo_core.errors import SgpoError
from sgpo_core.modeling.model import ModelSpec, NamedTensors
from sgpo_core.rollout.checksums import Checksums
from sgpo_core.rollout.sampler import Decoding, Request, Rollout, Rollouts
from sgpo_core.rollout.vllm_weights import converted, read_back, repack_tied_head


class VllmSampler:
    def __init__(self, spec: ModelSpec, context: int, tensor_parallel: int, options: Mapping[str, Any]) -> None:
        self._dtype, self._on_gpu = spec.dtype, spec.device != "cpu"
        tunable: dict[str, Any] = {"max_model_len": context, "enable_prefix_caching": True, "disable_log_stats": True}
        if self._on_gpu:
            # The rest is for the learner's weights, gradients and moments, which stay while vLLM is awake.
            tunable |= {"gpu_memory_utilization": 0.5, "enable_sleep_mode": True}
            # That cache caps torch's allocator for the whole process, and the learner lives here too.
            tunable["enable_extensible_kv_cache"] = False
        else:
            # A prompt that is split over two steps crashes the CPU build's seeded sampling.
            tunable |= {"enforce_eager": True, "kv_cache_memory_bytes": 2**30, "enable_chunked_prefill": False}
            _avoid_shared_memory()
        self._sleeps = bool((tunable | dict(options)).get("enable_sleep_mode"))
        # Level 2 discards every weight, but a sync would not bring a draft model's back.
        self._sleep_level = 1 if options.get("speculative_config") else 2
        self._llm = LLM(
            model=spec.folder,
            dtype=spec.precision,
            trust_remote_code=spec.trust_remote_code,
            tensor_parallel_size=tensor_parallel,
            distributed_executor_backend="external_launcher",
            skip_tokenizer_init=True,
            # Log-probs include the temperature, and the model's own sampling defaults do not apply.
            logprobs_mode="processed_logprobs",
            generation_config="vllm",
            **(tunable | dict(options)),
        )
        self._ids = count()
        self._version = 0
        self._asleep = False

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> Rollouts:
        if self._asleep:
            raise SgpoError("vLLM was asked to sample while asleep, before it got new weights.")
        engine = self._llm.llm_engine
        running: dict[str, tuple[int, int]] = {}
        try:
            for place, request in enumerate(requests):
                # A request with n > 1 would seed its samples seed, seed + 1, ..., so each sample is sent alone.
                for index, seed in enumerate(request.seeds):
                    name = str(next(self._ids))
                    engine.add_request(name, {"prompt_token_ids": list(request.prompt)}, _parameters(decoding, seed))
                    running[name] = place, index
            while engine.has_unfinished_requests():
                for output in engine.step():
                    if output.finished:
                        yield self._rollout(*running.pop(output.request_id), output)
        finally:
            if running:
                engine.abort_request(list(running))

    def load_weights(self, weights: NamedTensors, version: int) -> None:
        sent = Checksums()
        if self._on_gpu:
            torch.cuda.empty_cache()
        if self._asleep:
            self._llm.wake_up(tags=["weights"])
        self._reload(converted(weights, self._dtype, sent))
        if self._asleep:
            torch.cuda.empty_cache()
            self._llm.wake_up(tags=["kv_cache"])
            self._asleep = False
        if not self._llm.reset_prefix_cache():
            raise SgpoError("The weight sync failed: vLLM kept its prefix cache, which holds the old policy's keys.")
        sent.verify(self._llm.apply_model(read_back)[0])
        self._version = version

    def sleep(self) -> None:
        if self._sleeps and not self._asleep:
            self._llm.sleep(level=self._sleep_level)
            self._asleep = True

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()

    def _reload(self, weights: NamedTensors) -> None:
        self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        if not self._on_gpu:
            self._llm.apply_model(repack_tied_head)

    def _rollout(self, place: int, index: int, output: Any) -> Rollout:
        [completion] = output.outputs
        if completion.finish_reason not in ("stop", "length"):
            raise SgpoError(f"vLLM ended a sample with {completion.finish_reason!r}.")
        tokens = list(completion.token_ids)
        logprobs = [chosen[token].logprob for token, chosen in zip(tokens, completion.logprobs, strict=True)]
        work = decoding_work(len(output.prompt_token_ids), output.num_cached_tokens or 0, len(tokens))
        return Rollout(place, index, tokens, logprobs, completion.finish_reason == "stop", self._version, work)


def _parameters(decoding: Decoding, seed: int) -> Any:
    return SamplingParams(
        temperature=decoding.temperature,
        top_p=decoding.top_p,
        max_tokens=decoding.max_tokens,
        stop_token_ids=list(decoding.stop_ids),
        ignore_eos=True,  # Our stop ids are the only ones, as in the torch sampler.
        seed=seed,
        logprobs=0,
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )


def _avoid_shared_memory() -> None:
    """The CPU build gives its segments the same name in every run, so a killed run's would block the next."""
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda _: False
