"""The worker group: started when a stage first needs a model, and closed when the flow ends."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from sgpo_core.cluster.hardware import accelerators, choose_layout, reserve_gpus
from sgpo_core.cluster.layout import Base, Layout
from sgpo_core.cluster.nodes import OTHER_NODES
from sgpo_core.cluster.remote import RemoteEngines
from sgpo_core.cluster.split import SplitEngines
from sgpo_core.config.resources import ResourceSettings

if TYPE_CHECKING:
    from sgpo_core.cluster.engines import Engines

    AnyEngines = Engines | RemoteEngines | SplitEngines


class WorkerGroup:
    def __init__(self, resources: ResourceSettings, say: Callable[[str], None], asynchronous: bool = False) -> None:
        self._resources, self._say, self._asynchronous = resources, say, asynchronous
        self._held = ExitStack()
        self._layout: Layout | None = None
        self._engines: AnyEngines | None = None
        self._base: Base | None = None
        self.trained_to: str | None = None
        """The key of the state that the learner and the sampler both hold, if they are training."""

    def choose(self) -> Layout:
        return choose_layout(self._resources, *accelerators(), OTHER_NODES.get().count, self._asynchronous)

    def reserve(self) -> Layout:
        """Chooses the engines and waits for the devices."""
        if self._layout is None:
            layout = self.choose()
            if layout.gpus:
                candidates = layout.gpus if isinstance(self._resources.gpus, tuple) else range(accelerators()[0])
                gpus = self._held.enter_context(reserve_gpus(candidates, len(layout.gpus), self._say))
                layout = replace(layout, gpus=gpus)
            self._say(f"Engines: {layout}.")
            if self._asynchronous and not layout.separate:
                self._say("No device only samples, so sampling and updates take turns despite train.max_staleness.")
            self._layout = layout
        return self._layout

    def engines(self, base: Base, logs: Path, scratch: Callable[[], Path]) -> "AnyEngines":
        if self._engines is None or base != self._base:
            self.stop_engines()
            layout = self.reserve()
            if layout.in_process:
                from sgpo_core.cluster.engines import Engines

                self._engines = Engines(layout, base, f"cuda:{layout.gpus[0]}" if layout.gpus else layout.device)
            else:
                self._say(f"Each rank logs to {logs}.")
                self._engines = (SplitEngines if layout.separate else RemoteEngines)(layout, base, logs)
            self._base = base
        if isinstance(self._engines, SplitEngines):
            # Runs may share the group, and each has a scratch folder of its own.
            self._engines.scratch = scratch
        return self._engines

    def stop_engines(self) -> None:
        engines, self._engines, self.trained_to = self._engines, None, None
        if engines is not None:
            engines.close()

    def close(self) -> None:
        with self._held:
            self.stop_engines()
