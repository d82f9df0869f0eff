"""A worker that runs vLLM's own model on a CPU, with plain torch in place of the attention and sampling kernels.

It knows only what the scheduler tells it, and keeps keys and values in the scheduler's blocks. So stale weights, a
stale prefix cache and memory that a sleep gave up all show in the log-probs, as they would on a GPU.
Drafts come from the real speculator, whose kernels run in Triton's interpreter.
"""

from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.config import get_layers_from_vllm_config, set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.forward_context import set_forward_context
from vllm.lora.layers import LoRAMapping
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.cpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.gpu.spec_decode import init_speculator
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase


@dataclass
class Sequence:
    tokens: list[int]
    blocks: list[list[int]]
    """For each group of layers."""
    sampling: Any
    adapter: Any
    start: int
    end: int = 0
    """The pass under way computes the positions from `start` up to here."""
    draft: list[int] = field(default_factory=list)

    @property
    def drawing(self):
        """The positions of this pass that give a token. Of a prompt, only the last does."""
        return range(len(self.tokens) - 1, self.end)

    def go_on(self, rows_of_logits):
        """The tokens that it draws, with their log-probs, for as long as they are those of its draft."""
        drawn = []
        for logits, guess in zip(rows_of_logits, [*self.draft, None], strict=False):
            drawn.append(self._draw(logits))
            self.tokens.append(drawn[-1][0])
            if self.tokens[-1] != guess:
                break
        return drawn

    def _draw(self, logits):
        """As on a GPU, the seed and the position alone decide the noise."""
        logprobs = (logits.float() / self.sampling.temperature).log_softmax(-1).numpy()
        assert np.isfinite(logprobs).all(), "the pass read memory that holds nothing"
        noise = np.random.default_rng([self.sampling.seed, len(self.tokens)]).gumbel(size=len(logprobs))
        token = int((logprobs + noise).argmax())
        return token, logprobs[token]


class Drafter:
    """Keeps what the GPU's model runner keeps for a speculator, and calls it as that does."""

    def __init__(self, config):
        slots, length = config.scheduler_config.max_num_seqs, config.model_config.max_model_len
        self._states = SimpleNamespace(
            req_id_to_index={},
            prompt_len=SimpleNamespace(np=np.zeros(slots, int)),
            total_len=SimpleNamespace(gpu=torch.zeros(slots, dtype=torch.int32)),
            all_token_ids=SimpleNamespace(gpu=torch.zeros(slots, length, dtype=torch.int32)),
        )
        self._speculator, self._slots = init_speculator(config, torch.device("cpu"), self._states), set(range(slots))

    def follow(self, scheduled):
        places = self._states.req_id_to_index
        self._speculator.on_requests_finished(scheduled.finished_req_ids)
        for name in scheduled.finished_req_ids | set(scheduled.preempted_req_ids or ()):
            places.pop(name, None)
        for new in scheduled.scheduled_new_reqs:
            places[new.req_id] = slot = min(self._slots - set(places.values()))
            self._states.prompt_len.np[slot] = new.prompt_len
            self._speculator.add_request(slot, new)

    def propose(self, batch, sampled, wanted):
        states = self._states
        slots = torch.tensor([states.req_id_to_index[name] for name in batch], dtype=torch.int32)
        for slot, own in zip(slots, batch.values(), strict=True):
            states.total_len.gpu[slot] = len(own.tokens)
            states.all_token_ids.gpu[slot, : len(own.tokens)] = torch.tensor(own.tokens)
        if wanted:
            last = states.all_token_ids.gpu.gather(1, (states.total_len.gpu[:, None].long() - 1).clamp(min=0)).long()
            inputs, counts = SimpleNamespace(num_reqs=len(slots), idx_mapping=slots), torch.tensor(sampled).int()
            drafts = self._speculator.propose(inputs, None, None, None, None, counts, None, last, None, None, None)
            for own, draft in zip(batch.values(), drafts.tolist(), strict=True):
                own.draft = draft


class PlainWorker(WorkerBase):
    def init_device(self):
        self.device, world = torch.device("cpu"), self.parallel_config.world_size
        init_distributed_environment(world, self.rank, local_rank=self.local_rank, backend="gloo")
        ensure_model_parallel_initialized(world, 1)
        self.sequences, self.batch, self.cache, self.offloaded = {}, {}, {}, []
        self.asleep, self.sleep_level, self.preemptions = set(), None, 0
        self.drafter, self.fed = Drafter(self.vllm_config) if self.speculative_config else None, 0

    def load_model(self, **_):
        with set_current_vllm_config(self.vllm_config):
            self.model = get_model(vllm_config=self.vllm_config)
            if self.lora_config:
                self.adapters = LRUCacheWorkerLoRAManager(self.vllm_config, self.device, self.model.embedding_modules)
                self.model = self.adapters.create_lora_manager(self.model, self.vllm_config)

    def get_model(self):
        return self.model

    def get_supported_tasks(self):
        return ("generate",)

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def reset_encoder_cache(self):
        pass

    def determine_available_memory(self):
        return 2**24

    def get_kv_cache_layer_configs(self):
        with set_current_vllm_config(self.vllm_config):
            return get_kv_cache_layer_configs(self.vllm_config)

    def get_supported_kv_cache_layouts(self):
        with set_current_vllm_config(self.vllm_config):
            return super().get_supported_kv_cache_layouts()

    def initialize_from_config(self, config):
        layers = get_layers_from_vllm_config(self.vllm_config, Attention)
        for index, group in enumerate(config.kv_cache_groups):
            for name in layers.keys() & group.layer_names:
                layer = layers[name]
                shape = (2, config.num_blocks, group.block_size, layer.num_kv_heads, layer.head_size)
                self.cache[name] = torch.full(shape, torch.nan, dtype=self.model_config.dtype)
                layer.forward = partial(self._attend, layer, index)

    def reload_weights(self, weights_iterator):
        assert "weights" not in self.asleep
        with set_current_vllm_config(self.vllm_config):
            reload_weights(self.vllm_config, self.model, weights_iterator, None, True)

    def add_lora(self, lora_request):
        assert "weights" not in self.asleep
        return self.adapters.add_adapter(lora_request)

    def remove_lora(self, lora_id):
        assert "weights" not in self.asleep
        return self.adapters.remove_adapter(lora_id)

    def sleep(self, level):
        self.asleep, self.sleep_level = {"weights", "kv_cache"}, level
        self.offloaded = [(weight, weight.detach().clone()) for weight in self.model.parameters() if level == 1]
        for tensor in (*self.model.parameters(), *self.cache.values()):
            tensor.data.fill_(torch.nan)

    def wake_up(self, tags):
        self.asleep -= set(tags)
        if "weights" in tags:
            for weight, copy in self.offloaded:
                weight.data.copy_(copy)

    def execute_model(self, scheduled):
        self._follow(scheduled)
        if not self.batch:
            return EMPTY_MODEL_RUNNER_OUTPUT
        assert not self.asleep
        self.logits = self._forward(list(self.batch.values()))
        return None

    def sample_tokens(self, _grammar):
        drawn = [own.go_on(logits) for own, logits in zip(self.batch.values(), self.logits, strict=True)]
        counts, flat = [len(own) for own in drawn], np.array([pair for own in drawn for pair in own]).reshape(-1, 2)
        if self.drafter:
            self.drafter.propose(self.batch, counts, self.drafts_wanted)
        logprobs = LogprobsLists(flat[:, :1].astype(int), flat[:, 1:], np.ones(len(flat), int), np.cumsum([0, *counts]))
        return ModelRunnerOutput(list(self.batch), [[token for token, _ in own] for own in drawn], logprobs)

    def _follow(self, scheduled):
        if self.drafter:
            self.drafter.follow(scheduled)
        self.drafts_wanted, self.fed = (
            scheduled.num_spec_tokens_to_schedule,
            self.fed + scheduled.total_num_scheduled_tokens,
        )
        self.preemptions += len(scheduled.preempted_req_ids or ())
        for new in scheduled.scheduled_new_reqs:
            tokens, blocks = list(new.prefill_token_ids), [list(own) for own in new.block_ids]
            self.sequences[new.req_id] = Sequence(
                tokens, blocks, new.sampling_params, new.lora_request, new.num_computed_tokens
            )
        known = scheduled.scheduled_cached_reqs
        for name, computed, added in zip(known.req_ids, known.num_computed_tokens, known.new_block_ids, strict=True):
            # A scheduler that works ahead takes all drafts for accepted, until it hears otherwise.
            self.sequences[name].start = min(computed, len(self.sequences[name].tokens) - 1)
            for blocks, more in zip(self.sequences[name].blocks, added or (), strict=False):
                blocks += more
        self.batch = {name: self.sequences[name] for name in scheduled.num_scheduled_tokens}
        for name, own in self.batch.items():
            own.end = own.start + scheduled.num_scheduled_tokens[name]
            own.draft = own.draft[: len(scheduled.scheduled_spec_decode_tokens.get(name, ()))]

    @torch.no_grad()
    def _forward(self, batch):
        """For each sequence, the logits from which it draws."""
        places = [(own, position) for own in batch for position in range(own.start, own.end)]
        drawing = [row for row, (own, position) in enumerate(places) if position in own.drawing]
        if self.lora_config:
            ids = [own.adapter.lora_int_id if own.adapter else 0 for own, _ in places]
            mapping = LoRAMapping(ids, [ids[row] for row in drawing])
            self.adapters.set_active_adapters({own.adapter for own in batch if own.adapter}, mapping)
        tokens, positions = torch.tensor([((own.tokens + own.draft)[position], position) for own, position in places]).T
        with set_forward_context(None, self.vllm_config):
            hidden = self.model(input_ids=tokens, positions=positions)
        return self.model.compute_logits(hidden[drawing]).split([len(own.drawing) for own in batch])

    def _attend(self, layer, group, *projections):
        query, key, value = (each.reshape(len(each), -1, layer.head_size) for each in projections)
        block_size, cache = self.cache[layer.layer_name].shape[2], self.cache[layer.layer_name].flatten(1, 2)
        slots = [
            (torch.tensor(own.blocks[group])[:, None] * block_size + torch.arange(block_size)).flatten()
            for own in self.batch.values()
        ]
        batch = list(zip(self.batch.values(), slots, strict=True))
        # All write before any reads, since a sequence may share blocks that another fills in this same pass.
        cache[:, torch.cat([slots[own.start : own.end] for own, slots in batch])] = torch.stack([key, value])
        outputs = []
        for (own, slots), queries in zip(batch, query.split([own.end - own.start for own, _ in batch]), strict=True):
            window = layer.sliding_window or own.end
            seen = torch.arange(max(0, own.start - window + 1), own.end)
            distance = torch.arange(own.start, own.end)[:, None] - seen
            heads = (each.transpose(0, 1) for each in (queries, *cache[:, slots[seen]]))
            mask = (distance >= 0) & (distance < window)
            outputs.append(scaled_dot_product_attention(*heads, mask, scale=layer.impl.scale, enable_gqa=True))
        return torch.cat(outputs, 1).transpose(0, 1).flatten(1)
