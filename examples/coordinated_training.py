"""Fits a linear model on several ranks, which use the coordination service to start together and to end together.

With a dispatcher and a worker running, start each rank in a shell of its own:

    python examples/coordinated_training.py --rank 0 --ranks 2 --epochs 10000
    python examples/coordinated_training.py --rank 1 --ranks 2 --epochs 10000

Kill one, and the other exits with an error that names it. Start both again, and they train again.
"""

import argparse
import os
import socket
import sys

import numpy as np

import dataservice as ds
from dataservice.coordination import Agent, GroupError

FEATURES = 8


def make_dataset():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(1536, FEATURES))
    targets = features @ np.arange(FEATURES) + rng.normal(0, 0.1, len(features))
    return ds.Dataset.from_arrays({"x": features, "y": targets}).shuffle().batch(32)


def read_epochs(agent, options, dataset_id):
    """Yields this rank's batches of each epoch."""
    share = {"job_name": options.name, "num_consumers": options.ranks, "consumer_index": options.rank}
    with ds.from_dataset_id(options.service, dataset_id, **share) as loader:
        agent.on_error(lambda _: loader.close())  # ends a wait for data, should the dispatcher be what failed
        for _ in range(options.epochs):
            yield iter(loader)


def average(agent, options, weights):
    """Enough for a few numbers. A real model would use its framework's all-reduce."""
    agent.insert_key_value(f"weights/{options.rank}", weights.tobytes(), overwrite=True)
    agent.barrier("weights written")
    mean = np.mean([np.frombuffer(agent.get_key_value(f"weights/{rank}")) for rank in range(options.ranks)], axis=0)
    agent.barrier("weights read")
    return mean


def train(agent, options):
    devices = agent.wait_for_all_tasks([f"{socket.gethostname()}/cpu"])
    print(f"rank {options.rank} met {len(devices)} ranks, with the devices {devices}", flush=True)
    if options.rank == 0:
        agent.insert_key_value("dataset/id", ds.register_dataset(options.service, make_dataset()))

    weights = np.zeros(FEATURES)
    for epoch, batches in enumerate(read_epochs(agent, options, agent.get_key_value("dataset/id"))):
        for batch in batches:
            agent.check()
            weights -= 0.1 * batch["x"].T @ (batch["x"] @ weights - batch["y"]) / len(batch["y"])
        weights = average(agent, options, weights)
        print(f"epoch {epoch + 1}: distance {np.linalg.norm(weights - np.arange(FEATURES)):.6f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--service", default="127.0.0.1:5050", help="the dispatcher (default: %(default)s)")
    parser.add_argument("--coordination", help="a coordination service that runs alone (default: the dispatcher's)")
    parser.add_argument("--name", default="coordinated-training", help="of this job (default: %(default)s)")
    parser.add_argument("--rank", type=int, default=os.environ.get("RANK", 0), help="(default: $RANK, or 0)")
    parser.add_argument(
        "--ranks", type=int, default=os.environ.get("WORLD_SIZE", 1), help="(default: $WORLD_SIZE, or 1)"
    )
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()

    address = options.coordination or options.service
    try:
        with Agent(address, options.name, task=options.rank, num_tasks=options.ranks) as agent:
            try:
                train(agent, options)
            except ds.errors.Cancelled:
                agent.check()
                raise
    except GroupError as error:
        sys.exit(f"rank {options.rank} stops because of rank {error.source}: {error}")
    except ds.errors.Unavailable as error:
        sys.exit(f"rank {options.rank} stops: {error}")


if __name__ == "__main__":
    main()
