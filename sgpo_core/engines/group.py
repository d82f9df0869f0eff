"""The worker group: it starts the engines when a stage first needs them, and knows which weights they hold."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from sgpo_core.config.resources import ResourceSettings
from sgpo_core.engines.failures import RankFailed
from sgpo_core.engines.hardware import Demands, accelerators, choose_layout, reserve_gpus
from sgpo_core.engines.host import installed, require_host
from sgpo_core.engines.layout import Base, Layout
from sgpo_core.engines.protocol import Engines, SavedState
from sgpo_core.engines.ray.job import NODES
from sgpo_core.engines.ray.placement import Placement, cluster_sizes, require_size
from sgpo_core.engines.ray.samplers import SamplerRanksEngines
from sgpo_core.engines.ray.server import ServerEngines
from sgpo_core.engines.ray.session import ray_session
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.training.groups import Group, Update
from sgpo_core.training.options import UpdateOptions


class WorkerGroup:
    def __init__(self, resources: ResourceSettings, say: Callable[[str], None], demands: Demands) -> None:
        self._resources, self._say, self._demands = resources, say, demands
        self._held = ExitStack()
        self._layout: Layout | None = None
        self._engines: Engines | None = None
        self._base: Base | None = None
        self._phase = ""
        self._trained: str | None = None
        """The key of the learner's state: a phase's key, or `PHASE-STEP` on the way."""

    def choose(self) -> Layout:
        """Refuses what the hardware cannot run, and names all that this host lacks. Other nodes check themselves."""
        resources = self._resources
        if not resources.cluster:
            layout = self._layout_on(*accelerators(), NODES.get())
            require_host(layout)
            return layout
        if NODES.get() > 1:
            raise InputError("resources.cluster names a Ray cluster, and torchrun starts one. Use one of the two.")
        self._held.enter_context(ray_session(resources.cluster))
        layout = self._layout_on(cluster_sizes("GPU"), False, 1)
        require_size(layout)
        return layout

    def reserve(self) -> Layout:
        """Chooses the engines and waits for the devices."""
        if self._layout is None:
            layout = self.choose()
            if layout.gpus and not layout.cluster:
                candidates = layout.gpus if isinstance(self._resources.gpus, tuple) else range(accelerators()[0])
                gpus = self._held.enter_context(reserve_gpus(candidates, len(layout.gpus), self._say))
                layout = replace(layout, gpus=gpus)
            self._placement = self._held.enter_context(closing(Placement(layout, self._say)))
            if layout.cluster:
                self._placement.reserve()
            self._say(f"Engines: {layout}.")
            self._layout = layout
        return self._layout

    def start(self, base: Base, logs: Path, scratch: Callable[[], Path]) -> bool:
        """Returns whether the engines are new."""
        # Runs may share the group, and each has a scratch folder of its own.
        self._scratch = scratch
        if new := self._engines is None or base != self._base:
            self._stop_engines()
            if not (layout := self.reserve()).in_process:
                self._say(f"Each rank logs to {logs}.")
            start = partial(
                start_engines, base=base, logs=logs, placement=self._placement, scratch=lambda: self._scratch()
            )
            if fault := self._start_trying_drafts(start, layout):
                # Only a new sampler is sure to hold nothing of a failed one. If it fails too, drafts were not at fault.
                self._stop_engines()
                self._engines = start(plain := replace(layout, draft_tokens=0))
                self._layout = plain
                self._say(f"Sampling goes on without drafts, since {fault}. resources.draft_tokens=0 skips this trial.")
            self._base = base
        return new

    @property
    def engines(self) -> Engines:
        assert self._engines is not None, "start comes first"
        return self._engines

    def holds(self, key: str) -> bool:
        """Whether this state is in memory, so that nothing needs to be stored for it."""
        return self._trained == key

    def have_weights(self, key: str, files: Callable[[], tuple[str, str | None]]) -> None:
        """For sampling. Unless they are in memory, `files` is asked for their folder and any adapter."""
        if not self.holds(key):
            self._trained = None
            self.engines.use_weights(*files())

    def have_state(
        self,
        phase: str,
        key: str,
        files: Callable[[], tuple[UpdateOptions, SavedState | None]],
        step: int,
    ) -> None:
        """For training this phase from the state with this key."""
        self._phase = phase
        if not self.holds(key):
            self._trained = None
            self.engines.start_training(*files(), step)

    def update(self, groups: Sequence[Group], step: int, progress: float = 0.0) -> Update:
        self._trained = None
        update = self.engines.update(groups, step, progress)
        self._trained = f"{self._phase}-{step:08}"
        return update

    def sync(self, version: int) -> None:
        self.engines.sync(version)

    def end_phase(self) -> None:
        self._trained = self._phase

    def end_run(self) -> None:
        """The next run may need other engines, and must not count on what these hold."""
        self._trained = None

    def close(self) -> None:
        with self._held:
            self._stop_engines()

    def _layout_on(self, cuda_devices: int | Sequence[int], has_mps: bool, nodes: int) -> Layout:
        layout = choose_layout(self._resources, cuda_devices, has_mps, nodes, self._demands, has_vllm=installed("vllm"))
        return replace(layout, threads=os.environ.get("OMP_NUM_THREADS"))

    def _start_trying_drafts(self, start: Callable[[Layout], Engines], layout: Layout) -> str | None:
        """Returns why the engines should start again without them."""
        try:
            self._engines = start(layout)
            return self._engines.fault_of_drafts() if layout.tries_drafts else None
        except (SgpoError, RuntimeError) as error:
            if isinstance(error, InputError) or not layout.tries_drafts:
                raise
            # A rank's traceback ends with its cause, and our own messages begin with theirs.
            lines = str(error).strip().splitlines() or [repr(error)]
            return f"the sampler failed with them ({lines[-1 if isinstance(error, RankFailed) else 0]})"

    def _stop_engines(self) -> None:
        engines, self._engines, self._trained = self._engines, None, None
        if engines is not None:
            engines.close()


def start_engines(layout: Layout, base: Base, logs: Path, placement: Placement, scratch: Callable[[], Path]) -> Engines:
    """One process imports no Ray."""
    if layout.in_process:
        from sgpo_core.engines.local import LocalEngines

        return LocalEngines(layout, base, f"cuda:{layout.gpus[0]}" if layout.gpus else layout.device)
    if layout.server:
        return ServerEngines(layout, base, logs, placement, scratch)
    if layout.samplers:
        return SamplerRanksEngines(layout, base, logs, placement, scratch)
    from sgpo_core.engines.ray.remote import RemoteEngines

    return RemoteEngines(layout, base, logs, placement)
