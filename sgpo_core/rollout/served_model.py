"""The model that a vLLM server holds."""

from filecmp import cmp
from pathlib import Path
from typing import NamedTuple, Self

from sgpo_core.errors import InputError
from sgpo_core.rollout.server_client import ServerClient


class ServedModel(NamedTuple):
    id: str
    root: str
    max_model_len: int

    @classmethod
    def at(cls, client: ServerClient) -> Self:
        listed = client.call("/v1/models")
        try:
            model = next(model for model in listed["data"] if not model.get("parent"))
            return cls(*(model[name] for name in cls._fields))
        except (KeyError, TypeError, AttributeError, StopIteration):
            raise InputError(f"{client.where} does not list its model as vLLM does. Check its address.") from None

    def is_that_of(self, folder: str, hub_name: str | None) -> bool:
        """By the weights where this host sees both folders, and else by the name."""
        ours, theirs = Path(folder), Path(self.root)
        if theirs.is_absolute() and theirs.is_dir():
            if theirs.samefile(ours):
                return True
            weights = [file.name for file in ours.glob("*.safetensors")]
            same = all((theirs / n).is_file() and cmp(ours / n, theirs / n, False) for n in ["config.json", *weights])
            if weights or not same:
                return same
        return bool({str(ours), hub_name} & {self.id, self.root})
