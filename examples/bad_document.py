"""A language-model run dies at a planted bad document. This finds the document by its step, excludes it, and resumes.

The first run has two ranks, and the second has three. Each rank is a process, as under torchrun. The model predicts
each byte from the one before, and the ranks add up their counts of byte pairs as real ranks add up gradients.
"""

import argparse
import json
import multiprocessing.connection
import os
import random
import signal
from pathlib import Path

import numpy as np

import dataservice as ds

SPIKE = 3.0  # nats for each byte. The corpus has about 1.4
CHECKPOINT_EVERY = 5


def write_corpus(folder):
    rng = random.Random(0)
    words = ["the", "loader", "reads", "a", "batch", "of", "text", "and", "model", "learns", "from", "each", "step"]
    for part in range(4):
        lines = [" ".join(rng.choices(words, k=rng.randint(5, 30))) for _ in range(300)]
        if part == 2:
            lines[117] = "".join(rng.choices("0123456789ABCDEF%$#@", k=1200))
        (folder / f"part-{part}.txt").write_text("\n".join(lines) + "\n")


def tokenize(line):
    return np.frombuffer(f"{line}\n".encode(), np.uint8)


def batches_of(folder):
    lines = ds.Dataset.from_text(str(folder / "part-*.txt")).shuffle()
    return lines.map(tokenize).pack(128).batch(4)


def pairs_of(batch):
    """The pairs of neighbouring bytes within each document."""
    tokens = batch["tokens"]
    segments = batch["segment_ids"]
    is_pair = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)
    return tokens[:, :-1][is_pair], tokens[:, 1:][is_pair]


def loss_of(counts, first, second):
    return -np.log(counts[first, second] / counts.sum(axis=1)[first]).mean()


def train(folder, rank, ranks, model, barrier, excluded):
    counts = np.frombuffer(model.get_obj()).reshape(256, 256)
    checkpoint = folder / "checkpoint.json"
    with batches_of(folder).distribute(executors=0, num_consumers=ranks, consumer_index=rank) as loader:
        if checkpoint.exists():
            loader.load_state_dict(json.loads(checkpoint.read_text())["loader"])
        loader.exclude(excluded)
        for step, batch in enumerate(loader, loader.next_step):
            pairs = pairs_of(batch)
            loss = loss_of(counts, *pairs)
            if step >= CHECKPOINT_EVERY and loss > SPIKE:
                (folder / f"spike-{rank}.json").write_text(json.dumps({"step": step, "rank": rank, "loss": loss}))
                os.kill(os.getpid(), signal.SIGKILL)
            barrier.wait()
            with model.get_lock():
                np.add.at(counts, pairs, 1)
            barrier.wait()
            if rank == 0 and (step + 1) % CHECKPOINT_EVERY == 0:
                partial = checkpoint.with_suffix(".partial")
                partial.write_text(json.dumps({"loader": loader.state_dict(), "model": counts.tolist()}))
                partial.replace(checkpoint)
    if rank == 0:
        print(f"{ranks} ranks finished the epoch, with a last loss of {loss:.2f}")


def saved_model(folder):
    checkpoint = folder / "checkpoint.json"
    return np.array(json.loads(checkpoint.read_text())["model"]) if checkpoint.exists() else np.full((256, 256), 0.01)


def run(folder, ranks, excluded=()):
    """Returns whether all ranks finished. Like torchrun, it ends the others when one dies."""
    context = multiprocessing.get_context("spawn")
    shared = context.Array("d", saved_model(folder).ravel().tolist()), context.Barrier(ranks)
    processes = [context.Process(target=train, args=(folder, rank, ranks, *shared, excluded)) for rank in range(ranks)]
    for process in processes:
        process.start()
    while not any(process.exitcode for process in processes):
        running = [process.sentinel for process in processes if process.exitcode is None]
        if not running:
            break
        multiprocessing.connection.wait(running)
    for process in processes:
        process.kill()
        process.join()
    return not any(process.exitcode for process in processes)


def worst_document(folder, step, rank, ranks):
    """Of that rank's batch at that step. `dataservice inspect` lists the same records from a shell."""
    with batches_of(folder).distribute(executors=0, num_consumers=ranks, consumer_index=rank) as loader:
        loader.load_state_dict(json.loads((folder / "checkpoint.json").read_text())["loader"])
        samples = loader.samples(step)
    counts = saved_model(folder)

    def loss_of_document(sample):
        tokens = tokenize(Path(sample.file).read_text().splitlines()[sample.offset])
        return loss_of(counts, tokens[:-1], tokens[1:])

    return max(samples, key=loss_of_document)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the corpus and the checkpoint")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True)
    write_corpus(folder)

    if run(folder, ranks=2):
        raise SystemExit("the first run met no bad document")
    spike = json.loads(min(path.read_text() for path in folder.glob("spike-*.json") if path.stat().st_size))
    print(f"rank {spike['rank']} of 2 died at step {spike['step']}, with a loss of {spike['loss']:.2f}")

    culprit = worst_document(folder, spike["step"], spike["rank"], ranks=2)
    print(f"the bad document is record {culprit.offset} of {Path(culprit.file).name}", flush=True)

    if not run(folder, ranks=3, excluded=[culprit]):
        raise SystemExit("the second run died too")


if __name__ == "__main__":
    main()
