"""The callback that keeps loaders in step with Lightning's epochs and checkpoints."""

try:
    from lightning.pytorch import Callback
except ImportError as error:
    raise ImportError("dataservice.integrations.lightning needs Lightning: pip install lightning") from error

from dataservice.integrations.lightning_hook import ResumeHooks

__all__ = ["ResumeLoaders"]


class ResumeLoaders(ResumeHooks, Callback):  # type: ignore[misc]
    """Makes a run go on from any checkpoint with the same training batches.

    A Trainer that fits a loader adds this callback by itself.

    Example:
        trainer = lightning.Trainer(callbacks=[ResumeLoaders()])
    """
