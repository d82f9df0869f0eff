"""vLLM inside a rank's own process. The ranks of one replica make the same calls and get the same rollouts."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_MAPPING, AutoConfig
from vllm import LLM, SamplingParams
from vllm.inputs import tokens_input
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind

from sgpo_core.config.architectures import packing_obstacle
from sgpo_core.cost.work import Drafted, decoding_work, work_after
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.modeling.model import ModelSpec, NamedTensors
from sgpo_core.rollout import vllm_weights
from sgpo_core.rollout.draft_trial import fault_of_logprobs, trial_requests
from sgpo_core.rollout.sampler import Decoding, Request, Rollout, vllm_options
from sgpo_core.rollout.stop_strings import StopStrings
from sgpo_core.rollout.vllm_defaults import default_environment, with_defaults
from sgpo_core.rollout.vllm_logs import without_warning

# Without flat log-probs, vLLM makes an object for each sampled token.
_LEAN_OUTPUT: dict[str, Any] = {"flat_logprobs": True, "detokenize": False}


class VllmSampler:
    def __init__(
        self,
        spec: ModelSpec,
        context: int,
        tensor_parallel: int,
        options: Mapping[str, Any],
        lora_rank: int | None,
        draft_tokens: int = 0,
    ) -> None:
        self._on_gpu = spec.device != "cpu"
        default_environment()
        if not self._on_gpu:
            _avoid_shared_memory()
        options = with_defaults(options, self._on_gpu, context, lora_rank)
        users_drafts = options.get("speculative_config")
        # A draft model of the user's has weights that no sync sends.
        keeps = lora_rank or users_drafts
        config = AutoConfig.from_pretrained(spec.folder, trust_remote_code=spec.trust_remote_code)
        # Linear attention would keep a state for each drafted token, and lose its CUDA graphs at every batch size.
        self.draft_tokens = 0 if packing_obstacle(config.to_dict()) else draft_tokens
        if self.draft_tokens:
            from sgpo_core.rollout.vllm_drafts import drafting_options

            options |= drafting_options(draft_tokens)
        if options.get("speculative_config"):
            options.setdefault("per_request_spec_decode_metrics", "summary")
        self._sleeps = bool(options.get("enable_sleep_mode"))
        # vLLM tries its chat template even without a tokenizer.
        with _keeping_forward_hooks(config), without_warning("vllm.renderers.base", "Chat template warmup failed"):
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
                **options,
            )
        # Level 2 discards every weight, and a sync brings back only those that are trained.
        self._sleep_level = 1 if keeps or any(self._llm.collective_rpc(vllm_weights.has_untrained_weights)) else 2
        self._engine = self._llm.llm_engine
        self._scheduler: Any = self._engine.engine_core.engine_core.scheduler
        self.slots: int = self._engine.vllm_config.scheduler_config.max_num_seqs
        self.passes = self._version = self._label = 0
        self._adapter: Any = None
        self._asleep = False
        self._running: dict[str, tuple[int, int]] = {}
        self._watched: dict[str, tuple[StopStrings, list[int]]] = {}
        """We look for stop strings, as vLLM has no tokenizer here. Each sample has its tokens' versions so far, which
        vLLM tells only of those that it ends itself."""
        self._salt = 0
        self._launched_earlier: list[Any] = []
        if users_drafts and (fault := fault_of_logprobs(self, trial_requests())):
            raise InputError(f"vLLM's drafts do not work here: {fault}. Unset resources.vllm.speculative_config.")

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def add(self, requests: Mapping[int, Request], decoding: Decoding) -> None:
        if self._asleep:
            raise SgpoError("vLLM was asked to sample while asleep, before it got new weights.")
        kind = RequestOutputKind.CUMULATIVE if decoding.stop_strings else RequestOutputKind.FINAL_ONLY
        for number, request in requests.items():
            for index, options in enumerate(vllm_options(request, decoding)):
                prompt, name = tokens_input(list(request.prompt), cache_salt=str(self._salt)), f"{number}-{index}"
                extra = {"earlier": request.earlier} if self.draft_tokens else None
                parameters = SamplingParams(**options, **_LEAN_OUTPUT, output_kind=kind, extra_args=extra)
                self._engine.add_request(name, prompt, parameters, lora_request=self._adapter)
                self._running[name] = number, index
                if decoding.stop_strings:
                    self._watched[name] = decoding.stop_strings, []

    def abort(self, requests: Collection[int]) -> None:
        if names := [name for name, (number, _) in self._running.items() if number in requests]:
            self._engine.abort_request(names)
        for name in names:
            del self._running[name]
            self._watched.pop(name, None)

    def step(self) -> list[Rollout]:
        # vLLM labels tokens as it reads them back, and it may have launched a pass ahead under the earlier weights.
        if not any(batch is earlier for batch in self._launched() for earlier in self._launched_earlier):
            self._launched_earlier, self._label = [], self._version
            self._engine.set_weight_version(str(self._version))
        self.passes += 1
        ends = ((output, self._end_of_stop_string(output)) for output in self._engine.step())
        ended = [(output, end) for output, end in ends if output.finished or end]
        rollouts = [self._rollout(*self._running.pop(output.request_id), output, end) for output, end in ended]
        if stopped := [output.request_id for output, _ in ended if not output.finished]:
            self._engine.abort_request(stopped)
        return rollouts

    @contextmanager
    def without_drafts(self) -> Iterator[None]:
        lengths = self._scheduler.dynamic_sd_lookup
        self._scheduler.dynamic_sd_lookup = [0] * len(lengths)
        yield
        self._scheduler.dynamic_sd_lookup = lengths

    def load_weights(self, weights: NamedTensors, version: int) -> None:
        with self._new_policy(version):
            self._llm.collective_rpc(vllm_weights.load_weights, args=(weights,))

    def load_adapter(self, folder: Path | None, version: int) -> None:
        with self._new_policy(version):
            if folder:
                self._adapter = LoRARequest("policy", 1, str(folder))
                self._engine.add_lora(self._adapter)
                self._llm.collective_rpc(vllm_weights.verify_adapter, args=(folder,))

    def rehearse_sync(self) -> None:
        with self._new_policy(0):
            self._llm.collective_rpc(vllm_weights.rehearse_sync)

    def rehearse_adapter(self, folder: Path) -> None:
        try:
            self.load_adapter(folder, 0)
        except Exception as error:
            advice = 'Set resources.sampler="torch", or train without LoRA.'
            raise SgpoError(f"vLLM cannot take adapters for this model. {advice} The cause: {error}") from error
        self.load_adapter(None, 0)

    def sleep(self) -> None:
        if self._sleeps and not self._asleep:
            self._llm.sleep(level=self._sleep_level)
            self._asleep = True

    @contextmanager
    def _new_policy(self, version: int) -> Iterator[None]:
        if self._on_gpu:
            torch.cuda.empty_cache()
        if self._asleep:
            self._llm.wake_up(tags=["weights"])
        if self._adapter:
            self._engine.remove_lora(self._adapter.lora_int_id)
            self._adapter = None
        yield
        if self._asleep:
            torch.cuda.empty_cache()
            self._llm.wake_up(tags=["kv_cache"])
            self._asleep = False
        # Unfinished samples keep their keys and values, so the prefix cache cannot be emptied. New prompts miss it.
        self._salt += 1
        self._version, self._launched_earlier = version, self._launched()

    def _launched(self) -> list[Any]:
        return list(self._engine.engine_core.engine_core.batch_queue or ())

    def _end_of_stop_string(self, output: Any) -> int | None:
        if output.request_id not in self._watched:
            return None
        (stops, versions), tokens = self._watched[output.request_id], output.outputs[0].token_ids
        end = stops.end(tokens, len(versions))
        versions += [self._label] * (len(tokens) - len(versions))
        return end

    def _rollout(self, number: int, index: int, output: Any, end: int | None) -> Rollout:
        [completion] = output.outputs
        if (reason := "stop" if end else completion.finish_reason) not in ("stop", "length"):
            raise SgpoError(f"vLLM ended a sample with {reason!r}.")
        tokens, flat = list(completion.token_ids), completion.logprobs
        values = flat.logprobs[:]
        # The sampled token comes first at each position.
        logprobs = [values[start] for start in flat.start_indices[:]]
        work = decoding_work(len(output.prompt_token_ids), output.num_cached_tokens or 0, len(tokens))
        if output.request_id in self._watched:
            _, versions = self._watched.pop(output.request_id)
        else:
            versions = [int(span.version) for span in completion.weight_versions for _ in range(span.start, span.end)]
        drafted = self._drafted(output, len(tokens[:end]))
        return Rollout(number, index, tokens[:end], logprobs[:end], reason == "stop", versions[:end], work, drafted)

    def _drafted(self, output: Any, tokens: int) -> Drafted:
        counts = output.outputs[0].spec_decode_metrics
        if not output.finished:
            # vLLM tells them only of a sample that it ends itself. Its scheduler knows that by a longer name.
            names = self._engine.output_processor.external_req_ids[output.request_id]
            counts = getattr(self._scheduler.requests.get(names[0]), "spec_decode_metrics", None)
        if not counts:
            return Drafted()
        accepted = sum(length * passes for length, passes in enumerate(counts.histogram))
        rejected = work_after(len(output.prompt_token_ids) + tokens // 2, 1) * (counts.num_draft_tokens - accepted)
        # The last pass may have accepted tokens past the answer's end.
        return Drafted(min(accepted, max(0, tokens - 1 - sum(counts.histogram))), rejected)


@contextmanager
def _keeping_forward_hooks(config: Any) -> Iterator[None]:
    """vLLM's Transformers backend patches the model's class, so that models built later skip their forward hooks."""
    body: Any = MODEL_MAPPING.get(type(config.get_text_config()), None)
    constructor = body.__init__
    try:
        yield
    finally:
        if isinstance(body, type):
            body.__init__ = constructor  # type: ignore[misc]


def _avoid_shared_memory() -> None:
    """The CPU build gives its segments the same name in every run, so a killed run's would block the next."""
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda _: False
