"""Two torchrun nodes, each in a network namespace of its own, which nothing outside can reach."""

import json
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import polars as pl
import pytest
import torch

from sgpo_core.modeling.tensor_files import TensorReader
from support.nodes import ADDRESSES, Nodes, arguments_for
from support.runs import SGPO, alive, all_steps, kill_remaining, made, run, scores, wait_until


@pytest.fixture
def cluster(tmp_path, prefect_home):
    with ExitStack() as stack:
        yield Nodes(tmp_path, stack)


def launch(cluster, *arguments):
    """The same command on both nodes."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", "--no-python"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint={ADDRESSES[0]}:29400"]
    own = [[f"--local-addr={ADDRESSES[node]}", f"--rdzv-conf=is_host={1 - node}"] for node in (0, 1)]
    return [cluster.start(node, node, *torchrun, *own[node], SGPO, *arguments) for node in (0, 1)]


def test_two_zero_3_nodes_learn_and_take_the_steps_of_one_process(cluster, recipe, tmp_path):
    """Mini-batches of `frugal`'s few rollouts leave the ranks with unequal work."""
    training, store = ["plan.strategy=frugal", "plan.epochs=3", "train.mini_batches=2"], tmp_path / "two"
    engines = ["resources.sampler=vllm", "resources.zero_stage=3", "checkpoints.keep=all"]
    nodes = launch(cluster, *arguments_for(recipe, store, [*training, *engines]))
    assert [node.wait(900) for node in nodes] == [0, 0], cluster.output(0) + cluster.output(1)
    assert cluster.output(1, "out") == ""
    assert not cluster.processes(0) + cluster.processes(1)
    assert "CPU of 2 nodes, 2 ranks" in cluster.output(0)
    two = json.loads(cluster.output(0, "out"))
    assert scores(two)["final"] > scores(two)["base"] + 0.1
    assert not made(run(recipe, store, *training)), "the engines are no part of a key"
    from_files = scores(run(recipe, store, *training, "eval.seed=1"))
    assert from_files["final"] > from_files["base"] + 0.1

    # After the first phase, a rounding error may have changed a sample.
    steps = all_steps(two).filter(pl.col("stage") == pl.first("stage"))
    first_phase = [*training, f"train.max_steps={len(steps)}", "data.eval=[]"]
    stored, one = run(recipe, store, *first_phase), run(recipe, tmp_path / "one", *first_phase, engines[0])
    assert not made(stored) & set(steps["stage"])
    assert steps["reward"].equals(all_steps(one)["reward"])
    assert steps["grad_norm"].to_list() == pytest.approx(all_steps(one)["grad_norm"].to_list(), rel=1e-4)
    weights = [dict(TensorReader(Path(result["model"]), "model").items()) for result in (stored, one)]
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


def test_a_node_that_is_cut_off_fails_the_run_and_the_same_command_resumes(cluster, recipe, finished):
    """Pulling the wire closes no connection, so only the silence shows it."""
    settings = ["plan.strategy=grpo", "train.batch_prompts=1", "train.max_staleness=1", "checkpoints.every_seconds=0"]
    arguments = arguments_for(recipe, finished, settings)
    nodes = launch(cluster, *arguments)
    wait_until(lambda: list(finished.glob("optimizer/*-*")) or nodes[0].poll() is not None, "a checkpoint", 600)
    assert nodes[0].poll() is None, cluster.output(0)
    everyone = [child for node in nodes for child in node.children(recursive=True)]
    cluster.ip(1, "link", "set", "wire", "down")
    cut = time.monotonic()
    wait_until(lambda: not alive(everyone), "both nodes to end")
    assert time.monotonic() - cut < 60
    assert "Node 1" in cluster.output(0) and "is lost: it has gone silent" in cluster.output(0)
    assert "The first node is lost" in cluster.output(1)

    cluster.ip(1, "link", "set", "wire", "up")
    kill_remaining(nodes)
    for node in nodes:
        node.wait()
    assert [node.wait(900) for node in launch(cluster, *arguments)] == [0, 0], cluster.output(0)
    result = json.loads(cluster.output(0, "out"))
    assert "going on from step" in cluster.output(0) and "train-epoch1-g8" in made(result)
    assert all_steps(result)["step"].to_list() == list(range(1, 83))
