"""A vLLM server as the sampler. With sgpo's worker extension it also takes new weights."""

import json
import threading
from pathlib import Path
from socket import gethostname
from typing import Any
from uuid import uuid4

from sgpo_core.errors import InputError, SgpoError
from sgpo_core.rollout.served_model import ServedModel
from sgpo_core.rollout.server_client import LOAD_ADAPTER, Refused, ServerClient
from sgpo_core.rollout.server_queue import ServerQueue

_FOR_TRAINING = (
    "Start it with VLLM_SERVER_DEV_MODE=1, --worker-extension-cls sgpo_core.vllm_extension.Worker "
    "and --logprobs-mode processed_logprobs."
)
_FOR_ADAPTERS = "For LoRA, start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora and --max-lora-rank >= {}."
_ADAPTER = "sgpo-adapter"


class ServerSampler:
    def __init__(self, client: ServerClient, base: str, base_name: str, lora_rank: int | None) -> None:
        """`base` is the base model's folder, and `base_name` its name on the hub."""
        self._client, self._where, self.host = client, client.where, client.http.base_url.host
        self._base, self._base_name, self._lora_rank = base, base_name, lora_rank
        self._label, self._relabelling = "", threading.Lock()
        self._folder: str | None = None
        """Where the weights under `_label` came from, or None if that is unknown or they are a learner's."""
        try:
            self._model = ServedModel.at(self._client)
            self._extension = self._describe_if_extended()
        except BaseException:
            self.close()
            raise
        self.queue = ServerQueue(client, self._model.id, self._model.max_model_len, self._require_unchanged)

    def use_weights(self, folder: str, adapter: str | None = None, version: int = 0) -> None:
        if folder != self._folder or self._held_label() != self._label:
            self._replace_weights(folder)
        self._folder, self.queue.version, self.queue.model = folder, version, self._model.id
        if adapter:
            self._load_adapter(str(Path(adapter).absolute()))

    def rehearse_sync(self) -> None:
        self.require_training()
        self.use_weights(self._base)
        self._change("sgpo_rehearse", label=self._label)

    def require_training(self) -> None:
        self._require_base()
        if not self._extension or self._extension["logprobs"] != "processed_logprobs":
            raise InputError(f"{self._where} is not set up for training. {_FOR_TRAINING}")

    def receivers(self, device: str) -> int:
        """How many would join a broadcast from this kind of device."""
        alike = self._extension and self._extension["device"] == device
        return int(self._client.call("/get_world_size")["world_size"]) if alike else 0

    def shares_this_host(self) -> bool:
        return bool(self._extension and self._extension["host"] == gethostname())

    def receive_weights(self, route: dict[str, Any], version: int) -> list[dict[str, int]]:
        self._folder = None
        # A broadcast happens once, so only files can be asked for again.
        results = self._change("sgpo_load", json.dumps(route), label=uuid4().hex, retry="folder" in route)
        self.queue.version, self.queue.model = version, self._model.id
        return [result["digests"] for result in results]

    def close(self) -> None:
        self._client.close()

    def _replace_weights(self, folder: str) -> None:
        if self._serves(folder):
            if self._held_label():
                self._change("sgpo_load", "{}", label="")
            self._label = ""
        elif self._extension and folder != self._base:
            self._require_base()
            self.receive_weights({"folder": str(Path(folder).absolute())}, 0)
        else:
            raise self._wrong_model(folder)

    def _load_adapter(self, folder: str) -> None:
        advice = _FOR_ADAPTERS.format(self._lora_rank)
        if not self._extension:
            raise InputError(f"{self._where} cannot take an adapter. Serve the merged weights. Or: {_FOR_TRAINING}")
        if self._extension["lora_rank"] < (self._lora_rank or 1):
            raise InputError(f"{self._where} has no room for the adapter. {advice}")
        try:
            self._client.call(LOAD_ADAPTER, {"lora_name": _ADAPTER, "lora_path": folder, "load_inplace": True})
        except Refused as refusal:
            raise InputError(f"{refusal} {advice} It must see the store at the same path.") from None
        self._change("sgpo_verify_adapter", folder, label=uuid4().hex)
        self.queue.model = _ADAPTER

    def _require_unchanged(self) -> None:
        with self._relabelling:
            unchanged = ServedModel.at(self._client) == self._model and self._held_label() == self._label
        if not unchanged:
            raise SgpoError(f"{self._where} changed its weights meanwhile. It was restarted, or another run uses it.")

    def _serves(self, folder: str) -> bool:
        return self._model.is_that_of(folder, self._base_name if folder == self._base else None)

    def _require_base(self) -> None:
        if not self._serves(self._base):
            raise self._wrong_model(self._base)

    def _wrong_model(self, folder: str) -> InputError:
        serves = f"{self._where} serves {self._model.root}, and this stage samples from"
        if folder == self._base:
            return InputError(f"{serves} {self._base_name or folder}. Serve that.")
        return InputError(f"{serves} {folder}. Serve that, or let sgpo load it. {_FOR_TRAINING}")

    def _describe_if_extended(self) -> dict[str, Any] | None:
        """A passing fault must not pass for a plain server, whose weights nobody can have replaced."""
        try:
            return self._describe(retry=False)
        except Refused as refusal:
            if refusal.status in (401, 403, 404, 405) or "sgpo_describe" in str(refusal):
                return None
        return self._describe()

    def _held_label(self) -> str:
        return self._describe()["label"] if self._extension else ""

    def _describe(self, retry: bool = True) -> dict[str, Any]:
        return dict(self._client.call("/collective_rpc", {"method": "sgpo_describe"}, retry=retry)["results"][0])

    def _change(self, method: str, *arguments: str, label: str, retry: bool = True) -> list[dict[str, Any]]:
        order = {"method": method, "args": [*arguments, label]}
        with self._relabelling:
            results: list[dict[str, Any]] = self._client.call("/collective_rpc", order, retry=retry)["results"]
            self._label = label
        if errors := [result["error"] for result in results if "error" in result]:
            raise SgpoError(f"{self._where}: {errors[0]}")
        if not self._client.call("/reset_prefix_cache?reset_running_requests=true", {}).get("success", True):
            raise SgpoError("The weight sync failed: vLLM kept its prefix cache, which holds the old policy's keys.")
        return results
