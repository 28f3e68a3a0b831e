"""Trains a small byte-level language model. Kill it at any time and start it again: the final loss is the same."""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import nn

import dataservice as ds

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint", type=Path, help="a file to save to, and to resume from")
parser.add_argument("--text", default=argparse.__file__, help="a text file; by default, some of Python's source")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--pause-at", type=int, help="wait for a line of input after this step")
options = parser.parse_args()

lines = ds.Dataset.from_text(options.text).shuffle().filter(str.strip)
tokens = lines.map(lambda line: np.frombuffer(f"{line.strip()}\n".encode(), np.uint8).astype(np.int64))
loader = tokens.pack(33).batch(32).distribute(framework="torch")

torch.manual_seed(0)
torch.set_num_threads(1)
model = nn.ModuleDict(
    {"embed": nn.Embedding(256, 32), "gru": nn.GRU(32, 64, batch_first=True), "out": nn.Linear(64, 256)}
)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
parts, step, loss = {"model": model, "optimizer": optimizer, "loader": loader}, 0, None

if options.checkpoint.exists():
    saved = torch.load(options.checkpoint)
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    step, loss = saved["step"], saved["loss"]
    print(f"resumed after step {step}")

for epoch in range(loader.epoch, options.epochs):
    for batch in loader:
        text = batch["tokens"]
        scores = model.out(model.gru(model.embed(text[:, :-1]))[0])
        loss = nn.functional.cross_entropy(scores.transpose(1, 2), text[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        if step % 10 == 0:
            partial = options.checkpoint.with_suffix(".partial")
            torch.save(
                {name: part.state_dict() for name, part in parts.items()} | {"step": step, "loss": loss}, partial
            )
            partial.replace(options.checkpoint)
            print(f"epoch {epoch + 1}, step {step}: loss {loss.item():.3f}", flush=True)
        if step == options.pause_at:
            input("paused\n")
print(f"final loss {loss.item()!r} after {step} steps")
