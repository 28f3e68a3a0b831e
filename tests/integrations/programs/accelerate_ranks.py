"""On two ranks, Accelerate and the Hugging Face Trainer do with a ds.DataLoader what they do with PyTorch's."""

import itertools
import os
import traceback

import older_torch  # noqa: F401
import pytest
import torch
import transformers
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import gather_object
from rank_exit import end_rank

import dataservice as ds
from dataservice.integrations.huggingface import Trainer

data = torch.utils.data
rank = int(os.environ["RANK"])


class Numbers(data.Dataset):
    def __len__(self):
        return 75

    def __getitem__(self, index):
        return index


class Stream(data.IterableDataset):
    length = 75

    def __iter__(self):
        return iter(range(self.length))


def collate_in_executor(samples):
    assert any("dataservice/executor" in frame.filename for frame in traceback.extract_stack())
    return data.default_collate(samples)


def ours(dataset, **options):
    return ds.DataLoader(dataset, 8, num_workers=1, collate_fn=collate_in_executor, **options)


def theirs(dataset, **options):
    return data.DataLoader(dataset, 8, **options)


def accelerator_with(**configuration):
    return Accelerator(
        cpu=True, gradient_accumulation_steps=2, dataloader_config=DataLoaderConfiguration(**configuration)
    )


def train(loader, **configuration):
    """Each step's batch, learning rate, whether it was an update, and what was gathered."""
    accelerator = accelerator_with(**configuration)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0)
    total = 2 * len(loader) if isinstance(loader.dataset, Numbers) else 20
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / total))
    optimizer, loader, scheduler = accelerator.prepare(optimizer, loader, scheduler)
    seen = []
    for epoch in range(2):
        for batch in loader:
            with accelerator.accumulate():
                optimizer.step()
                scheduler.step()
            gathered = accelerator.gather_for_metrics(batch).tolist()
            seen.append((epoch, batch.tolist(), scheduler.get_last_lr(), accelerator.sync_gradients, gathered))
        seen.append(torch.rand(()).item())
    return seen, [batch.tolist() for batch in accelerator.skip_first_batches(loader, 2)]


CASES = [
    (Numbers, {}, {}),
    (Numbers, {"shuffle": True}, {}),
    (Numbers, {"shuffle": True, "drop_last": True}, {"use_seedable_sampler": True}),
    (Numbers, {"shuffle": True}, {"split_batches": True}),
    (Numbers, {"sampler": range(74, 0, -1)}, {"dispatch_batches": True}),
    (Stream, {}, {}),
    (Stream, {}, {"dispatch_batches": False}),
]
for kind, options, configuration in CASES:
    runs = []
    for make in (ours, theirs):
        torch.manual_seed(rank)
        runs.append(train(make(kind(), **options), **configuration))
    assert runs[0] == runs[1], (kind, options, configuration, runs)

# Rank 0's state resumes every rank, after every step.
Stream.length = 74  # Accelerate pads an odd last batch from the first batch that it has seen
for kind, options, configuration in (CASES[1], CASES[2], CASES[5], CASES[6]):

    def prepared(kind=kind, options=options, configuration=configuration):
        torch.manual_seed(rank)
        return accelerator_with(**configuration).prepare(ds.DataLoader(kind(), 8, num_workers=0, **options))

    def steps(loader):
        for _ in range(loader.iteration, 2):
            for batch in loader:
                yield batch.tolist(), gather_object([loader.state_dict()])[0]

    whole = list(steps(prepared()))
    for done, (_, state) in enumerate(whole, 1):
        resumed = prepared()
        resumed.load_state_dict(state)
        rest = [batch for batch, _ in steps(resumed)]
        assert rest == [batch for batch, _ in whole[done:]], (kind, options, configuration, done, rest)

# A loader that deals out its own batches passes through, unless its length has gone into a schedule.
with pytest.raises(ds.errors.InvalidArgument, match="the schedule would end early"):
    train(ours(Numbers(), num_consumers="auto"))
dealt = ours(Numbers(), shuffle=True, num_consumers="auto", remainder="uneven")
assert accelerator_with().prepare(dealt) is dealt
assert sorted(gather_object([x for batch in dealt for x in batch.tolist()])) == list(range(75))
with pytest.raises(ds.errors.InvalidArgument, match="has no indices"):
    accelerator_with().prepare(ours(ds.Dataset.range(9).filter(bool)))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.seen = []

    def forward(self, x, labels):
        if self.training:
            self.seen.append(x.tolist())
        return {"loss": (self.weight - x).square().mean(), "logits": x}


rows = [{"x": float(x), "labels": x} for x in range(75)]


def fit(given, checkpoint=None):
    model = Model()
    arguments = transformers.TrainingArguments(
        "trainer",
        per_device_train_batch_size=8,
        per_device_eval_batch_size=8,
        num_train_epochs=2,
        use_cpu=True,
        disable_tqdm=True,
        save_steps=3,
        save_strategy="no" if checkpoint else "steps",
        ddp_backend="gloo",
        report_to=[],
    )
    trainer = Trainer(model, arguments, train_dataset=given(shuffle=True))
    trainer.train(resume_from_checkpoint=checkpoint)
    return model.seen, trainer.predict(given()).predictions.tolist()


def as_loader(**options):
    return ds.DataLoader(rows, 8, num_workers=1, **options)


expected = fit(lambda **_: rows)
assert expected[1] == list(range(75))
assert fit(as_loader) == expected
assert len(set(itertools.chain(*gather_object(expected[0][:5])))) == 75
for done in (3, 6):
    assert fit(as_loader, f"trainer/checkpoint-{done}")[0] == expected[0][done:]
end_rank()
