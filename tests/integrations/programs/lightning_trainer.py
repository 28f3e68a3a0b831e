"""Lightning resumes from every kind of checkpoint with the batches and the weights of an unbroken run."""

import logging
import tempfile
import warnings
from pathlib import Path

import lightning
import pytest
import torch

import dataservice as ds
from dataservice.integrations.lightning import ResumeLoaders

logging.disable(logging.INFO)
warnings.simplefilter("ignore")
cluster = ds.LocalCluster(executors=1)
fetched = []


def note(x):
    fetched.append(x)
    return x


class Numbers(torch.utils.data.Dataset):
    def __len__(self):
        return 9

    def __getitem__(self, index):
        return note(index)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (x + 10 * ds.context().epoch for x in range(9))


numbers = ds.Dataset.range(9).shuffle()
LOADERS = {
    "DataLoader": lambda: ds.DataLoader(Numbers(), 2, shuffle=True, num_workers=0),
    "sampler": lambda: ds.DataLoader(
        range(9), 2, shuffle=True, generator=torch.Generator().manual_seed(1), num_workers=0
    ),
    "iterable": lambda: ds.DataLoader(Stream(), 2, num_workers=0),
    "Loader": lambda: numbers.batch(2).distribute(cluster, framework="torch"),
    "filtered": lambda: numbers.filter(lambda x: x < 9).batch(2).distribute(cluster, framework="torch"),
}


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch, index):
        self.seen.append((self.current_epoch, index, batch.tolist()))
        return (self.weight - batch).square().mean()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class SaveEverywhere(lightning.Callback):
    def __init__(self):
        self.folder, self.saved = Path(tempfile.mkdtemp(dir=".")), []

    def save(self, trainer, module, occasion):
        path = self.folder / f"{occasion}-{len(module.seen)}.ckpt"
        trainer.save_checkpoint(path)
        self.saved.append((path, len(module.seen)))

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if index in (1, 4) and trainer.current_epoch < 2:  # after an update, and the epoch's last batch
            self.save(trainer, module, "batch")

    def on_validation_end(self, trainer, module):
        if trainer.current_epoch == 1:
            self.save(trainer, module, "validation")

    def on_train_epoch_end(self, trainer, module):
        if trainer.current_epoch == 1:
            self.save(trainer, module, "epoch")


def fit(make, *callbacks, checkpoint=None, validate=False, glue=False, **options):
    trainer = lightning.Trainer(
        accelerator="cpu",
        accumulate_grad_batches=2,
        callbacks=[*[ResumeLoaders()] * glue, *callbacks],
        num_sanity_val_steps=0,
        **dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False),
        **{"max_epochs": 3} | options,
    )
    model = Model()
    with make() as loader:
        trainer.fit(model, loader, ds.DataLoader(range(2), num_workers=0) if validate else None, ckpt_path=checkpoint)
    return trainer, model


def check_resumes(name, twice=False, **options):
    saver = SaveEverywhere()
    torch.manual_seed(0)
    _, whole = fit(LOADERS[name], saver, **options)
    torch.manual_seed(0)
    with LOADERS[name]() as loader:
        epochs = [[batch.tolist() for batch in loader][: options.get("limit_train_batches")] for _ in range(3)]
    assert whole.seen == [(e, i, batch) for e in range(3) for i, batch in enumerate(epochs[e])], (name, options)
    assert len(saver.saved) >= 3
    for path, done in saver.saved:
        again = SaveEverywhere()
        _, rest = fit(LOADERS[name], *[again] * twice, checkpoint=path, **options)
        assert rest.seen == whole.seen[done:], (name, options, path.name, rest.seen)
        assert rest.weight == whole.weight
        for later, more in again.saved:
            _, last = fit(LOADERS[name], checkpoint=later, **options)
            assert last.seen == whole.seen[done + more :], (name, path.name, later.name, last.seen)
    return whole


for name in LOADERS:
    whole = check_resumes(name, twice=name == "iterable")
    check_resumes(name, validate=True, max_steps=9, max_epochs=-1)
    for steps, done in ((4, 7), (6, 10)):  # a fit that has ended, within an epoch and at its end
        torch.manual_seed(0)
        fit(LOADERS[name], max_steps=steps)[0].save_checkpoint("stopped.ckpt")
        assert fit(LOADERS[name], checkpoint="stopped.ckpt")[1].seen == whole.seen[done:], (name, steps)
        last = fit(LOADERS[name], checkpoint="stopped.ckpt", max_epochs=2)[1].seen  # the stopped epoch is the last
        assert last == whole.seen[done:10], (name, steps)
check_resumes("filtered", limit_train_batches=2)
check_resumes("filtered", validate=True)
check_resumes("Loader", max_steps=9)
check_resumes("filtered", glue=True)


class Interrupted(Stream):
    at = None

    def __iter__(self):
        for x in range(160):
            if x == self.at:
                raise OSError("interrupted")
            yield x


class SaveOnError(lightning.Callback):
    def __init__(self, at=None):
        self.at = at

    def on_before_backward(self, trainer, module, loss):
        if len(module.seen) == self.at:
            raise OSError("interrupted")

    def on_exception(self, trainer, module, exception):
        trainer.save_checkpoint("failed.ckpt")


def interrupted():
    return ds.DataLoader(Interrupted(), 32, num_workers=0)


for Interrupted.at, step in ((None, 3), (100, None)):  # within the third step, and while it reads ahead of that
    with pytest.raises(OSError, match="interrupted"):
        fit(interrupted, SaveOnError(step))
    Interrupted.at = None
    assert [batch[0] for *_, batch in fit(interrupted, checkpoint="failed.ckpt", max_epochs=1)[1].seen] == [64, 96, 128]

# No replay.
Numbers.__len__ = lambda self: 320
large = lambda: ds.DataLoader(Numbers(), 32, num_workers=0)  # noqa: E731
fit(large, max_steps=4)[0].save_checkpoint("late.ckpt")
fetched.clear()
fit(large, checkpoint="late.ckpt", max_epochs=-1, max_steps=5)
assert fetched == list(range(256, 320)), fetched
cluster.close()
