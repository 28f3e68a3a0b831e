"""Keeps loaders in step with Lightning's epochs and checkpoints, through a callback that joins any fit of a loader."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from dataservice.errors import DataServiceError, FailedPrecondition
from dataservice.integrations import versions
from dataservice.integrations.method_hooks import replace_method

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_KEY = "dataservice"
_VERSION = 1


class ResumedByLightning:
    """The base class of `Loader`, by which the callback knows one."""


def _loaders(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [one for one in getattr(combined, "flattened", ()) if isinstance(one, ResumedByLightning)]


def _epoch(trainer: Any) -> int:
    """The one that Lightning gives samplers. After a resume, `current_epoch` can be one behind."""
    return int(trainer.fit_loop.epoch_progress.current.processed)


def _progress(trainer: Any) -> dict[str, Any]:
    fit = trainer.fit_loop
    batches = trainer.fit_loop.epoch_loop.batch_progress.current
    fetcher = fit._data_fetcher
    held = batches.ready - batches.processed
    if hasattr(fetcher, "batches"):  # an interrupt while it reads ahead loses the batch in hand, which it has counted
        held = max(held + len(fetcher.batches), fetcher.fetched - batches.processed)
    return {
        "version": _VERSION,
        "epoch": fit.epoch_progress.current.started - 1,
        "over": fit.epoch_loop._num_ready_batches_reached() and batches.ready == batches.processed,
        "loaders": [loader.state_dict(unconsumed=held) for loader in _loaders(trainer)],
    }


def _enter_epoch(fit: Any, epoch: int, midway: bool) -> None:
    """Lightning counts an epoch that was stopped as done, and may begin the next with the last one's batch index."""
    for counts in (fit.epoch_progress.total, fit.epoch_progress.current):
        counts.ready = counts.started = counts.processed = counts.completed = epoch
    if fit.epoch_loop.restarted_on_train_batch_end:
        fit.epoch_loop.batch_progress.increment_completed()
        fit.epoch_loop._batches_that_stepped += 1
    fit.reset_restart_stage()
    fit.epoch_loop.restarting = midway
    fit.epoch_loop.update_restart_stage()


class ResumeHooks:
    """The methods of the callback. Lightning's two packages each have a base class of their own."""

    def __init__(self) -> None:
        self._loaded: dict[str, Any] | None = None
        self._at_end: dict[str, Any] | None = None
        """Lightning drops the batch that it has read ahead when a fit ends."""

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """Adds the loaders' states to a checkpoint, less any batch that Lightning has read ahead."""
        is_fitting = trainer.fit_loop._data_fetcher is not None
        progress = _progress(trainer) if is_fitting else self._at_end or self._loaded
        if progress is None or not progress["loaders"]:
            return
        checkpoint[_KEY] = progress
        # A callback that joins at the start of a fit is not shown the checkpoint, but only these states.
        states = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).get("combined_loader", [])
        for loader_state in states:
            if isinstance(loader_state, dict) and loader_state.keys() >= progress["loaders"][0].keys():
                loader_state[_KEY] = progress

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """Keeps the loaders' states from a checkpoint until training starts."""
        self._loaded = checkpoint.get(_KEY)
        self._at_end = None
        if self._loaded is not None and self._loaded["version"] > _VERSION:
            raise FailedPrecondition("the checkpoint is from a later release. Upgrade dataservice")

    def _stopped_epoch(self) -> int | None:
        """The epoch that the loaded checkpoint has left unfinished, until training starts."""
        saved = self._loaded
        return None if saved is None or saved["over"] or saved["epoch"] < 0 else int(saved["epoch"])

    def on_train_start(self, trainer: Any, module: Any) -> None:
        """Restores the loaders' states, and takes Lightning back into an epoch that was stopped midway."""
        fit = trainer.fit_loop
        loaders = _loaders(trainer)
        saved = self._loaded
        self._loaded = self._at_end = None
        if saved is not None and fit.is_resuming:
            if len(saved["loaders"]) != len(loaders):
                raise FailedPrecondition(
                    f"the checkpoint has states for {len(saved['loaders'])} loaders, and this run has {len(loaders)}"
                )
            if 0 <= saved["epoch"] < _epoch(trainer):
                _enter_epoch(fit, saved["epoch"] + saved["over"], midway=not saved["over"])
            for loader, state in zip(loaders, saved["loaders"], strict=True):
                loader.load_state_dict(state)
        self.on_train_epoch_start(trainer, module)
        if loaders and (_epoch(trainer) or saved is not None):
            iter(fit._data_fetcher)  # it may have read ahead from another position

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        """Gives the loaders Lightning's epoch."""
        for loader in _loaders(trainer):
            loader.set_epoch(_epoch(trainer))

    def on_train_end(self, trainer: Any, module: Any) -> None:
        """Notes the loaders' states, for a checkpoint that is saved after the fit."""
        self._at_end = _progress(trainer)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        """Notes the loaders' states, for a checkpoint that is saved after an exception."""
        if trainer.fit_loop._data_fetcher is not None and trainer.fit_loop.epoch_progress.current.started:
            with contextlib.suppress(DataServiceError):  # it must not hide the exception
                self._at_end = _progress(trainer)


def is_imported() -> bool:
    return any(package in sys.modules for package in _PACKAGES)


def install() -> None:
    """Called when a loader is made, and when it is asked for its length, as Lightning does before each fit."""
    for package in _PACKAGES:
        if f"{package}.loops.fit_loop" in sys.modules:
            _install(package)


@functools.cache
def _install(package: str) -> None:
    versions.check_imported(package)
    callback = type("ResumeLoaders", (ResumeHooks, sys.modules[package].Callback), {})
    fit_loop = sys.modules[f"{package}.loops.fit_loop"]._FitLoop
    original_skip = fit_loop.skip

    def join_fit(original: Callable[[Any], None], fit: Any) -> None:
        trainer = fit.trainer
        if _loaders(trainer):
            if not any(isinstance(one, ResumeHooks) for one in trainer.callbacks):
                trainer.callbacks.insert(0, callback())
            hooks = next(one for one in trainer.callbacks if isinstance(one, ResumeHooks))
            for state in fit._combined_loader_states_to_load:
                if isinstance(state, dict) and _KEY in state:
                    hooks.on_load_checkpoint(trainer, trainer.lightning_module, state)
        original(fit)

    def skips_fit(fit: Any) -> bool:
        """Lightning counts a stopped epoch as done. If that was the last epoch, it would skip the whole fit."""
        hooks = next((one for one in fit.trainer.callbacks if isinstance(one, ResumeHooks)), None)
        stopped = hooks._stopped_epoch() if hooks is not None and fit.is_resuming else None
        if stopped is None:
            return bool(original_skip.fget(fit))
        counts = fit.epoch_progress.current
        processed = counts.processed
        counts.processed = min(processed, stopped)
        try:
            return bool(original_skip.fget(fit))
        finally:
            counts.processed = processed

    def needs_dividing(original: Callable[[Any, Any], bool], connector: Any, loader: Any) -> bool:
        return not getattr(loader, "_chose_share", False) and original(connector, loader)

    connectors = sys.modules[f"{package}.trainer.connectors.data_connector"]
    replace_method(connectors._DataConnector, "_requires_distributed_sampler", needs_dividing)
    replace_method(fit_loop, "_load_combined_loader_states", join_fit)
    fit_loop.skip = property(skips_fit)
