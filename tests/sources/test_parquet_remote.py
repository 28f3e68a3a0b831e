"""Which bytes of a remote Parquet file are requested."""

import http.server
import io
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataservice as ds

ROWS = 100_000
GROUPS = 50
TAIL = 64 << 10


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer(200, len(self.server.data))

    def do_GET(self):
        data = self.server.data
        is_part = self.server.takes_ranges and self.headers["Range"]
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-")) if is_part else (0, len(data))
        body = data[first : last + 1]
        if len(body) > 1:  # a single byte only checks the version
            self.server.sent.append(range(first, first + len(body)))
        self.answer(
            206 if is_part else 200, len(body), is_part and f"bytes {first}-{first + len(body) - 1}/{len(data)}"
        )
        self.wfile.write(body)

    def answer(self, status, length, part=None):
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.send_header("ETag", '"1"')
        if part:
            self.send_header("Content-Range", part)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def data():
    columns = {"n": np.arange(ROWS), **{name: np.random.default_rng(0).random(ROWS) for name in "abc"}}
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, row_group_size=ROWS // GROUPS, use_dictionary=False, compression="none")
    return file.getvalue()


@pytest.fixture
def web(data, monkeypatch):
    monkeypatch.setattr(http.server.ThreadingHTTPServer, "request_queue_size", 64)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.data = data
        server.sent = []
        server.takes_ranges = True
        server.url = f"http://127.0.0.1:{server.server_port}/a.parquet"
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def total(batches):
    return sum(int(batch["n"].sum()) for batch in batches)


def times_sent(web):
    times = np.zeros(len(web.data), int)
    for part in web.sent:
        times[part.start : part.stop] += 1
    return times


ORDERS = {
    "stream": lambda url, **options: ds.Dataset.from_parquet(url, batch_size=999, **options),
    "index": lambda url, **options: ds.Dataset.from_parquet(url, **options).shuffle().batch(999),
}


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_only_the_chosen_columns_are_fetched_and_each_byte_once(web, order):
    dataset = order(web.url, columns=["n", "a"], filters=[("a", ">=", 0)])
    assert [total(dataset), total(dataset)] == [sum(range(ROWS))] * 2
    assert times_sent(web).max() == 1
    assert times_sent(web).sum() <= len(web.data) // 2 + TAIL


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_small_row_groups_share_requests(web, order):
    assert total(order(web.url)) == sum(range(ROWS))
    assert len(web.sent) == 2


def test_shuffling_by_shards_fetches_little_more_than_once_with_a_small_cache(web, monkeypatch):
    monkeypatch.setenv("DATASERVICE_CACHE_BYTES", str(len(web.data) // 4))
    assert total(ds.Dataset.from_parquet(web.url).shuffle(shards=2).batch(200)) == sum(range(ROWS))
    assert times_sent(web).sum() <= 1.1 * len(web.data)


@pytest.mark.parametrize("cache_bytes", ["0", "1000000000"])
@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_a_server_without_ranges_sends_the_file_once(web, monkeypatch, order, cache_bytes):
    monkeypatch.setenv("DATASERVICE_CACHE_BYTES", cache_bytes)
    web.takes_ranges = False
    assert total(order(web.url)) == sum(range(ROWS))
    assert len(web.sent) == 1
