"""Chooses devices and engines from the settings and what the machine has."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from sgpo_core.config.resources import ResourceSettings
from sgpo_core.config.train import TrainSettings
from sgpo_core.engines.layout import Layout, Server, host_device_name
from sgpo_core.errors import InputError
from sgpo_core.training.options import MemoryOptions


class Demands(NamedTuple):
    """What the training schedule asks of the engines."""

    asynchronous: bool = False
    continuous: bool = False

    @classmethod
    def of(cls, train: TrainSettings) -> "Demands":
        return cls(train.max_staleness > 0, train.continuous)


LOCK_STEP = Demands()


def accelerators() -> tuple[int, bool]:
    """How many CUDA devices are visible, and whether there is an Apple GPU."""
    import torch

    return torch.cuda.device_count(), torch.backends.mps.is_available()


def choose_layout(
    resources: ResourceSettings,
    cuda_devices: int | Sequence[int],
    has_mps: bool,
    nodes: int = 1,
    demands: Demands = LOCK_STEP,
    *,
    has_vllm: bool = True,
) -> Layout:
    """A function of its arguments alone, so it serves for any machine.

    `cuda_devices` is one host's, or those of each node of a named cluster.
    Where only a count of GPUs is asked for, `gpus` holds the first ones until `reserve_gpus` picks.
    """
    node_sizes = [cuda_devices] if isinstance(cuda_devices, int) else cuda_devices
    wanted, asynchronous = sum(node_sizes) if resources.gpus is None else resources.gpus, demands.asynchronous
    gpus = tuple(range(wanted)) if isinstance(wanted, int) else wanted
    on_mps = has_mps and resources.gpus in (None, 1)
    if on_mps:
        gpus = ()
    if gpus and not resources.cluster and max(gpus) >= sum(node_sizes):
        raise _too_few_gpus(wanted, sum(node_sizes))
    ranks, server = nodes * (len(gpus) or resources.cpu_ranks), resources.server
    if gpus or nodes > 1:
        samplers = resources.samplers_among(ranks, asynchronous)
    else:
        # One host's CPU has no devices to divide, so samplers are further processes.
        samplers = resources.samplers_among(2 * (resources.tensor_parallel or 1), asynchronous)
        ranks += samplers
    if samplers >= ranks:
        raise InputError(f"resources.samplers = {samplers} leaves none of the {ranks} devices for the learner.")
    learners, sampling = ranks - samplers, samplers or ranks
    sampler = None if server else resources.sampler or ("vllm" if gpus and has_vllm else "torch")
    learner = resources.learner or ("deepspeed" if learners > 1 else "torch")
    if learner == "torch" and learners > 1:
        raise InputError(f'The torch learner runs on one device, not {learners}. Set resources.learner="deepspeed".')
    if obstacle := resources.degrees.obstacle(learners):
        raise InputError(f"{obstacle}.")
    split = resources.replica_size(
        sampler == "vllm", sampling, *(node_sizes if resources.cluster else [ranks // nodes])
    )
    if split > 1 and (sampler != "vllm" or sampling % split):
        raise InputError(f"resources.tensor_parallel needs the vLLM sampler, and must divide the {sampling} ranks.")
    if resources.transfer == "nccl" and not gpus:
        raise InputError('resources.transfer="nccl" needs CUDA GPUs.')
    if resources.offload and learner != "deepspeed":
        raise InputError('resources.offload needs resources.learner="deepspeed".')
    precision, micro_batch_tokens, checkpointing = resources.learner_on(bool(gpus))
    # vLLM needs the same compiler, so where it runs there is one.
    compiles = bool(gpus) and sampler == "vllm" if resources.compile is None else resources.compile
    # Only the flash kernel, which needs bfloat16, is sure to take memory in proportion to the tokens.
    spends = bool(gpus) and precision == "bfloat16" and resources.activation_checkpointing is None
    memory = MemoryOptions(
        micro_batch_tokens, checkpointing, resources.zero_stage, resources.offload, *resources.degrees, compiles, spends
    )
    return Layout(
        device="cuda" if gpus else "mps" if on_mps and ranks == 1 and sampler == learner == "torch" else "cpu",
        gpus=gpus,
        ranks=ranks,
        nodes=nodes,
        cluster=resources.cluster,
        samplers=samplers,
        server=Server(server, resources.server_timeout_seconds) if server else None,
        transfer=resources.transfer,
        sampler=sampler,
        learner=learner,
        precision=precision,
        tensor_parallel=split,
        max_samples=resources.max_samples,
        draft_tokens=resources.drafts_on(sampler == "vllm" and not gpus),
        memory=memory,
        vllm=dict(resources.vllm),
        continuous=demands.continuous,
    )


def _too_few_gpus(wanted: int | tuple[int, ...], visible: int) -> InputError:
    asked = f"GPU {max(wanted)}" if isinstance(wanted, tuple) else f"{wanted} GPU{'s' * (wanted > 1)}"
    if not visible:
        advice = "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or set resources.gpus=0 for the CPU."
    elif isinstance(wanted, tuple):
        advice = "They are numbered from 0."
    else:
        advice = f"Set resources.gpus={visible}, and `sgpo estimate` says whether the run then fits."
        advice += " The recipe one-gpu is made for a single H100." if visible == 1 else ""
    seen = "1 CUDA device is" if visible == 1 else f"{visible} CUDA devices are"
    return InputError(f"resources.gpus asks for {asked}, but {seen} visible. {advice}")


@contextmanager
def reserve_gpus(candidates: Sequence[int], count: int, say: Callable[[str], None]) -> Iterator[tuple[int, ...]]:
    """Waits until `count` of the candidates are free of other sgpo runs on this host, and holds them."""
    # Not TMPDIR, which schedulers set for each job.
    folder = Path("/tmp") if os.name == "posix" else Path(tempfile.gettempdir())
    folder = Path(os.environ.get("SGPO_GPU_LOCKS", folder / "sgpo-gpus"))
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o777)
    waiting = False
    while True:
        # All or nothing, so that two runs never each hold half of what both need.
        with ExitStack() as held:
            taken: list[int] = []
            for gpu in candidates:
                name = host_device_name(gpu).replace("/", "-")
                with suppress(Timeout):
                    held.enter_context(FileLock(folder / f"{name}.lock", blocking=False, mode=0o666))
                    taken.append(gpu)
                if len(taken) == count:
                    yield tuple(taken)
                    return
        if not waiting:
            say(f"Waiting for {count} of GPUs {', '.join(map(str, candidates))}, which another run holds.")
        waiting = True
        time.sleep(1)
