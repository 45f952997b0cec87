"""All that the callback knows of Lightning beyond its public interface."""

from typing import TYPE_CHECKING, Any

from truetally.integrations.lightning.packages import PACKAGES, package_of
from truetally.private import Private

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_CARRIED = "truetally"
_TRAINER = "lightning.Trainer"
_REPEATS_COUNT = "evaluations count the samples that the sampler repeats"

_LOGGER_STEP = Private(
    _TRAINER,
    "fit_loop.epoch_loop._batches_that_stepped",
    "figures are logged at global_step, which may not be the step of self.log",
)
_LOADER = Private(_TRAINER, "_evaluation_loop._combined_loader", _REPEATS_COUNT)
_MODE = Private("lightning.pytorch.utilities.CombinedLoader", "_mode", _REPEATS_COUNT)
_RESULTS = Private(
    _TRAINER,
    "_evaluation_loop._logged_outputs",
    "validate() and test() leave the tally's figures to callback_metrics and the loggers",
)
_RESTART = Private(
    _TRAINER,
    "fit_loop.epoch_loop.val_loop.batch_progress.reset_on_run",
    "a validation that is resumed in its middle has no figures",
)
_LOGGER_CONNECTOR = Private(
    _TRAINER, "_logger_connector", "without a logger, the run log lacks the figures of self.log"
)
_SPAWNER = {
    package: Private(
        f"{package}.strategies.launchers",
        "_MultiProcessingLauncher",
        "under ddp_spawn, each call of the trainer begins a new run",
    )
    for package in PACKAGES
}


def logger_step(trainer: "Trainer") -> int:
    """Return the step that `self.log` is plotted against."""
    return int(_LOGGER_STEP.of(trainer, trainer.global_step))


def logger_connector(trainer: "Trainer") -> Any:
    """Return what hands the figures of `self.log` to the loggers, or `None`."""
    return _LOGGER_CONNECTOR.of(trainer)


def evaluation_loader(trainer: "Trainer") -> tuple[Any, str] | None:
    """Return the `CombinedLoader` of the evaluation that is starting, and its mode."""
    loader = _LOADER.of(trainer)
    mode = None if loader is None else _MODE.of(loader)
    return None if mode is None else (loader, mode)


def evaluation_results(trainer: "Trainer") -> list[Any]:
    """Return the dicts that `validate()` or `test()` is about to return."""
    return _RESULTS.of(trainer, [])  # type: ignore[no-any-return]


def restart_validation(trainer: "Trainer") -> bool:
    """Have a resumed validation take all its batches, and tell whether it will.

    Lightning would take as many as were left, but from the loader's beginning.
    """
    if restart := _RESTART.of(trainer):
        restart()
    return restart is not None


def is_spawned(trainer: "Trainer") -> bool:
    """Tell whether this process lasts for just one call of the trainer, as under `ddp_spawn`."""
    launcher = trainer.strategy.launcher
    return launcher is not None and isinstance(launcher, _SPAWNER[package_of(trainer)].get(()))


def carry(trainer: "Trainer", run: dict[str, Any]) -> None:
    """Leave this for the next call's processes. The trainer's state goes back to the parent."""
    vars(trainer.state)[_CARRIED] = run


def carried(trainer: "Trainer") -> dict[str, Any] | None:
    """Return what the processes of the last call left."""
    return vars(trainer.state).get(_CARRIED)
