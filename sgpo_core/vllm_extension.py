"""Lets sgpo replace a vLLM server's weights: `--worker-extension-cls sgpo_core.vllm_extension.Worker`."""

import json
from socket import gethostname
from typing import Any

from sgpo_core.errors import SgpoError
from sgpo_core.rollout.checksums import Checksums
from sgpo_core.rollout.transfer import Transfer
from sgpo_core.rollout.vllm_weights import converted, read_back, repack_tied_head


class Worker:
    """vLLM mixes this into its worker. `/collective_rpc` passes strings in, and dictionaries out."""

    _sgpo_label = ""
    """Names the weights. Empty for those that the server started with."""
    _sgpo_transfer: Transfer | None = None

    def sgpo_describe(self: Any) -> dict[str, Any]:
        place = {"host": gethostname(), "device": self.device.type}
        return place | {"label": self._sgpo_label, "logprobs": self.model_config.logprobs_mode}

    def sgpo_load(self: Any, route: str, label: str) -> dict[str, Any]:
        """An empty label brings back the server's own model."""
        parallel, sent = self.parallel_config, Checksums()
        member = 1 + parallel.data_parallel_index * parallel.world_size + parallel.rank
        self._sgpo_transfer = transfer = self._sgpo_transfer or Transfer(member)
        self._sgpo_label = "half loaded"
        try:
            weights = converted(transfer.receive(json.loads(route)), self.model_config.dtype, sent) if label else None
            self.reload_weights(weights_iterator=weights)
            if self.device.type == "cpu":
                repack_tied_head(self.get_model())
            if label:
                sent.verify(read_back(self.get_model()))
        except SgpoError as error:
            # The server answers an exception with a bare 500, but it passes on only the first replica's results.
            if parallel.data_parallel_index:
                raise
            return {"error": str(error)}
        self._sgpo_label = label
        return {"sums": dict(transfer.checksums.sums)}
