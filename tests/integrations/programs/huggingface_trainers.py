"""The Hugging Face Trainer and Accelerate resume with the batches and the weights of an unbroken run."""

import gc
import tempfile
from pathlib import Path

import accelerate
import older_torch  # noqa: F401
import pytest
import torch
import transformers

import dataservice as ds
from dataservice.integrations.huggingface import Trainer

gc.freeze()  # or each run of the Trainer would go through all that was imported
torch.set_num_threads(1)
cluster = ds.LocalCluster(executors=1)
fetched = []
# After a resume, an older Trainer misses the short last update of that epoch, whatever its loader is.
ACCUMULATED = 2 if hasattr(transformers.Trainer, "get_resumed_dataloader") else 1


def sample(x):
    fetched.append(x)
    tokens = torch.tensor([x % 16, 1, 2])
    return {"input_ids": tokens, "labels": tokens}


def plain(x):
    return {"input_ids": x[:, None].repeat(3, 1), "labels": x[:, None].repeat(3, 1)}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (sample(x + ds.context().epoch) for x in range(9))


numbers = ds.Dataset.range(9).shuffle()
LOADERS = {
    "DataLoader": lambda: ds.DataLoader(list(map(sample, range(9))), 2, shuffle=True, num_workers=0, seed=1),
    "iterable": lambda: ds.DataLoader(Stream(), 2, num_workers=0),
    "Loader": lambda: numbers.batch(2).map(plain).distribute(cluster, framework="torch"),
    "filtered": lambda: numbers.filter(lambda x: x < 8).batch(2).map(plain).distribute(cluster, framework="torch"),
}


def new_model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "n_positions": 4, "n_embd": 4, "n_layer": 1, "n_head": 1}
    model, seen = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)), []

    def note(module, args, kwargs):
        if module.training:
            seen.append(kwargs["input_ids"][:, 0].tolist())

    model.register_forward_pre_hook(note, with_kwargs=True)
    return model, seen


def same_weights(one, other):
    return all(map(torch.equal, one.parameters(), other.parameters()))


def train(make, checkpoint=None, **options):
    (model, seen), done = new_model(), {}

    class Count(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            done[Path(args.output_dir, f"checkpoint-{state.global_step}")] = len(seen)

    options = {"max_steps": 7, "save_steps": 1, "save_strategy": "no" if checkpoint else "steps"} | options
    arguments = transformers.TrainingArguments(
        tempfile.mkdtemp(dir="."), gradient_accumulation_steps=ACCUMULATED, use_cpu=True, disable_tqdm=True, **options
    )
    with make() as loader:
        trainer = Trainer(model, arguments, train_dataset=loader, callbacks=[Count()])
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return trainer, seen, done


for name, make in LOADERS.items():
    whole, seen, done = train(make)
    with make() as loader:
        assert seen == [batch["input_ids"][:, 0].tolist() for _ in range(4) for batch in loader][: len(seen)], name
    assert len(done) == 7
    for checkpoint, count in list(done.items())[1:6]:
        resumed, rest, _ = train(make, checkpoint)
        assert rest == seen[count:], (name, checkpoint, rest)
        assert same_weights(resumed.model, whole.model), (name, checkpoint)
    with make() as loader:
        assert whole.evaluate(loader)["eval_loss"] > 0

(checkpoint / "dataservice_state.json").unlink()
with pytest.raises(ds.errors.FailedPrecondition, match="position is unknown"):
    train(make, checkpoint)


def large():
    return ds.DataLoader(ds.Dataset.range(320).map(sample), 32, num_workers=0)


for skip in (False, True):
    *_, late = train(large, max_steps=4, save_steps=4)[2]
    fetched.clear()
    train(large, late, max_steps=5, ignore_data_skip=skip)
    assert fetched == list(range(128 * ACCUMULATED, 160 * ACCUMULATED)), "no replay"


def with_accelerate(make, checkpoint=None):
    accelerate.state.AcceleratorState._reset_state(True)
    accelerator, (model, seen), done = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), new_model(), {}
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), make())
    accelerator.register_for_checkpointing(loader)
    if checkpoint:
        accelerator.load_state(checkpoint)
    for _ in range(loader.epoch, 3):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients and not checkpoint and len(seen) in (2, 4, 10):
                done[accelerator.save_state(tempfile.mkdtemp(dir="."))] = len(seen)
    loader.close()
    return model, seen, done


for name, make in LOADERS.items():
    whole, seen, done = with_accelerate(make)
    assert len(done) == 3
    for checkpoint, count in done.items():
        resumed, rest, _ = with_accelerate(make, checkpoint)
        assert rest == seen[count:], (name, count, rest)
        assert same_weights(resumed, whole), (name, count)

# A state that was saved without Accelerate's wrapper goes on in the loader's own order.
saved = LOADERS["DataLoader"]()
batches = iter(saved)
next(batches)
given = LOADERS["DataLoader"]()
prepared = accelerate.Accelerator(cpu=True).prepare(given)
given.load_state_dict(saved.state_dict())
assert [batch["labels"].tolist() for batch in prepared] == [batch["labels"].tolist() for batch in batches]
cluster.close()
