"""Lets sgpo replace a vLLM server's weights: `--worker-extension-cls sgpo_core.vllm_extension.Worker`."""

import json
from collections.abc import Callable
from pathlib import Path
from socket import gethostname
from typing import Any

from sgpo_core.errors import SgpoError
from sgpo_core.rollout import vllm_weights
from sgpo_core.rollout.checksums import Checksum, digests_of, recorded
from sgpo_core.rollout.transfer import Transfer


class Worker:
    """vLLM mixes this into its worker. `/collective_rpc` passes strings in, and dictionaries out."""

    _sgpo_label = ""
    """Names the weights. Empty for those that the server started with."""
    _sgpo_transfer: Transfer | None = None

    def sgpo_describe(self: Any) -> dict[str, Any]:
        place = {"host": gethostname(), "device": self.device.type}
        lora = {"lora_rank": self.lora_config.max_lora_rank if self.lora_config else 0}
        return place | lora | {"label": self._sgpo_label, "logprobs": self.model_config.logprobs_mode}

    def sgpo_load(self: Any, route: str, label: str) -> dict[str, Any]:
        """An empty label brings back the server's own model."""
        parallel = self.parallel_config
        member = 1 + parallel.data_parallel_index * parallel.world_size + parallel.rank
        self._sgpo_transfer = transfer = self._sgpo_transfer or Transfer(member, self.device)
        arrived: dict[str, Checksum] = {}

        def load() -> None:
            vllm_weights.load_weights(self, recorded(transfer.receive(json.loads(route)), arrived) if label else None)

        return _relabel(self, label, load) or {"digests": digests_of(arrived)}

    def sgpo_verify_adapter(self: Any, folder: str, label: str) -> dict[str, Any]:
        return _relabel(self, label, lambda: vllm_weights.verify_adapter(self, Path(folder)))

    def sgpo_rehearse(self: Any, label: str) -> dict[str, Any]:
        return _relabel(self, label, lambda: vllm_weights.rehearse_sync(self))


def _relabel(worker: Any, label: str, change: Callable[[], None]) -> dict[str, Any]:
    worker._sgpo_label = "half loaded"
    try:
        change()
    except SgpoError as error:
        # The server answers an exception with a bare 500, but it passes on only the first replica's results.
        if worker.parallel_config.data_parallel_index:
            raise
        return {"error": str(error)}
    worker._sgpo_label = label
    return {}
