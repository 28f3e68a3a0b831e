"""Runs ranks on several machines, and checks what they receive. Each scenario needs namespaces of its own."""

import functools
import gzip
import http.server
import itertools
import json
import random
import re
import tempfile
import threading
from pathlib import Path

import rank
from support.machines import BRIDGE, Machines
from support.processes import wait_until

DOCUMENTS = 12_000
KEPT = sum(1 for number in range(DOCUMENTS) if number % 9)


class CountingHandler(http.server.SimpleHTTPRequestHandler):
    sent = []  # noqa: RUF012
    """The path and the size of each answer."""

    def do_GET(self):
        data = Path(self.translate_path(self.path)).read_bytes()
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-")).groups()
        part = data[int(first) : int(last or len(data)) + 1]
        CountingHandler.sent.append((self.path, len(part)))
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Range", f"bytes {first}-{int(first) + len(part) - 1}/{len(data)}")
        self.send_header("Content-Length", str(len(part)))
        self.end_headers()
        self.wfile.write(part)

    def log_message(self, *_):
        pass


def bytes_of_first_epoch():
    """Up to the first request for the last file. The workers then begin the next epoch."""
    paths, total = set(), 0
    for path, size in CountingHandler.sent:
        total += size * (len(paths) < rank.FILES)
        paths.add(path)
    return total


class Site:
    def __init__(self, count):
        self.machines = Machines(count)
        folder = Path(tempfile.mkdtemp(dir="."))
        rng = random.Random(0)
        for shard in range(rank.FILES):
            texts = (
                {"id": number, "text": rng.randbytes(rng.randrange(5, 60)).hex(), "page": rng.randbytes(1000).hex()}
                for number in range(shard, DOCUMENTS, rank.FILES)
            )
            (folder / f"{shard}.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, texts)).encode(), 1))
        self.size = sum(file.stat().st_size for file in folder.iterdir())
        server = http.server.ThreadingHTTPServer((BRIDGE, 0), functools.partial(CountingHandler, directory=folder))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.url = f"http://{BRIDGE}:{server.server_port}"
        self.inline = [[rank.digest({"tokens": row}) for row in batch["tokens"]] for batch in rank.pipeline(self.url)]

    def run(self, launcher, machines, each=1, framework="torch", **settings):
        """Returns each rank's result, how often each machine has tokenized a document, and the ranks' log."""
        folder = Path(tempfile.mkdtemp(dir=".")).absolute()
        (folder / "settings").write_text(json.dumps(settings))
        CountingHandler.sent.clear()
        with open(folder / "log", "w") as log:
            arguments = [rank.__file__, folder, framework, self.url]
            processes = self.machines.start_ranks(launcher, machines, each, arguments, stderr=log)
            statuses = [process.wait() for process in processes]
        text = (folder / "log").read_text()
        assert not any(statuses), text
        results = [json.loads(path.read_text()) for path in sorted(folder.glob("rank *"))]
        wait_until(lambda: not any(self.machines.servers(number, "worker") for number in range(machines)))
        return results, [tally.stat().st_size for tally in folder.glob("tally of *")], text

    def check(self, results, first=0):
        """The batches are the inline run's, but for the last two rounds, which hold the same rows."""
        batches = list(itertools.chain(*zip(*(result["digests"] for result in results), strict=True)))
        expected = self.inline[first:]
        whole = len(batches) - 2 * len(results)
        assert batches[:whole] == expected[:whole]
        assert list(itertools.chain(*batches)) == list(itertools.chain(*expected))


def once_for_all():
    site = Site(4)
    results, tallies, log = site.run("srun", 4)
    site.check(results)
    fetched = bytes_of_first_epoch() / site.size
    print(f"4 machines: tokenized {sum(tallies) / KEPT:.3f} times {tallies}, fetched {fetched:.3f} times")
    assert KEPT <= sum(tallies) <= 1.1 * KEPT, tallies
    assert fetched <= 1.2  # each rank also looks into the first file when it builds the source
    assert "goes on alone" not in log
    assert all(result["state"] == results[0]["state"] for result in results)
    resumed, tallies, _ = site.run("torchrun", 2, each=2, state=results[0]["state"])
    site.check(resumed, first=12)
    assert sum(tallies) <= 1.1 * KEPT, tallies


def under_jax():
    site = Site(2)
    results, tallies, _ = site.run("srun", 2, framework="jax")
    site.check(results)
    assert sum(tallies) <= 1.1 * KEPT, tallies


def on_some_ranks():
    site = Site(3)
    results, tallies, _ = site.run("srun", 3, idle=[0])
    for index, result in enumerate(results, 1):
        assert result["digests"][:-2] == site.inline[index::3][: len(result["digests"]) - 2]
    assert len(results) == 2
    assert sum(tallies) <= 1.1 * KEPT, tallies


def behind_a_firewall():
    """Machine 1 reaches only the rendezvous of machine 0, which may or may not have the dispatcher."""
    site = Site(2)
    site.machines.allow_only_port(1, source=0, port=site.machines.next_port)
    results, tallies, log = site.run("srun", 2, framework="jax")
    site.check(results)
    assert "goes on alone" in log
    assert "TCP port" in log, log
    assert max(tallies) >= KEPT
