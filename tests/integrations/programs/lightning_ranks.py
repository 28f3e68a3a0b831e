"""On two ranks, Lightning does with a ds.DataLoader what it does with PyTorch's."""

import itertools
import logging
import warnings

import lightning
import pytorch_lightning
import torch
from rank_exit import end_rank

import dataservice as ds

logging.disable(logging.INFO)
warnings.simplefilter("ignore")
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
numbers = [float(x) for x in range(37)]


def run(package, make, in_hooks=False, checkpoint=None):
    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))
            self.seen = []

        def training_step(self, batch):
            self.seen.append(batch.tolist())
            return (self.weight - batch).square().mean()

        def on_train_batch_end(self, *_):
            if len(self.seen) == 7 and checkpoint is None:
                self.trainer.save_checkpoint("seventh.ckpt")

        def validation_step(self, batch):
            self.log("mean", batch.mean(), sync_dist=True)

        def predict_step(self, batch):
            return batch.tolist()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

        def train_dataloader(self):
            return make(shuffle=True)

        def val_dataloader(self):
            return make()

    package.seed_everything(3, workers=True)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = package.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, **quiet)
    model = Model()
    trainer.fit(model, *(() if in_hooks else (make(shuffle=True), make())), ckpt_path=checkpoint)
    return model.seen, model.weight.item(), trainer.callback_metrics["mean"].item(), trainer.predict(model, make())


def of(kind, **own):
    return lambda **options: kind(numbers, 4, **own, **options)


def of_all_ranks(batches):
    gathered = [None, None]
    torch.distributed.all_gather_object(gathered, list(itertools.chain(*batches)))
    return sorted(itertools.chain(*gathered))


for package, in_hooks in ((lightning.pytorch, False), (lightning.pytorch, True), (pytorch_lightning, True)):
    expected = run(package, of(torch.utils.data.DataLoader), in_hooks)
    assert run(package, of(ds.DataLoader, num_workers=1), in_hooks) == expected, (package, in_hooks)
    resumed = run(package, of(ds.DataLoader, num_workers=0), in_hooks, "seventh.ckpt")
    assert resumed[:2] == (expected[0][7:], expected[1]), (package, in_hooks)


# The loader that Lightning builds anew keeps the arguments that PyTorch's does not have.
def outside_the_program(batch):
    assert not torch.distributed.is_initialized()
    return torch.tensor(batch)


with ds.LocalCluster(executors=1) as cluster:
    assert run(lightning.pytorch, of(ds.DataLoader, service=cluster, collate_fn=outside_the_program))[3] == expected[3]

dealt = of(ds.DataLoader, num_workers=1, num_consumers="auto", remainder="pad")
seen, _, _, predicted = run(lightning.pytorch, dealt)
assert len(seen) == 15
assert sorted(set(of_all_ranks(seen[:5]))) == of_all_ranks(predicted) == numbers
assert run(lightning.pytorch, dealt, checkpoint="seventh.ckpt")[0] == seen[7:]

# Lightning would put a sampler that pads in place of this one.
own_sampler = ds.DataLoader(numbers, 4, sampler=torch.utils.data.SequentialSampler(numbers), num_consumers="auto")
seen = run(lightning.pytorch, lambda shuffle=False: own_sampler if shuffle else dealt())[0]
assert of_all_ranks(seen[: len(seen) // 3]) == numbers
end_rank()
