"""The roofline and the schedules, on cases small enough to work out by hand."""

from dataclasses import replace

import pytest

from sgpo_core.estimate.architecture import read_architecture
from sgpo_core.estimate.cluster import preset_cluster
from sgpo_core.estimate.forecast import critical_path
from sgpo_core.estimate.layout import Parallelism
from sgpo_core.estimate.lengths import Lengths
from sgpo_core.estimate.published import MODELS
from sgpo_core.estimate.roofline import generation, training, weight_sync
from sgpo_core.estimate.workload import BatchShape, Models

MODEL = read_architecture(MODELS["Qwen/Qwen2.5-Math-7B"])
ONE, NODE = preset_cluster("h100", 1, 1), preset_cluster("h100", 8, 1)


def decode(answers, prompts=8, group=2, cluster=ONE, cache_tokens=1e9, **changes):
    layout = Parallelism(cluster.devices, cluster.devices, max_samples=4096, **changes)
    return generation(MODEL, BatchShape(prompts, group, 1, Lengths.of(answers)), layout, cluster, cache_tokens)


def test_one_row_reads_all_weights_for_each_token():
    read = 2 * (MODEL.parameters - MODEL.vocabulary * MODEL.width)
    assert decode([100], 1, 1).causes["memory bandwidth"] == pytest.approx(100 * read / ONE.device.bandwidth, rel=1e-3)


def test_many_rows_are_bound_by_compute():
    part = decode([50], 512, 8)
    assert part.causes["compute"] == pytest.approx(part.work / ONE.device.flops, rel=0.03)


def test_vllms_python_bounds_a_large_replica_however_many_gpus_it_has():
    part = decode([1000], 128, 8, NODE, sampler_tensor=4)
    assert part.causes["vLLM's host time"] == pytest.approx(512 * 1000 * 33e-6, rel=0.01)
    assert part.seconds == pytest.approx(part.causes["vLLM's host time"], rel=0.01)
    assert "vLLM's host time" not in decode([1000], 2, 8, NODE, sampler_tensor=4).causes


def test_an_fp8_cache_is_read_in_half_the_time():
    def cache_seconds(**changes):
        return decode([4000], 8, 8, **changes).seconds - 4000 * decode([1], 8, 8).seconds

    assert cache_seconds(fp8_cache=True) == pytest.approx(cache_seconds() / 2, rel=0.1)


def test_a_step_waits_for_the_sync_and_for_vllm_to_sleep_and_wake():
    shared = Parallelism(8, 8, zero=3)
    assert 1.5 < weight_sync(Models(MODEL), shared, NODE).seconds < 2.5
    awake = replace(shared, max_staleness=8, continuous=True)
    assert 0.25 < weight_sync(Models(MODEL), awake, NODE).seconds < 0.5


def test_small_groups_cut_work_but_not_depth():
    small, large = decode([500], group=2), decode([500], group=8)
    assert small.work == pytest.approx(large.work / 4, rel=0.01)
    assert small.depth == large.depth
    assert small.seconds == pytest.approx(large.seconds, rel=0.06)


def test_the_longest_answer_decides_the_time_whatever_the_devices():
    even, uneven = decode([200]), decode([100] * 7 + [900])
    # One batch of 16 in eight has no long answer.
    assert uneven.seconds == pytest.approx((900 - 800 * (7 / 8) ** 16) / 200 * even.seconds, rel=0.03)
    assert decode([200], cluster=NODE).seconds == pytest.approx(even.seconds, rel=0.02)


def test_a_small_cache_decodes_in_waves():
    assert decode([200], cache_tokens=4 * 201).seconds == pytest.approx(4 * decode([200]).seconds, rel=0.02)


def test_lengths_keep_their_mean_and_limit():
    assumed = Lengths.assumed(1050, 3072)
    assert (assumed.mean, assumed.longest(10**6)) == pytest.approx((1050, 3072))
    assert Lengths.of([1, 2, 9]).mean == pytest.approx(4)


def test_a_higher_limit_lengthens_only_the_answers_that_were_cut_off():
    lengths = Lengths.of([10, 100])
    assert [lengths.moved(100, limit).mean for limit in (50, 100, 300)] == pytest.approx([30, 55, 105])


@pytest.mark.parametrize(
    ("schedule", "depth"),
    [("co-located", 26), ("hybrid", 26), ("disaggregated", 20), ("fused", 17), ("asynchronous", 13)],
)
def test_schedules_have_the_surveys_depths(schedule, depth):
    assert critical_path(schedule, 10, [2, 3], [7, 4]) == depth


def test_parallelism_divides_compute_and_pays_in_communication():
    batch = BatchShape(64, 8, 1, Lengths.of([1024]))

    def causes(cluster=NODE, **degrees):
        return training(Models(MODEL), batch, replace(Parallelism(8, 8), **degrees), cluster)[0].causes

    plain = causes()
    all_reduce = 2 * 4 * MODEL.parameters * 7 / 8 / NODE.device.link
    assert plain["communication"] == pytest.approx(all_reduce, rel=1e-3)
    assert causes(preset_cluster("h100", 8, 8))["communication"] == pytest.approx(9 * all_reduce, rel=1e-3)
    # Four micro-batches, each of which reduces float32 gradients and gathers bfloat16 weights twice.
    assert causes(zero=3)["communication"] == pytest.approx(4 * all_reduce, rel=1e-3)
    for degrees in ({"tensor": 4}, {"context": 2}, {"pipeline": 4}):
        assert causes(**degrees)["compute"] == pytest.approx(plain["compute"])
    assert causes(pipeline=4)["pipeline bubbles"] == pytest.approx(plain["compute"] * 3 / 16, rel=0.02)
