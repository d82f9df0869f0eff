"""Sampling on, and training against, a real vLLM server."""

import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.parse import urlsplit

import pytest
from vllm_engines.servers import FOR_TRAINING, vllm_server

from sgpo_core.engines.layout import Server
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.rollout import server_client
from sgpo_core.rollout.sampler import Decoding, Request
from sgpo_core.training.options import UpdateOptions
from support.plain import LONG_PROMPT, awkward_groups, logprob_gap, plain_model
from support.ranks import engines_for, sample_on, saved
from support.runs import STEADY_GAIN, Heard, all_steps, kill_remaining, made, run, scores, wait_until
from support.stops import check_stop_strings
from support.tiny import EOS

KEY = "a-key-for-the-tests"
pytestmark = pytest.mark.usefixtures("ray")


@pytest.fixture(scope="module")
def server(recipe, tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    with vllm_server(recipe.with_name("model"), log, *FOR_TRAINING, "--enable-lora", "--api-key", KEY) as started:
        yield started


@pytest.fixture(autouse=True)
def _api_key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)


def test_stop_strings_end_an_answer_where_they_do_on_the_torch_sampler(server, recipe, tmp_path):
    with engines_for(folder := recipe.with_name("model"), tmp_path, sampler=None, server=Server(server[0])) as engines:
        check_stop_strings(lambda *arguments: sample_on(engines, *arguments), folder, temperature=2.0)


@pytest.mark.parametrize("lora_rank", [None, 3])
def test_log_probs_agree_after_each_sync_and_not_without_one(server, recipe, tmp_path, lora_rank):
    # After a long prompt this model is sure of its EOS, so only a high temperature gives log-probs that can differ.
    folder, decoding = recipe.with_name("model"), Decoding(6, (), temperature=2.0)
    gap = partial(logprob_gap, temperature=decoding.temperature)
    model, layout = plain_model(folder), {"sampler": None, "server": Server(server[0]), "lora_rank": lora_rank}
    with engines_for(folder, tmp_path, **layout) as engines, engines_for(folder, tmp_path, **layout) as intruder:

        def sample():
            return sample_on(engines, [Request(LONG_PROMPT, range(6))], decoding)

        engines.rehearse_sync()
        assert gap(sample(), model) < 1e-4
        engines.start_training(UpdateOptions(lr=1e-2, max_tokens=8, lora_rank=lora_rank), None, 0)
        assert gap(first := sample(), model) < 1e-4
        assert any(EOS in rollout.tokens[:-1] for rollout in first)
        assert all(len(rollout.tokens) == 6 and not rollout.finished for rollout in first), "only our ids may stop it"
        for step in (1, 2):
            engines.update(awkward_groups(step), step)
            model.load_state_dict(saved(engines, tmp_path / f"state-{step}"), strict=False)
            assert gap(stale := sample(), model) > 0.02
            assert all(rollout.work.tokens < 100 for rollout in stale), "the prompt should come from the prefix cache"
            engines.sync(step)
            assert gap(fresh := sample(), model) < 1e-4
            assert {version for rollout in fresh for version in rollout.versions} == {step}

        intruder.use_weights(str(folder))
        assert gap(sample_on(intruder, [Request(LONG_PROMPT, range(2))], decoding), plain_model(folder)) < 1e-4
        with pytest.raises(SgpoError, match="changed its weights meanwhile"):
            sample()


def test_a_server_without_room_for_the_adapter_is_refused_at_once(server, recipe, tmp_path):
    with (
        engines_for(recipe.with_name("model"), tmp_path, 32, sampler=None, server=Server(server[0])) as engines,
        pytest.raises(InputError, match="--max-lora-rank >= 32"),
    ):
        engines.rehearse_sync()


def test_reward_rises_within_the_staleness_bound(server, recipe, finished):
    stale = [f"resources.server={server[0]}", "train.max_staleness=2", "train.continuous=true"]
    result = run(recipe, finished, *stale, *STEADY_GAIN)
    assert scores(result)["final"] > scores(result)["base"] + 0.1
    steps = all_steps(result)
    assert set(steps["staleness"]) == {0, 1, 2}
    assert steps.filter(staleness=0)["logprob_gap"].max() < 1e-4
    assert not any(KEY.encode() in file.read_bytes() for file in finished.rglob("*") if file.is_file())


def test_a_wrong_key_or_model_is_named(server, recipe, tiny, tmp_path, monkeypatch):
    with pytest.raises(InputError, match=f"serves {recipe.with_name('model')}, and this stage samples from"):
        run(recipe, tmp_path, f"resources.server={server[0]}", f"model={tiny()}", command="profile")
    monkeypatch.setenv("VLLM_API_KEY", "another")
    with pytest.raises(InputError, match="refused the API key"):
        run(recipe, tmp_path, f"resources.server={server[0]}", command="profile")


def test_a_frozen_server_is_noticed_before_any_time_out(server, recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(server_client, "SILENCE_SECONDS", 5)
    with engines_for(recipe.with_name("model"), tmp_path, sampler=None, server=Server(server[0])) as engines:
        server[1][0].send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(SgpoError, match="is lost: no sign of life"):
                sample_on(engines, [Request([1, 2], range(2))], Decoding(2, (EOS,)))
        finally:
            server[1][0].send_signal(signal.SIGCONT)


def test_a_killed_server_fails_the_run_and_the_same_command_resumes(server, recipe, finished, tmp_path):
    """The last to use the shared server."""
    url, processes = server
    settings = [f"resources.server={url}", "train.max_staleness=1", "resources.transfer=files", "plan.strategy=grpo"]
    settings += ["plan.group_size=4", "checkpoints.every_seconds=0"]

    def kill_after_a_checkpoint():
        wait_until(lambda: list(finished.glob("optimizer/*-*")), "a checkpoint")
        kill_remaining(processes)
        return time.monotonic()

    with ThreadPoolExecutor() as pool, pytest.raises(SgpoError, match=f"The vLLM server at {url} does not answer"):
        killed = pool.submit(kill_after_a_checkpoint)
        run(recipe, finished, *settings)
    assert time.monotonic() - killed.result() < 60
    with vllm_server(recipe.with_name("model"), tmp_path / "log", *FOR_TRAINING, port=urlsplit(url).port):
        steps = all_steps(run(recipe, finished, *settings, events=(heard := Heard())))
    assert any("going on from step" in message for message in heard.messages)
    assert steps["step"].to_list() == list(range(1, 12)) and steps["prompts"].sum() == 82
    assert set(steps["staleness"]) == {0, 1} and steps.filter(staleness=0)["logprob_gap"].max() < 1e-4


def test_a_plain_server_alone_profiles_teaches_and_evaluates_with_the_model_that_it_serves(recipe, finished, tmp_path):
    trained = run(recipe, finished)
    copy = shutil.copytree(trained["model"], tmp_path / "copy")
    with vllm_server(copy, tmp_path / "log") as (url, _):
        on_server = [f"resources.server={url}/v1", "data.limit=20"]
        profiled = run(recipe, tmp_path / "store", *on_server, f"model={trained['model']}", command="profile")
        assert sum(row["problems"] for row in profiled["histogram"]) == 20
        assert not list((tmp_path / "store/runs").rglob("rank-*.log")), "no local engine is needed"
        with pytest.raises(InputError, match="is not set up for training"):
            run(recipe, tmp_path / "store", *on_server, f"model={copy}", "plan.strategy=grpo", "data.eval=[]")

        taught = [f"teacher.model={trained['model']}", "plan.strategy=grpo", "data.eval=[]"]
        taught += ["train.max_steps=2"]
        held, served = (
            all_steps(run(recipe, tmp_path / name, *taught, *own))
            for name, own in {"held": [], "served": [f"teacher.server={url}"]}.items()
        )
        assert served["teacher_kl"].to_list() == pytest.approx(held["teacher_kl"].to_list(), abs=1e-4)
        assert (served["flops_executed"] > held["flops_executed"]).all(), "it computes each prompt again"
        with pytest.raises(InputError, match="and the teacher is"):
            run(recipe, tmp_path / "served", *taught, f"teacher.server={url}", f"teacher.model={recipe.parent}/model")

        # This caches the base model's scores, which the server could not give.
        run(recipe, finished, "eval.seed=1", "train.max_steps=1")
        result = run(recipe, finished, on_server[0], "eval.seed=1", command="evaluate")
        assert made(result) == {"evaluate-final-test-samples", "evaluate-final-test"}
        assert scores(result)["final"] == pytest.approx(scores(trained)["final"], abs=0.08)
        with pytest.raises(InputError, match=f"serves {copy}"):
            run(recipe, tmp_path / "base", *on_server, command="profile")
