"""One rank of a language model's run. Its arguments are a folder, a framework and the data's URL.

It writes its batches' digests and its state into the folder. Files there tell it what else to do.
"""

import hashlib
import json
import os
import sys
import time
from pathlib import Path

import numpy as np

import dataservice as ds

FILES = 48
SECRET = "a-planted-secret-of-the-environment"


def pipeline(url, tally=None):
    def tokenize(document):
        if tally is not None and ds.context().epoch == 0:
            assert os.environ["PLANTED"] == SECRET
            with open(tally / f"tally of {os.readlink('/proc/self/ns/net')}", "a") as file:
                file.write("x")
            time.sleep(0.001)  # as a tokenizer's work, of which the machines here could not do much at once
        return np.frombuffer(document["text"].encode(), np.uint8).astype(np.int32)

    documents = ds.Dataset.from_jsonl([f"{url}/{number}.jsonl.gz" for number in range(FILES)])
    return documents.filter(lambda document: document["id"] % 9).map(tokenize).resplit(512).pack(256).batch(16)


def digest(batch):
    return hashlib.sha256(batch["tokens"]).hexdigest()[:16]


def join_run(framework):
    size, rank = (int(os.environ.get(f"SLURM_{name}", -1)) for name in ("NTASKS", "PROCID"))
    if framework == "jax":
        import jax

        jax.distributed.initialize(f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}", size, rank)
        return rank, None
    import torch.distributed

    torch.distributed.init_process_group("gloo", world_size=size, rank=rank)
    return torch.distributed.get_rank(), torch.distributed.barrier


def main(folder, framework, url):
    os.environ["PLANTED"] = SECRET
    settings = json.loads((folder / "settings").read_text())
    loader = pipeline(url, folder).distribute(num_consumers="auto", executors=1, timeout=120)
    rank, barrier = join_run(framework)
    if rank in settings.get("idle", ()):
        barrier()
        return
    if "state" in settings:
        loader.load_state_dict(settings["state"])
    result = {"digests": [], "state": None}
    for step, batch in enumerate(loader, 1):
        result["digests"].append([digest({"tokens": row}) for row in batch["tokens"]])
        if step == 3:
            result["state"] = loader.state_dict()
    (folder / f"rank {rank}").write_text(json.dumps(result))
    if settings.get("idle"):
        barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
