"""Where Ray puts the ranks: on the hosts that run the command, or wherever a named cluster has room."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import Any, NamedTuple

from sgpo_core.engines.layout import Layout
from sgpo_core.engines.ray.network import Watch, silence_at
from sgpo_core.engines.ray.node import NUMBER_LABEL
from sgpo_core.engines.ray.session import ray_session
from sgpo_core.errors import InputError

# Every node has this resource, even one that offers Ray no CPU.
_TOKEN_BUNDLE = {"memory": 1.0}
_PROMPT_SECONDS = 5


class Node(NamedTuple):
    id: str
    address: str
    port: int
    name: str


def cluster_sizes(resource: str) -> list[int]:
    """How many of "GPU" or "CPU" each node of the connected cluster has, for the nodes that have any."""
    import ray

    sizes = (int(node["Resources"].get(resource, 0)) for node in ray.nodes() if node["Alive"])
    return [size for size in sizes if size]


def require_size(layout: Layout) -> None:
    nodes = cluster_sizes(kind := "GPU" if layout.gpus else "CPU")
    has, split = f"The Ray cluster at {layout.cluster} has", layout.tensor_parallel
    if (missing := layout.ranks - sum(nodes)) > 0:
        setting = "resources.gpus" if layout.gpus else "resources.cpu_ranks or resources.samplers"
        raise InputError(
            f"{has} {sum(nodes)} {kind}s, and the run needs {layout.ranks}: {missing} missing. "
            f"Add nodes, or lower {setting}."
        )
    if (room := sum(size // split for size in nodes)) < layout.replicas:
        raise InputError(
            f"{has} room for {room} replicas of {split} {kind}s on one node each, and the run needs "
            f"{layout.replicas}. Its nodes have {', '.join(map(str, nodes))}. Lower resources.tensor_parallel."
        )


class Placement:
    """One placement group for all ranks. It starts Ray only when it is first used."""

    def __init__(self, layout: Layout, say: Callable[[str], None] = lambda _: None) -> None:
        self._layout, self.say, self._held = layout, say, ExitStack()
        self._resource = "GPU" if layout.gpus else "CPU"
        size, first = layout.tensor_parallel, layout.ranks - (layout.samplers or layout.ranks)
        # The ranks of a bundle are on one node.
        sizes = [1] * first + [size] * ((layout.ranks - first) // size)
        self._sizes = sizes if layout.cluster else [layout.ranks_per_node] * layout.nodes
        self._bundle_of = [bundle for bundle, count in enumerate(self._sizes) for _ in range(count)]

    def reserve(self) -> None:
        """Waits while other jobs hold what it needs."""
        _ = self._group

    def actor_options(self, rank: int) -> dict[str, Any]:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        strategy = PlacementGroupSchedulingStrategy(self._group, self._bundle_of[rank])
        share = {f"num_{self._resource.lower()}s": 1} if self._layout.cluster else {}
        return {"scheduling_strategy": strategy, "num_cpus": 0} | share

    def node_of(self, rank: int) -> Node:
        return self._nodes[self._bundle_of[rank]]

    def watches(self) -> dict[str, Watch]:
        """For all that the run cannot do without, by name."""
        nodes = {f"Node {node.name}": Watch(f"{node.address}:{node.port}") for node in self._nodes}
        return nodes | {"Ray's head": Watch(self._head)}

    def close(self) -> None:
        self._held.close()

    def head_answers(self) -> bool:
        """Without it, Ray would wait a minute on any request, and then end this process."""
        return not silence_at(self._head)

    @cached_property
    def _group(self) -> Any:
        import ray

        layout = self._layout
        self._held.enter_context(ray_session(layout.cluster))
        self._head: str = ray.get_runtime_context().gcs_address
        if layout.cluster:
            group = ray.util.placement_group([{self._resource: size} for size in self._sizes], "PACK")
        else:
            here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
            hosts = [{NUMBER_LABEL: str(node)} for node in range(layout.nodes)] if layout.nodes > 1 else [here]
            group = ray.util.placement_group([_TOKEN_BUNDLE] * layout.nodes, bundle_label_selector=hosts)
        self._held.callback(lambda: self.head_answers() and ray.util.remove_placement_group(group))
        if not group.wait(_PROMPT_SECONDS):
            self.say(f"Waiting for {layout.ranks} {self._resource}s of the Ray cluster, which other jobs hold.")
            while not group.wait(1):
                if layout.cluster:
                    require_size(layout)
        return group

    @cached_property
    def _nodes(self) -> list[Node]:
        """Of each bundle."""
        import ray

        placed = ray.util.placement_group_table(self._group)["bundles_to_node_id"]
        known = {}
        for node in ray.nodes():
            address, number = node["NodeManagerAddress"], node["Labels"].get(NUMBER_LABEL)
            name = f"{number or address} ({node['NodeManagerHostname']})"
            known[node["NodeID"]] = Node(node["NodeID"], address, node["NodeManagerPort"], name)
        return [known[placed[bundle]] for bundle in range(len(self._sizes))]
