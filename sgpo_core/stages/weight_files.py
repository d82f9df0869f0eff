"""Says what is wrong with a model's weights before anything tries to load them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

_ADAPTER = "adapter_config.json"
_MERGE = "Merge it into its base with peft's merge_and_unload, and save the result in a folder of its own."


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    names = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else ["model.safetensors"]
    return [folder / name for name in sorted(set(names))]


def adapter_fault(folder: Path) -> str | None:
    if not (folder / _ADAPTER).is_file():
        return None
    beside = (
        " beside its weights, which samplers and learners would not all apply"
        if (folder / "config.json").is_file()
        else ""
    )
    return f"holds a LoRA adapter{beside or ', and no whole model'}. {_MERGE}"


def weights_fault(folder: Path, config: Mapping[str, Any]) -> str | None:
    quantisation = config.get("quantization_config") or {}
    if quantisation.get("quant_method") == "bitsandbytes" or {"load_in_4bit", "load_in_8bit"} & quantisation.keys():
        return "is quantised with bitsandbytes, and such weights cannot be trained here. Use the unquantised model."
    files = weight_files(folder)
    if missing := [file.name for file in files if not file.is_file()]:
        if missing == ["model.safetensors"]:
            return "has no safetensors weights. Pickled ones are never loaded."
        return f"lacks {missing[0]}, which its index names. Download or copy it again."
    return next(filter(None, map(_file_fault, files)), None)


def _file_fault(file: Path) -> str | None:
    try:
        with safe_open(file, "numpy"):
            return None
    except SafetensorError as error:
        with file.open("rb") as stream:
            if stream.read(100).startswith(b"version https://git-lfs"):
                return f"has only a git-lfs pointer in place of {file.name}. Run `git lfs pull` in its folder."
        return f"has a {file.name} that is cut short or damaged ({error}). Download or copy it again."
