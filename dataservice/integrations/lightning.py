"""The callback that keeps loaders in step with Lightning's epochs and checkpoints."""

try:
    from lightning.pytorch import Callback
except ImportError as error:
    raise ImportError("dataservice.integrations.lightning needs Lightning: pip install lightning") from error

from dataservice.integrations.lightning_hook import ResumeHooks

__all__ = ["ResumeLoaders"]


class ResumeLoaders(ResumeHooks, Callback):  # type: ignore[misc]
    """A Lightning callback that makes a run go on from any checkpoint with the same training batches.

    A Trainer that fits a loader adds this callback by itself, so listing it is optional. The callback gives the
    training loaders Lightning's epoch, and stores their states in each checkpoint. A run that was stopped in mid-epoch,
    as by `max_steps`, goes on with that epoch. A checkpoint between two updates lacks the accumulated gradients.

    Examples:
        >>> import lightning
        >>> import torch
        >>> from dataservice.integrations.lightning import ResumeLoaders
        >>> class Model(lightning.LightningModule):
        ...     def training_step(self, batch):
        ...         print(batch.tolist())
        ...     def configure_optimizers(self):
        ...         return torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        >>> quiet = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        >>> trainer = lightning.Trainer(max_steps=1, callbacks=[ResumeLoaders()], **quiet)
        >>> trainer.fit(Model(), ds.DataLoader(range(6), batch_size=2, num_workers=0))
        [0, 1]
        >>> trainer.save_checkpoint("run.ckpt")
        >>> trainer = lightning.Trainer(max_steps=3, **quiet)
        >>> trainer.fit(Model(), ds.DataLoader(range(6), batch_size=2, num_workers=0), ckpt_path="run.ckpt")
        [2, 3]
        [4, 5]
    """
