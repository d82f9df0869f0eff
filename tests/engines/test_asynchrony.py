"""Whole runs that sample ahead of the learner, in one process and with samplers of their own."""

import shutil
import signal

import polars as pl
import pytest

from sgpo_core.engines.local import LocalEngines
from sgpo_core.engines.ray.remote import RemoteEngines
from sgpo_core.errors import SgpoError
from sgpo_core.rollout.torch_sampler import TorchSampler
from support.ranks import process_of
from support.runs import STEADY_GAIN, Heard, alive, all_steps, final_weights, run, scores, stage_path, wait_until

ONE_PROCESS = "resources.samplers=0"


def assert_learns_within(bound, result):
    assert scores(result)["final"] > scores(result)["base"] + 0.1
    steps = all_steps(result)
    assert steps["staleness"].max() == bound and 0 < steps["mean_staleness"].mean() < bound
    assert steps.group_by("stage").first()["staleness"].max() == 0, "each phase starts with an empty queue"
    assert steps["prompts"].sum() == 3 * 82
    fresh, lagging = steps.filter(staleness=0), steps.filter(pl.col("staleness") > 0)
    assert fresh["logprob_gap"].max() < 1e-5 < lagging["logprob_gap"].max()
    assert 0.5 < lagging["effective_sample_size"].min() < 1
    assert steps["seconds_learner_idle"].min() >= 0 and steps["seconds_sampler_idle"].min() >= 0
    return steps


@pytest.mark.parametrize("more", [(), ("train.continuous=true", "resources.max_samples=100", "train.objective=m2po")])
def test_one_process_learns_from_stale_rollouts(recipe, finished, more):
    result = run(recipe, finished, "train.max_staleness=2", ONE_PROCESS, *STEADY_GAIN, "eval.every=5", *more)
    assert assert_learns_within(2, result)["decode_passes"].sum() < 2 * 33, "in lock-step, each step takes 2 or 3"


def test_a_sampler_of_its_own_learns_and_files_carry_the_same_weights(recipe, finished, tmp_path, ray, monkeypatch):
    on_all, routes, heard = RemoteEngines.on_all, [], Heard()

    def noted(self, method, *arguments):
        routes.extend(arguments[:1] if method == "receive_weights" else ())
        return on_all(self, method, *arguments)

    monkeypatch.setattr(RemoteEngines, "on_all", noted)
    apart, files = (
        ["train.max_staleness=2", *STEADY_GAIN, "eval.every=5"],
        shutil.copytree(finished, tmp_path / "files"),
    )
    assert_learns_within(2, broadcast := run(recipe, finished, *apart, events=heard))
    assert any("of which 1 only sample" in message for message in heard.messages)
    assert routes and all("meeting" in route for route in routes), "no file passes between the sides"
    assert final_weights(run(recipe, files, *apart, "resources.transfer=files")) == final_weights(broadcast)
    assert "folder" in routes[-1] and not list((files / "scratch").rglob("*.safetensors"))


@pytest.mark.parametrize("strategy", ["grpo", "dapo", "online"])
def test_blocks_resume_to_the_same_weights(recipe, finished, tmp_path, monkeypatch, strategy):
    blocks = ["train.max_staleness=2", ONE_PROCESS, f"plan.strategy={strategy}", "plan.group_size=4", "data.eval=[]"]
    blocks += ["checkpoints.every_seconds=0", "train.batch_prompts=4"]
    update, heard = LocalEngines.update, Heard()

    def fail_in_mid_block(self, groups, step, progress):
        if step == 6:
            raise SgpoError("a fault")
        return update(self, groups, step, progress)

    with monkeypatch.context() as patch, pytest.raises(SgpoError, match="a fault"):
        patch.setattr(LocalEngines, "update", fail_in_mid_block)
        run(recipe, finished, *blocks)
    resumed = run(recipe, finished, *blocks, events=heard)
    assert any("going on from step 3" in message for message in heard.messages)
    assert final_weights(resumed) == final_weights(run(recipe, tmp_path / "undisturbed", *blocks))


def test_a_stop_in_mid_block_first_trains_on_what_was_sampled(recipe, finished):
    class Interrupting(Heard):
        def progress(self, stage, done, total, note=""):
            if note.startswith("step 5:"):
                signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        run(
            recipe,
            finished,
            "train.max_staleness=3",
            ONE_PROCESS,
            "plan.strategy=grpo",
            events=(heard := Interrupting()),
        )
    assert "Stopping: saving step 8 first." in heard.messages


def test_training_starts_each_problem_with_its_profiled_length(recipe, finished, monkeypatch):
    add, expected = TorchSampler.add, set()

    def noted(self, requests, decoding):
        expected.update(request.expected_tokens for request in requests.values())
        add(self, requests, decoding)

    monkeypatch.setattr(TorchSampler, "add", noted)
    result = run(recipe, finished, "train.lr=1e-3", command="train")
    table = pl.read_parquet(stage_path(result, "profile-table") / "difficulty.parquet")
    assert expected and expected <= set(table["tokens"] / table["samples"])


def rank(store, number):
    [log] = store.glob(f"runs/**/rank-{number}.log")
    return process_of(log)


@pytest.mark.parametrize("continuous", [False, True], ids=["whole weights", "continuous, with an adapter"])
def test_a_killed_sampler_is_replaced_and_the_run_goes_on(recipe, finished, ray, monkeypatch, continuous):
    more = ["train.continuous=true", "train.lora_rank=2", "resources.precision=bfloat16"] if continuous else []
    update, send, heard, killed = RemoteEngines.update, RemoteEngines.on_all, Heard(), []

    def lose_it_during_an_update(self, groups, step, progress):
        if step == 3:
            killed.append(rank(finished, 1))
            killed[-1].kill()
        return update(self, groups, step, progress)

    def lose_it_during_a_transfer(self, method, *arguments):
        if method == "receive_weights" and arguments[1] == 7 and len(killed) == 1 and not continuous:
            killed.append(rank(finished, 1))
            killed[-1].kill()
        return send(self, method, *arguments)

    monkeypatch.setattr(RemoteEngines, "update", lose_it_during_an_update)
    monkeypatch.setattr(RemoteEngines, "on_all", lose_it_during_a_transfer)
    steps = all_steps(run(recipe, finished, "train.max_staleness=1", "plan.strategy=grpo", *more, events=heard))
    replaced = sum("Rank 1 died. The samplers start anew" in message for message in heard.messages)
    assert replaced == len(set(killed)) == (1 if continuous else 2)
    assert steps["step"].to_list() == list(range(1, 12)) and steps["prompts"].sum() == 82
    assert steps["staleness"].max() == 1
    # A replacement gets the learner's latest weights, so in float32 the batch that it draws again is fresh.
    assert more or steps.filter(pl.col("step") > 1, staleness=0)["logprob_gap"].max() < 1e-5


def test_a_lost_learner_ends_the_sampler_too_and_the_same_command_resumes(recipe, finished, ray, monkeypatch):
    stale = ["train.max_staleness=3", "train.continuous=true", "plan.strategy=grpo", "checkpoints.every_seconds=0"]
    update, ranks = RemoteEngines.update, []

    def lose_the_learner(self, groups, step, progress):
        if step == 5:
            ranks.extend(rank(finished, number) for number in (0, 1))
            ranks[0].kill()
        return update(self, groups, step, progress)

    with monkeypatch.context() as patch, pytest.raises(SgpoError, match="Rank 0 died"):
        patch.setattr(RemoteEngines, "update", lose_the_learner)
        run(recipe, finished, *stale)
    wait_until(lambda: not alive(ranks), "both ranks to end", 10)
    heard = Heard()
    steps = all_steps(run(recipe, finished, *stale, ONE_PROCESS, events=heard))
    assert any("going on from step" in message for message in heard.messages)
    assert steps["step"].to_list() == list(range(1, 12)) and steps["prompts"].sum() == 82
