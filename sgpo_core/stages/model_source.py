"""Finds a model, in a folder or on the hub, and says what identifies it. Loads no weights."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from sgpo_core.config.architectures import text_part
from sgpo_core.cost.shape import Shape, read_shape
from sgpo_core.errors import DownloadError, InputError, SgpoError
from sgpo_core.rollout.sampler import Decoding
from sgpo_core.rollout.stop_strings import StopStrings
from sgpo_core.stages.weight_files import adapter_fault, weight_files, weights_fault
from sgpo_core.store.digests import digest, file_digest

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt", "*.py"]
_NESTED = ["*/*"]
# For models whose configuration names no limit.
_UNLIMITED_CONTEXT = 2**17
_CONTEXT_FIELDS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


@dataclass(frozen=True)
class ModelSource:
    name: str
    folder: Path
    identity: str
    """The hub's commit, or a digest of the files."""
    trust_remote_code: bool = False
    repository: str | None = None
    stamps: frozenset[tuple[Any, ...]] = frozenset()
    """Of a folder's files, from just before they were hashed."""

    def require_unchanged(self) -> None:
        """Engines and tokenizers read the files later than the key was made."""
        if not self.repository and (changed := self.stamps ^ _stamps(self.folder)):
            raise SgpoError(
                f"{min(changed)[0]} of the model {self.name} changed during the run, so nothing more is stored. "
                "Restore it to resume, or run the same command to use the model as it is now."
            )

    def prompt_room(self, max_tokens: int, setting: str, wanted: int | None) -> int:
        """The longest prompt that leaves an answer of this length room in the context."""
        context = self.context or _UNLIMITED_CONTEXT
        if max_tokens + (wanted or 1) > context:
            prompt = f"data.max_prompt_tokens = {wanted}" if wanted else "a prompt"
            raise InputError(
                f"{setting} = {max_tokens} and {prompt} cannot fit the context of {self.name}, "
                f"which is {context} tokens."
            )
        return wanted or context - max_tokens

    @cached_property
    def config(self) -> dict[str, Any]:
        return self._json("config.json")

    @property
    def context(self) -> int | None:
        config = text_part(self.config)
        return next((config[name] for name in _CONTEXT_FIELDS if config.get(name)), None)

    @property
    def kv_heads(self) -> int:
        """0 where the config has another name for them."""
        config = text_part(self.config)
        return int(config.get("num_key_value_heads") or config.get("num_attention_heads") or 0)

    @property
    def vocabulary(self) -> int:
        """The rows of its embeddings, which may be more than its tokenizer has tokens."""
        return int(text_part(self.config).get("vocab_size") or len(self.tokenizer))

    @cached_property
    def shape(self) -> Shape:
        with self._explained("build"):
            return read_shape(str(self.folder), self.trust_remote_code)

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        with self._explained("load the tokenizer of"):
            tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)
        # Without its files, transformers builds a tokenizer that knows only special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(f"The model {self.name} has no tokenizer files.")
        return tokenizer

    def stop_ids(self, stop: tuple[str, ...]) -> tuple[int, ...]:
        """Every EOS id that the model's files name, and the recipe's stop tokens."""
        ids: list[int] = []
        named = (own.get("eos_token_id") for own in (self._generation, self.config, text_part(self.config)))
        for eos in (*named, self.tokenizer.eos_token_id):
            ids += eos if isinstance(eos, list) else [] if eos is None else [eos]
        ids += self.stop_tokens(stop).values()
        if not ids:
            raise InputError(f"The model {self.name} names no EOS token. Give one in sampling.stop.")
        return tuple(sorted(set(ids)))

    def stop_tokens(self, stop: tuple[str, ...]) -> dict[str, int]:
        """Those of these strings that are one token, with its id."""
        encoded = {text: self.tokenizer.encode(text, add_special_tokens=False) for text in stop}
        return {text: tokens[0] for text, tokens in encoded.items() if len(tokens) == 1}

    def decoding(self, max_tokens: int, stop: tuple[str, ...], temperature: float, top_p: float = 1.0) -> Decoding:
        longer = tuple(sorted(set(stop) - self.stop_tokens(stop).keys()))
        strings = self.stop_strings(longer) if longer else None
        return Decoding(max_tokens, self.stop_ids(stop), temperature, top_p, strings)

    def stop_strings(self, strings: tuple[str, ...]) -> StopStrings:
        return StopStrings(strings, str(self.folder), self.trust_remote_code)

    def with_weights(self) -> str:
        """The folder, once its weights are there."""
        with self._explained("find the weights of"):
            if self.repository and not all(map(Path.is_file, weight_files(self.folder))):
                _download(self.repository, self.identity, ["model*.safetensors"])
            fault = weights_fault(self.folder, self.config)
        if fault:
            self.require_unchanged()
            raise InputError(f"The model {self.name} {fault}")
        return str(self.folder)

    def describe_into(self, folder: Path, stop_ids: tuple[int, ...]) -> None:
        """Writes what trained weights need beside them to open as a model."""
        self.tokenizer.save_pretrained(folder)
        (folder / "config.json").write_text(json.dumps(_in_float32(self.config) | {"dtype": "float32"}, indent=1))
        (folder / "generation_config.json").write_text(json.dumps(self._generation | {"eos_token_id": stop_ids}))
        for pattern in ("*processor_config.json", *["*.py"] * self.trust_remote_code):
            for file in self.folder.glob(pattern):
                (folder / file.name).write_bytes(file.read_bytes())

    def require_embeddings(self, largest_token: int) -> None:
        if largest_token >= (size := self.vocabulary):
            raise InputError(
                f"A prompt has the token {self.tokenizer.decode([largest_token])!r} (id {largest_token}), but the "
                f"model {self.name} has only {size} embeddings. Its tokenizer got tokens that its weights did not."
            )

    @property
    def _generation(self) -> dict[str, Any]:
        return self._json("generation_config.json") if (self.folder / "generation_config.json").exists() else {}

    def _json(self, name: str) -> dict[str, Any]:
        with self._explained(f"read {name} of"):
            return dict(json.loads((self.folder / name).read_bytes()))

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"Cannot {action} the model {self.name}: {error}") from error


def find_model(name: str, trust_remote_code: bool = False) -> ModelSource:
    """A hub model that was fetched before stays at that revision, so cached runs need no network."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if fault := adapter_fault(folder):
            raise InputError(f"The model folder {folder} {fault}")
        if not (folder / "config.json").is_file():
            raise InputError(f"The model folder {folder} has no config.json.")
        stamps = _stamps(folder)
        identity = digest({file: file_digest(folder / file) for file, *_ in stamps})
        return ModelSource(name, folder.absolute(), identity, trust_remote_code, stamps=stamps)
    if name.startswith((".", "/", "~")) or name.partition("@")[0].count("/") > 1 or folder.exists():
        raise InputError(f"The model {name} is not a folder that exists.")
    repository, _, revision = name.partition("@")
    folder = _fetched(repository, revision or None) or _download(repository, revision or None, _SMALL_FILES)
    return ModelSource(name, folder, folder.name, trust_remote_code, repository)


def _in_float32(config: dict[str, Any]) -> dict[str, Any]:
    """Trained weights are plain float32, whatever the base's were. A multimodal model says so for each part."""
    return {
        name: "float32" if name == "dtype" else _in_float32(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in ("torch_dtype", "quantization_config")
    }


def _stamps(folder: Path) -> frozenset[tuple[Any, ...]]:
    files = (file for pattern in (*_SMALL_FILES, "*.safetensors") for file in folder.glob(pattern) if file.is_file())
    found = {file.name: file.stat() for file in files if file.name != "manifest.json"}
    return frozenset((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in found.items())


def _fetched(repository: str, revision: str | None) -> Path | None:
    """The hub's client refuses a snapshot that it knows to be half downloaded."""
    from huggingface_hub import snapshot_download

    with suppress(OSError, ValueError):
        folder = Path(
            snapshot_download(
                repository,
                revision=revision,
                allow_patterns=_SMALL_FILES,
                ignore_patterns=_NESTED,
                local_files_only=True,
            )
        )
        if (folder / "config.json").is_file() and any(folder.glob("tokenizer*")):
            return folder
    return None


def _download(repository: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HfHubHTTPError

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns, ignore_patterns=_NESTED))
    except Exception as error:
        answer = next((cause for cause in (error, error.__cause__) if isinstance(cause, HfHubHTTPError)), None)
        status = answer.response.status_code if answer else None
        if status in (400, 401, 403, 404) or (isinstance(error, ValueError) and not isinstance(error, OSError)):
            raise InputError(
                f"The model {repository} is no folder or run, nor open to you on the hub ({status or error}). "
                "Check its name; a gated or private model needs HF_TOKEN."
            ) from None
        reason = status or type(error.__cause__ or error).__name__
        raise DownloadError(
            f"The model {repository} is no folder or run, and could not be downloaded ({reason})."
        ) from None
