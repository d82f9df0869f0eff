import gc
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock

from sgpo_core.collector import postpone_full_collections

postpone_full_collections()
# Tiny models gain nothing from threads, and tests run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
for name in [name for name in os.environ if name.startswith("PREFECT_")]:
    del os.environ[name]
# As a background job pytest ignores Ctrl-C, and the commands that it starts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    """Only the tests of installation need a package index."""
    if not any("installed" in Path(argument).parts for argument in config.args):
        from support.network import isolate

        with config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
            isolate()


def pytest_collection_finish():
    """The engines collect garbage for each learner that they drop, which would walk all that the tests imported."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _blank_plots(request, monkeypatch):
    """They take half of a tiny run's time, so only the tests of reports and real commands draw them."""
    if "recipe" in request.fixturenames and request.path.parent.name != "reporting":
        from sgpo_core.report import page, plots

        monkeypatch.setattr(page, "plots", SimpleNamespace(**dict.fromkeys(vars(plots), lambda *_, **__: "")))


@pytest.fixture(scope="session")
def isolated():
    from support.network import is_isolated

    if not is_isolated():
        pytest.skip("Ray is tested only in a network namespace, which needs Linux, unshare and ip")


@pytest.fixture(scope="session")
def ray(isolated):
    """One private Ray for all the tests of a process, since it takes seconds to start."""
    from sgpo_core.engines.ray.session import ray_session

    with ray_session(None):
        yield


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """Makes a folder once for all of pytest-xdist's workers."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def make(name, fill):
        with FileLock(root / f"{name}.lock"):
            if not (root / f"{name}.done").exists():
                fill(root / name)
                (root / f"{name}.done").touch()
        return root / name

    return make


@pytest.fixture(scope="session")
def recipe(once):
    from support.tiny import save_recipe

    return once("tiny", save_recipe) / "tiny.toml"


@pytest.fixture(scope="session")
def caller(once):
    """The folder of a tiny model that calls tools, with its tools and its recipe."""
    from support.episodes import save_caller

    return once("caller", save_caller)


@pytest.fixture(scope="session")
def _finished_store(once, recipe):
    from support.runs import run

    return once("finished", lambda store: run(recipe, store))


@pytest.fixture
def finished(_finished_store, tmp_path):
    """A store of its own in which the tiny recipe has run."""
    return shutil.copytree(_finished_store, tmp_path / "finished")


@pytest.fixture(scope="session")
def prefect_home(tmp_path_factory):
    """Commands that the tests start keep Prefect's database out of the user's home."""
    os.environ["PREFECT_HOME"] = str(tmp_path_factory.mktemp("prefect"))


@pytest.fixture(scope="session")
def prefect_api(prefect_home):
    """The environment for commands that share one real Prefect server."""
    from sgpo.flows.server import prefect_server

    with prefect_server() as wait:
        wait()
        environment = dict(os.environ)
        del os.environ["PREFECT_API_URL"]
        yield environment
        os.environ["PREFECT_API_URL"] = environment["PREFECT_API_URL"]


@pytest.fixture(scope="session")
def tiny(once):
    """The folder of a tiny, randomly initialised model of an architecture."""
    from support.tiny import save_model

    return lambda name="llama", seed=0: once(f"{name}-{seed}", lambda folder: save_model(folder, name, seed))
