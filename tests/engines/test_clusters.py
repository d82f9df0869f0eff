"""A Ray cluster as users start it, on two nodes that offer one CPU each, and one and two GPUs that they do not have."""

import json
import signal
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest

from sgpo_core.errors import InputError
from support.network import free_port
from support.nodes import ADDRESSES, Nodes
from support.ranks import process_of
from support.runs import SGPO, alive, all_steps, run, wait_until

CLUSTER = f"{ADDRESSES[0]}:6379"
GPUS = ("3", "6,7")


@pytest.fixture
def nodes(tmp_path, isolated, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", "a-token-for-the-tests")
    with ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True))
        nodes = Nodes(tmp_path, stack)
        head = ["--head", "--include-dashboard=false", "--disable-usage-stats"]
        for node, own in enumerate([head, [f"--address={CLUSTER}"]]):
            own += [f"--node-ip-address={ADDRESSES[node]}", "--num-cpus=1", f"--num-gpus={node + 1}"]
            own += [f"--temp-dir={folder}/{node}", "--object-store-memory=200000000"]
            started = nodes.start(
                node, "ray", Path(SGPO).with_name("ray"), "start", *own, CUDA_VISIBLE_DEVICES=GPUS[node]
            )
            assert started.wait(300) == 0, nodes.output("ray")
        yield nodes


def actors(nodes):
    found = []
    for process in alive(nodes.processes(0) + nodes.processes(1)):
        with suppress(psutil.NoSuchProcess):
            found += [process] * "".join(process.cmdline()).startswith("ray::Rank")
    return found


def start(nodes, name, script, *arguments):
    return nodes.start(0, name, sys.executable, Path(__file__).with_name(script), *arguments)


def test_a_cluster_places_queues_and_checks_ranks_and_a_run_outlives_what_dies(nodes, recipe, finished, tmp_path):
    """One story, since a cluster takes seconds to start."""
    assert_gpus_are_placed_by_replica_and_pass_to_the_next_run(nodes, tmp_path)
    assert_a_run_outlives_a_sampler_and_resumes_after_a_cancel_and_a_lost_node(nodes, recipe, finished)


def assert_gpus_are_placed_by_replica_and_pass_to_the_next_run(nodes, logs):
    def hold(name):
        return start(nodes, name, "hold_gpus.py", CLUSTER, logs)

    first = hold("first")
    shown = wait_until(lambda: nodes.output("first", "out") or first.poll(), "the places", 400)
    places, too_small, lacking = json.loads(shown)
    assert places[0] == [ADDRESSES[0], 0, 0, ["3"]]
    assert [place[:3] for place in places[1:]] == [[ADDRESSES[1], 0, 0], [ADDRESSES[1], 1, 1]]
    assert places[1][3] == places[2][3] and sorted(places[1][3]) == ["6", "7"]
    assert "has 3 GPUs, and the run needs 8: 5 missing" in too_small
    assert f"On {ADDRESSES[1]}: torch cannot use the GPUs" in lacking

    second = hold("second")
    wait_until(lambda: "Waiting for 3 GPUs" in nodes.output("second"), "the second to queue")
    held = actors(nodes)
    assert len(held) == 3
    first.kill()
    wait_until(lambda: not alive(held), "the actors to end", 10)
    wait_until(lambda: nodes.output("second", "out"), "the second to get the GPUs")
    second.kill()
    wait_until(lambda: not actors(nodes), "its actors to end", 10)


def assert_a_run_outlives_a_sampler_and_resumes_after_a_cancel_and_a_lost_node(nodes, recipe, finished):
    settings = ["plan.strategy=grpo", "plan.group_size=4", "plan.epochs=3", "train.batch_prompts=2", "data.eval=[]"]
    settings += ["train.max_staleness=2", "train.continuous=true", "checkpoints.every_seconds=0"]

    def steps_taken():
        return nodes.output("run").count(": reward")

    def training():
        command = start(nodes, "run", "run_on_node.py", recipe, finished, *settings, f"resources.cluster={CLUSTER}")
        wait_until(lambda: steps_taken() >= 2 or command.poll() is not None, "two steps", 400)
        assert command.poll() is None, nodes.output("run")
        return command

    def rank(number):
        return process_of(max(finished.glob(f"runs/**/rank-{number}.log"), key=lambda log: log.stat().st_mtime))

    command = training()
    assert {rank(number) in nodes.processes(0) for number in (0, 1)} == {True, False}, "one rank on each node"
    rank(1).kill()
    wait_until(lambda: "The samplers start anew" in nodes.output("run"), "a replacement")
    before = steps_taken()
    wait_until(lambda: steps_taken() > before + 3, "the run to go on")
    command.send_signal(signal.SIGTERM)
    wait_until(lambda: not actors(nodes), "the actors to end", 10)
    assert command.wait(60) == 143

    command = training()
    assert "going on from step" in nodes.output("run")
    # Pulling the wire closes no connection, so only the silence shows it.
    nodes.ip(1, "link", "set", "wire", "down")
    assert command.wait(60) == 1
    assert f"Node {ADDRESSES[1]}" in nodes.output("run") and "is lost: it has gone silent" in nodes.output("run")

    steps = all_steps(run(recipe, finished, *settings[:-1], "resources.samplers=0"))
    assert steps["step"].to_list() == list(range(1, 3 * 41 + 1)) and steps["prompts"].sum() == 3 * 82


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["resources.cluster=ray://head:10001"], "must be auto, or the HOST:PORT"),
        (["resources.cluster=head"], "must be auto, or the HOST:PORT"),
        (["resources.cluster=auto", "resources.gpus=[0,1]"], "resources.gpus must be their number"),
        (["train.continuous=true"], "needs train.max_staleness"),
    ],
)
def test_settings_that_cannot_work_are_named(recipe, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        run(recipe, tmp_path, *settings)


def test_an_address_with_no_cluster_is_refused(recipe, tmp_path):
    with pytest.raises(InputError, match=r"Cannot join the Ray cluster at 127\.0\.0\.1:.*refused"):
        run(recipe, tmp_path, f"resources.cluster=127.0.0.1:{free_port()}")
