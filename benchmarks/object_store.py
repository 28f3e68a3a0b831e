"""Reads one data set from a simulated object store, with each loader: python benchmarks/object_store.py [options]

The data is 64 shards of 125 records of about 110 KB, which nothing decodes. It is read shuffled, in batches of 64.
The store answers each request after 30 ms, sends 80 MB/s on each connection, and counts what it sends.

webdataset and dataservice read the same tar files. LitData and MosaicML Streaming read the same records, in shards of
that size, in their own formats. They cannot read plain HTTP, so they use their S3 clients on the same store. The peers
pin their dependencies, so they run in the interpreter that --peers names:

    python -m venv peers && peers/bin/pip install torch webdataset litdata mosaicml-streaming

A trial is a new process with an empty cache. Its clock starts after it has imported its library. So the first epoch
includes building the dataset, listing, indexing and starting workers, for every loader. A round has one trial of each
loader, and each figure is the median of the rounds. A trial fails unless every epoch has each record once.
Everything runs where only loopback exists.
"""

import argparse
import contextlib
import functools
import http.server
import importlib.util
import io
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
import urllib.parse
import urllib.request
from pathlib import Path

from offline import offline_environment, sealed

SHARDS = 64
SHARD_RECORDS = 125
RECORDS = SHARDS * SHARD_RECORDS
RECORD_BYTES = (80_000, 140_000)
BATCH = 64
BUFFER = 1000
DELAY_SECONDS = 0.03
CONNECTION_BYTES_A_SECOND = 80e6
TRIAL_SECONDS = 900

# The store


class StoreHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        if self.path == "/_counts":
            body = json.dumps(self.server.counts).encode()
            self.send_head(200, len(body), {})
            self.wfile.write(body)
            return
        self.count("requests", 1)
        time.sleep(DELAY_SECONDS)
        name = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        path = (self.server.folder / name.lstrip("/")).resolve()
        if path.is_relative_to(self.server.folder) and path.is_file():
            self.send_file(path)
        else:
            self.send_head(404, 0, {})

    def send_file(self, path):
        status = path.stat()
        headers = {"Accept-Ranges": "bytes", "ETag": f'"{status.st_mtime_ns:x}-{status.st_size:x}"'}
        span = range(status.st_size)
        wanted = re.fullmatch(r"bytes=([0-9]*)-([0-9]*)", self.headers.get("Range", ""))
        if wanted:
            first, last = wanted.groups()
            span = span[int(first) : int(last) + 1 if last else None] if first else span[-int(last) :]
            if not span:
                self.send_head(416, 0, {})
                return
            headers["Content-Range"] = f"bytes {span[0]}-{span[-1]}/{status.st_size}"
        self.send_head(206 if wanted else 200, len(span), headers)
        if self.command == "HEAD":
            return
        with path.open("rb") as file:
            for offset in span[:: 1 << 20]:
                size = min(1 << 20, span.stop - offset)
                time.sleep(size / CONNECTION_BYTES_A_SECOND)
                self.count("bytes", self.connection.sendfile(file, offset, size))

    def send_head(self, status, length, headers):
        self.send_response(status)
        for name, value in {"Content-Length": length, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def count(self, what, amount):
        with self.server.lock:
            self.server.counts[what] += amount

    def handle(self):
        with contextlib.suppress(ConnectionError):  # a reader may hang up
            super().handle()

    def log_message(self, *arguments):
        pass


class Store(http.server.ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), StoreHandler)
        self.folder = folder.resolve()
        self.counts = {"requests": 0, "bytes": 0}
        self.lock = threading.Lock()


def serve(folder):
    store = Store(Path(folder))
    print(f"http://127.0.0.1:{store.server_port}", flush=True)
    store.serve_forever()


def counts_of(url):
    with urllib.request.urlopen(f"{url}/_counts") as response:
        return json.load(response)


# The data


def size_of(number):
    low, high = RECORD_BYTES
    return low + number * 7919 % (high - low)


def record(number):
    """It starts and ends with its number."""
    mark = number.to_bytes(4, "little")
    return mark + random.Random(number).randbytes(size_of(number) - 8) + mark


def write_tars(folder):
    for shard in range(SHARDS):
        with tarfile.open(folder / f"{shard:02}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for number in range(shard * SHARD_RECORDS, (shard + 1) * SHARD_RECORDS):
                member = tarfile.TarInfo(f"{number:05}.bin")
                member.size = size_of(number)
                tar.addfile(member, io.BytesIO(record(number)))


def write_litdata(folder):
    from litdata.streaming import Cache

    writer = Cache(str(folder), chunk_size=SHARD_RECORDS)
    for number in range(RECORDS):
        writer[number] = {"bin": record(number)}
    writer.done()
    writer.merge()


def write_mds(folder):
    from streaming import MDSWriter

    shard_bytes = SHARD_RECORDS * sum(RECORD_BYTES) // 2
    with MDSWriter(out=str(folder), columns={"bin": "bytes"}, size_limit=shard_bytes) as writer:
        for number in range(RECORDS):
            writer.write({"bin": record(number)})


WRITERS = {"tars": write_tars, "litdata": write_litdata, "mds": write_mds}


def write(form, folder):
    """The folder gets its name only when it is complete."""
    unfinished = Path(f"{folder}.unfinished")
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir(parents=True)
    WRITERS[form](unfinished)
    unfinished.rename(folder)


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


# The loaders. Each imports its library, and returns a function that builds a loader. A batch has a list under "bin".


def webdataset_loader(url, data, cache, workers):
    import torch
    import webdataset

    def build():
        urls = [f"{url}/data/tars/{shard:02}.tar" for shard in range(SHARDS)]
        dataset = webdataset.WebDataset(urls, shardshuffle=SHARDS).shuffle(BUFFER).map(lambda one: {"bin": one["bin"]})
        return torch.utils.data.DataLoader(dataset, BATCH, num_workers=workers, persistent_workers=workers > 0)

    return build


def litdata_loader(url, data, cache, workers):
    from litdata import StreamingDataLoader, StreamingDataset
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # its fast client otherwise takes only https

    def build():
        dataset = StreamingDataset(
            "s3://data/litdata",
            cache_dir=cache,
            shuffle=True,
            drop_last=False,
            max_pre_download=SHARDS,  # faster here than the default, 2
            max_cache_size="100GB",
            storage_options={"endpoint_url": url},
        )
        return StreamingDataLoader(dataset, batch_size=BATCH, num_workers=workers)

    return build


def mosaic_loader(url, data, cache, workers):
    import boto3  # noqa: F401 (the library would import it in every worker, after the clock has started)
    import torch
    from streaming import StreamingDataset

    os.environ["S3_ENDPOINT_URL"] = url

    def build():
        dataset = StreamingDataset(
            remote="s3://data/mds", local=cache, batch_size=BATCH, shuffle=True, predownload=2048
        )
        for stream in dataset.streams:
            stream._downloader.clean_up()  # or the forked workers share one connection, and mix up its answers
        return torch.utils.data.DataLoader(dataset, BATCH, num_workers=workers, persistent_workers=workers > 0)

    return build


def dataservice_loader(url, data, cache, place="http", cache_share=None, **shuffle):
    os.environ["DATASERVICE_CACHE"] = cache
    if cache_share:
        os.environ["DATASERVICE_CACHE_BYTES"] = str(int(cache_share * bytes_in(data / "tars")))
    from dataservice import Dataset

    if place == "s3":
        import s3fs  # noqa: F401 (as the peers import their S3 client before the clock starts)
    folder = {"http": f"{url}/data/tars", "s3": "s3://data/tars", "local": data / "tars"}[place]

    def build():
        options = {"endpoint_url": url} if place == "s3" else None
        dataset = Dataset.from_webdataset(f"{folder}/{{00..{SHARDS - 1}}}.tar", storage_options=options)
        return dataset.shuffle(**shuffle).batch(BATCH).distribute()

    return build


CONTENDERS = {  # the name in the table, the folder that it reads, and the loader
    "webdataset": ("webdataset, 2 workers", "tars", functools.partial(webdataset_loader, workers=2)),
    "webdataset-8": ("webdataset, 8 workers", "tars", functools.partial(webdataset_loader, workers=8)),
    "litdata-0": ("LitData, no workers", "litdata", functools.partial(litdata_loader, workers=0)),
    "litdata": ("LitData, 2 workers", "litdata", functools.partial(litdata_loader, workers=2)),
    "litdata-4": ("LitData, 4 workers", "litdata", functools.partial(litdata_loader, workers=4)),
    "mosaic-0": ("MosaicML Streaming, no workers", "mds", functools.partial(mosaic_loader, workers=0)),
    "mosaic": ("MosaicML Streaming, 2 workers", "mds", functools.partial(mosaic_loader, workers=2)),
    "mosaic-8": ("MosaicML Streaming, 8 workers", "mds", functools.partial(mosaic_loader, workers=8)),
    "ours-stream": (
        f"dataservice, `shuffle({BUFFER})`",
        "tars",
        functools.partial(dataservice_loader, buffer_size=BUFFER),
    ),
    "ours": ("dataservice, `shuffle()`", "tars", dataservice_loader),
    "ours-s3": ("dataservice, `shuffle()`, through s3fs", "tars", functools.partial(dataservice_loader, place="s3")),
    "ours-shards": (
        "dataservice, `shuffle(shards=2)`, a cache of a tenth",
        "tars",
        functools.partial(dataservice_loader, cache_share=0.1, shards=2),
    ),
    "ours-local": (
        "dataservice, `shuffle()`, local files",
        "tars",
        functools.partial(dataservice_loader, place="local"),
    ),
}


# One trial


def numbers_in(batch):
    numbers = []
    for payload in batch["bin"]:
        number = int.from_bytes(payload[:4], "little")
        if len(payload) != size_of(number) or payload[-4:] != payload[:4]:
            raise AssertionError(f"record {number} is damaged")
        numbers.append(number)
    return numbers


def run_epoch(loader, began):
    batches = []
    first_batch_seconds = None
    for batch in loader:
        first_batch_seconds = first_batch_seconds or time.perf_counter() - began
        batches.append(numbers_in(batch))
    seconds = time.perf_counter() - began
    seen = sorted(number for numbers in batches for number in numbers)
    if seen != list(range(RECORDS)):
        raise AssertionError(f"an epoch had {len(seen)} records, of which {len(set(seen))} were distinct")
    shards = [len({number // SHARD_RECORDS for number in numbers}) for numbers in batches if len(numbers) == BATCH]
    return {"seconds": seconds, "first_batch_seconds": first_batch_seconds, "shards": statistics.mean(shards)}


def trial(name, url, data, scratch, epochs):
    build = CONTENDERS[name][2](url, Path(data), f"{scratch}/cache")
    before = counts_of(url)
    began = time.perf_counter()
    loader = build()
    results = []
    for _ in range(int(epochs)):
        result = run_epoch(loader, began)
        began = time.perf_counter()  # a loader may work ahead, so the time between epochs counts too
        after = counts_of(url)
        results.append(result | {what: after[what] - before[what] for what in after})
        before = after
    Path(scratch, "result.json").write_text(json.dumps(results))
    if name.startswith("ours"):
        loader.close()


# The rounds


def run_role(python, role, *arguments, environment=None):
    command = [python, __file__, role, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TRIAL_SECONDS)
    if done.returncode:
        sys.exit(f"{role} {arguments[0]} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")


def run_trial(name, python, url, data, epochs):
    os.sync()  # so that no trial pays for the writes of the one before
    with tempfile.TemporaryDirectory() as scratch:
        login = {"AWS_ACCESS_KEY_ID": "any", "AWS_SECRET_ACCESS_KEY": "any", "AWS_DEFAULT_REGION": "us-east-1"}
        environment = offline_environment(scratch, ("DATASERVICE_CACHE", "PYTHONDONTWRITEBYTECODE")) | login
        run_role(python, "trial", name, url, data, scratch, epochs, environment=environment)
        return json.loads(Path(scratch, "result.json").read_text())


def rate_of(epochs):
    return RECORDS * len(epochs) / sum(epoch["seconds"] for epoch in epochs)


def row_of(name, trials, data):
    title, form, _ = CONTENDERS[name]
    size = bytes_in(data / form)

    def median(figure):
        return statistics.median(map(figure, trials))

    first_rates = [rate_of(epochs[:1]) for epochs in trials]
    fetched = [statistics.median(epoch["bytes"] for epoch in same) / size for same in zip(*trials, strict=True)]
    return [
        title,
        f"{statistics.median(first_rates):,.0f} ({min(first_rates):,.0f} to {max(first_rates):,.0f})",
        f"{median(lambda epochs: rate_of(epochs[1:])):,.0f}",
        f"{median(lambda epochs: epochs[0]['first_batch_seconds']):.2f} s",
        ", ".join(f"{share:.2f}" for share in fetched),
        f"{median(lambda epochs: epochs[0]['requests']):,.0f}",
        f"{median(lambda epochs: epochs[0]['shards']):.1f}",
    ]


def print_table(trials, data):
    titles = ["Loader", "First epoch, samples a second", "Later epochs", "First batch"]
    titles += ["Fetched in each epoch, times the data", "Requests in the first epoch", "Shards in a batch"]
    rows = [row_of(name, its_trials, data) for name, its_trials in trials.items()]
    for row in [titles, ["---", *["--:"] * (len(titles) - 1)], *rows]:
        print(f"| {' | '.join(row)} |")


def compare(options, names):
    data = options.data / "data"  # to an S3 client, this is the bucket
    for form in dict.fromkeys(CONTENDERS[name][1] for name in names):
        if not (data / form).exists():
            run_role(sys.executable if form == "tars" else options.peers, "write", form, data / form)
    command = [sys.executable, *([options.store] if options.store else [__file__, "serve"]), options.data]
    trials = {name: [] for name in names}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as store:
        try:
            url = store.stdout.readline().strip()
            for number in range(options.rounds):
                for name in reversed(names) if number % 2 else names:
                    python = sys.executable if name.startswith("ours") else options.peers
                    trials[name].append(run_trial(name, python, url, data, options.epochs))
                    print(f"round {number + 1}:", *row_of(name, trials[name][-1:], data), sep="  ", file=sys.stderr)
        finally:
            store.kill()
    print_table(trials, data)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="LOADER", help=f"some of {', '.join(CONTENDERS)}")
    parser.add_argument("--peers", metavar="PYTHON", help="the peers' interpreter. Without it they are left out")
    parser.add_argument("--data", type=Path, help="a folder in which the data is kept for later runs (2.7 GB)")
    parser.add_argument("--store", metavar="SCRIPT", help="another store: SCRIPT FOLDER prints its URL, and serves")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=4, help="in each trial, at least 2")
    parser.add_argument("--is-sealed", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    available = [name for name in CONTENDERS if options.peers or name.startswith("ours")]
    if not importlib.util.find_spec("s3fs"):
        available.remove("ours-s3")
    if not set(options.names) <= set(available) or options.epochs < 2:
        parser.error(f"give at least 2 epochs, and loaders from {', '.join(available)}. Others need --peers or s3fs")
    if options.is_sealed:
        compare(options, options.names or available)
        return
    with tempfile.TemporaryDirectory() as home:
        command = [*sealed("/dev/shm"), sys.executable, __file__, "--is-sealed", "--data", home, *sys.argv[1:]]
        sys.exit(subprocess.run(command, env=offline_environment(home)).returncode)


if __name__ == "__main__":
    roles = {"serve": serve, "write": write, "trial": trial}
    if sys.argv[1:] and sys.argv[1] in roles:
        roles[sys.argv[1]](*sys.argv[2:])
    else:
        main()
