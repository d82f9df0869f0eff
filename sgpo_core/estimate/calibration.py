"""Measures this machine's rates, by timing the real engines on small random models."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any, Protocol

import psutil

from sgpo_core.estimate.architecture import Architecture, read_architecture
from sgpo_core.estimate.cluster import Device
from sgpo_core.estimate.published import model_config

# Enough weights to overflow the caches, and few enough to take seconds.
_PROBE_WEIGHTS, _WIDEST, _VOCABULARY = 16e6, 1024, 2048
_PROMPT, _ROWS, _STEPS = 2, 48, 6
_GROUP, _ANSWER = 8, 64
_PATIENCE_SECONDS = 0.7
# What a whole run holds beyond its engines, as measured with a model of negligible size.
_PIPELINE_BYTES = 80 * 2**20


class Probe(Protocol):
    """The sampler and the learner around one model. No answer stops early."""

    def sample(self, prompts: int, prompt_tokens: int, tokens: int) -> None: ...

    def update(self, rollouts: int, prompt_tokens: int, tokens: int) -> None: ...


Start = Callable[[str], AbstractContextManager[Probe]]


def calibrate_cpu(device: Device, model: Architecture, start: Start, notes: list[str]) -> Device:
    import torch

    # Threads that share a core with other work spin on each other, and would take minutes to measure nothing useful.
    threads, busy = torch.get_num_threads(), sum(psutil.cpu_percent(0.2, percpu=True)) / 100
    idle = max(1, min(threads, round((psutil.cpu_count() or 1) - busy)))
    if idle < threads:
        notes.append(f"This machine is busy, so it was measured with {idle} of its {threads} threads.")
    torch.set_num_threads(idle)
    try:
        return _measure(device, model, start)
    finally:
        torch.set_num_threads(threads)


def _measure(device: Device, model: Architecture, start: Start) -> Device:
    """Rates depend on a layer's sizes, so the probe has the layers of `model`, narrowed if they are large."""
    with _probe(start, layers=4, heads=1, kv_heads=1, head_dim=32, width=32, inner=32) as (probe, empty):
        layer = _step_seconds(probe, 1, 4 * _STEPS)[0] / empty.layers
        probe.update(2, _PROMPT, 2)
        runtime = psutil.Process().memory_info().rss

    scale = min(1.0, _WIDEST / model.width)
    width, inner, kv_heads = (max(1, round(size * scale)) for size in (model.width, model.inner, model.kv_heads))
    heads = kv_heads * max(1, round(model.heads * scale / kv_heads))
    layers = min(model.layers, max(1, round(_PROBE_WEIGHTS * model.layers / (model.per_token / 2 * scale**2))))
    with _probe(start, layers, heads, kv_heads, model.head_dim, width // heads * heads, inner) as (probe, small):
        (one, first), (many, _) = _step_seconds(probe, 1, 2 * _STEPS), _step_seconds(probe, _ROWS, _STEPS)
        least = _fastest(lambda: probe.update(2, _PROMPT, 1))
        full = _fastest(lambda: probe.update(_GROUP, _PROMPT, _ANSWER))

    weights, tokens = small.weights_read(1), _GROUP * _ANSWER
    row = _beyond(many, one) / (_ROWS - 1)
    return replace(
        device,
        flops=3 * small.forward(tokens, tokens * _ANSWER / 2, tokens) / _beyond(full, least),
        decode_flops=small.forward(1, 0, 1) / row,
        bandwidth=4 * weights / _beyond(one, layers * layer + row),
        layer_seconds=layer,
        optimizer_seconds=_beyond(least, 3 * layers * layer) / small.parameters,
        setup_seconds=_beyond(first, one) / weights,
        runtime_bytes=runtime + _PIPELINE_BYTES,
    )


def calibrate_gpu(device: Device) -> Device:
    """Products and copies alone, since vLLM takes minutes to start."""
    import torch

    if not torch.cuda.is_available():
        return device
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")

    def each(job: Callable[[], object], times: int) -> float:
        def repeat() -> None:
            for _ in range(times):
                job()
            torch.cuda.synchronize()

        return _fastest(repeat) / times

    # Assumed: a model's pass sustains two thirds of a bare product's rate.
    flops = 2 / 3 * 2 * len(matrix) ** 3 / each(lambda: matrix @ matrix, 10)
    bandwidth = 2 * matrix.nbytes / each(matrix.clone, 100)
    return replace(device, flops=flops, decode_flops=flops, bandwidth=bandwidth, optimizer_seconds=28 / bandwidth)


@contextmanager
def _probe(
    start: Start, layers: int, heads: int, kv_heads: int, head_dim: int, width: int, inner: int
) -> Iterator[tuple[Probe, Architecture]]:
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    vocabulary = _VOCABULARY if width > 32 else 128
    sizes = model_config("llama", layers, width, inner, heads, kv_heads, head_dim, vocabulary, tied=True)
    config: Any = AutoConfig.for_model(**sizes)
    with TemporaryDirectory(prefix="sgpo-probe-") as folder:
        # `save_pretrained` would import DeepSpeed, which takes seconds and memory that a run does not.
        weights = AutoModelForCausalLM.from_config(config).named_parameters()
        save_file(dict(weights), f"{folder}/model.safetensors", {"format": "pt"})
        config.save_pretrained(folder)
        with start(folder) as probe:
            yield probe, read_architecture(sizes)


def _step_seconds(probe: Probe, rows: int, steps: int) -> tuple[float, float]:
    """Of a decoding step, and of a call's first step with all that comes before it."""
    first = _fastest(lambda: probe.sample(rows, _PROMPT, 1))
    return _beyond(_fastest(lambda: probe.sample(rows, _PROMPT, 1 + steps)), first) / steps, first


def _fastest(job: Callable[[], object]) -> float:
    """The first try warms up, and other processes only ever add time."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 5 and sum(times) < _PATIENCE_SECONDS):
        started = perf_counter()
        job()
        times.append(perf_counter() - started)
    return min(times)


def _beyond(whole: float, part: float) -> float:
    """Noise must not make a rate negative or endless."""
    return max(whole - part, whole / 20)
