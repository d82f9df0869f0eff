"""The most disk space that a run takes at any moment."""

import shutil
from pathlib import Path

from sgpo_core.config.settings import Settings
from sgpo_core.errors import SgpoError
from sgpo_core.pipeline.setup import Setup
from sgpo_core.stages.shelf import Shelf
from sgpo_core.stages.states import require_disk, state_bytes
from sgpo_core.stages.weight_files import weight_files

_PHASES_OF_A_PROFILED_EPOCH = 3


def peak_disk(setup: Setup) -> int:
    phases = _PHASES_OF_A_PROFILED_EPOCH if setup.strategy.plans_by_bucket else 1
    return peak_bytes(setup.settings, setup.model.shape.parameters, phases, _critic_parameters(setup))


def saving_bytes(setup: Setup) -> int:
    """The part of the peak that is free again once the run has ended."""
    own = state_bytes(setup.model.shape.parameters, bool(setup.settings.train.lora_rank))
    return own + state_bytes(_critic_parameters(setup), lora=False)


def _critic_parameters(setup: Setup) -> int:
    return critic.shape.parameters if (critic := setup.other_model(setup.settings.train.critic)) else 0


def peak_bytes(settings: Settings, parameters: int, phases_of_an_epoch: int, critic: int = 0) -> int:
    """The newest state stays until the next is written, beside all that is kept for good."""
    sft, checkpoints, epochs = settings.sft, settings.checkpoints, settings.plan.epochs
    state, tuning = (state_bytes(parameters, bool(own.lora_rank)) for own in (settings.train, sft))
    state, weights = state + state_bytes(critic, lora=False), 4 * parameters
    earlier = {"last": 0, "epochs": (epochs - 1) * weights, "all": (epochs * phases_of_an_epoch - 1) * state}
    keeps_best = bool(settings.eval.every and checkpoints.keep_best)
    kept = earlier[checkpoints.keep] + (keeps_best + bool(sft.before)) * weights
    return max(kept + 2 * state, 2 * tuning if sft.before else 0, kept + state + 2 * tuning if sft.after else 0)


def require_disk_for_run(setup: Setup, shelf: Shelf) -> int:
    """Also for the model, if it has yet to be downloaded. Returns what the run needs in the store."""
    model, peak, download = setup.model, peak_disk(setup), 0
    if model.repository and not all(map(Path.is_file, weight_files(model.folder))):
        download = 2 * model.shape.parameters
        if (free := shutil.disk_usage(model.folder).free) < download:
            raise SgpoError(
                f"{model.name} needs about {download / 1e9:.3g} GB of disk space in {model.folder}, and "
                f"{free / 1e9:.3g} GB is free. Set HF_HOME to a folder on a larger disk."
            )
    require_disk(shelf, peak + download * (model.folder.stat().st_dev == shelf.store.root.stat().st_dev))
    return peak
