"""Weights to sample or train from, and the settings of the engines that change what they compute."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sgpo_core.config.resources import ResourceSettings
from sgpo_core.engines.hardware import accelerators
from sgpo_core.stages.model_source import ModelSource
from sgpo_core.stages.stage import Outcome, Stage
from sgpo_core.stages.workspace import Workspace

# These arguments of vLLM change memory, batching and logs. Any other may change a sample, and is in its key.
_SAME_SAMPLES = {
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "max_num_seqs",
    "max_num_batched_tokens",
    "enable_chunked_prefill",
    "enable_prefix_caching",
    "enable_sleep_mode",
    "enforce_eager",
    "disable_log_stats",
}


@dataclass(frozen=True, eq=False)
class Policy:
    """The model's own weights. Subclasses stand for those that training gave it."""

    workspace: Workspace
    model: ModelSource

    @property
    def key(self) -> str:
        return self.model.identity

    @property
    def after(self) -> Sequence[Outcome[Stage]]:
        return ()

    def prepare(self) -> None:
        """Makes them available. It may take locks and run other stages."""

    def folder(self) -> str:
        """The whole model, once it is prepared."""
        return self.model.with_weights()

    def files(self) -> tuple[str, str | None]:
        """The folder that a sampler loads, and the adapter beside it."""
        return self.workspace.base_folder(), None


def numerics(resources: ResourceSettings, *, sampling: bool) -> dict[str, Any]:
    """For keys. It is empty for default settings."""
    changed: dict[str, Any] = {}
    if resources.precision:
        on_gpus = accelerators()[0] if resources.gpus is None else resources.gpus
        # A key may not wait for a cluster to say whether it has GPUs.
        if resources.precision != ("bfloat16" if on_gpus else "float32") or (
            resources.cluster and resources.gpus is None
        ):
            changed["precision"] = resources.precision
    if sampling and (vllm := {name: value for name, value in resources.vllm.items() if name not in _SAME_SAMPLES}):
        changed["vllm"] = vllm
    return {"resources": changed} if changed else {}
