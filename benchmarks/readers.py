"""Compares each reader with its format's usual one: python benchmarks/readers.py [--tensorflow PYTHON] [NAME ...]

Both sides read the same cached files into Python objects, and may use every core. Ours also batches the rows that
pyarrow and datasets only list. Each figure is the median of alternating rounds, after one that warms up; building
an index is not timed. Needs pyarrow, Pillow, webdataset and datasets. TensorFlow runs in the given
interpreter, and its cases are left out without one.
"""

import argparse
import contextlib
import csv
import functools
import gzip
import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from alternating import from_a_standstill, seconds_of

FILES = 4
BATCH = 1024
TOKENS = 128
BLOB_BYTES = 100_000
BLOB_BATCH = 64

rng = np.random.default_rng(0)


def count(batches):
    return sum(max(map(len, batch.values())) if isinstance(batch, dict) else len(batch) for batch in batches)


def sentences(rows, words):
    vocabulary = np.array(["".join(map(chr, rng.integers(97, 123, rng.integers(2, 9)))) for _ in range(5000)], object)
    return [" ".join(row) for row in vocabulary[rng.integers(0, len(vocabulary), (rows, words))]]


def written(folder, suffix, write):
    """Files with the same contents."""
    paths = [str(folder / f"{number}.{suffix}") for number in range(FILES)]
    write(paths[0])
    for path in paths[1:]:
        os.link(paths[0], path)
    return paths


# These run in TensorFlow's interpreter, which lacks dataservice.


def tf_write(path, rows, blobs):
    import tensorflow as tf

    with tf.io.TFRecordWriter(path, "GZIP" if path.endswith(".gz") else "") as writer:
        for row in range(rows):
            feature = (example := tf.train.Example()).features.feature
            feature["label"].int64_list.value.append(row)
            if blobs:
                feature["data"].bytes_list.value.append(rng.bytes(BLOB_BYTES))
            else:
                feature["data"].int64_list.value.extend(rng.integers(0, 50_000, TOKENS).tolist())
            writer.write(example.SerializeToString())


def tf_examples(paths, blobs):
    import tensorflow as tf

    data = tf.io.FixedLenFeature([1], tf.string) if blobs else tf.io.FixedLenFeature([TOKENS], tf.int64)
    features = {"label": tf.io.FixedLenFeature([1], tf.int64), "data": data}
    records = tf.data.TFRecordDataset(paths, "GZIP" if paths[0].endswith(".gz") else "")
    batches = records.batch(BLOB_BATCH if blobs else BATCH)
    parsed = batches.map(lambda batch: tf.io.parse_example(batch, features), tf.data.AUTOTUNE)
    return sum(len(batch["label"]) for batch in parsed.prefetch(tf.data.AUTOTUNE).as_numpy_iterator())


def tf_lines(paths):
    import tensorflow as tf

    batches = tf.data.TextLineDataset(paths).batch(BATCH).prefetch(tf.data.AUTOTUNE)
    return count(list(map(bytes.decode, batch)) for batch in batches.as_numpy_iterator())


def serve_tensorflow():
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(globals()[name](*arguments)), flush=True)


@contextlib.contextmanager
def tensorflow_in(python):
    """Gives a function that calls one of the above there."""
    command, quiet = [python, __file__, "--serve"], {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=quiet) as process:

        def call(function, *arguments):
            print(json.dumps([function.__name__, *arguments]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield call


# Each case writes its files, and returns our dataset, the usual reader's name, and a function that runs that one.


def tfrecord(folder, scale, tensorflow, suffix="tfrecord", blobs=False):
    rows = int(scale * (500 if blobs else 15_000))
    paths = written(folder, suffix, lambda path: tensorflow(tf_write, path, rows, blobs))
    ours = Dataset.from_tfrecord(paths).batch(BLOB_BATCH if blobs else BATCH)
    return ours, "TensorFlow", lambda: tensorflow(tf_examples, paths, blobs)


def text(folder, scale, tensorflow):
    paths = written(folder, "txt", lambda path: Path(path).write_text("\n".join(sentences(int(scale * 75_000), 20))))
    return Dataset.from_text(paths).batch(BATCH), "TensorFlow", lambda: tensorflow(tf_lines, paths)


def webdataset(folder, scale, _):
    import webdataset as wds

    def write(path):
        with tarfile.open(path, "w") as archive:
            for row in range(int(scale * 500)):
                for name, data in ((f"{row}.cls", b"7"), (f"{row}.jpg", rng.bytes(BLOB_BYTES))):
                    member = tarfile.TarInfo(name)
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))

    paths = written(folder, "tar", write)
    usual = wds.WebDataset(paths, shardshuffle=False).batched(BLOB_BATCH, collation_fn=None)
    return Dataset.from_webdataset(paths).batch(BLOB_BATCH), "webdataset", lambda: count(usual)


def parquet_files(folder, columns):
    import pyarrow as pa
    import pyarrow.parquet as pq

    paths = written(folder, "parquet", lambda path: pq.write_table(pa.table(columns), path, row_group_size=1 << 18))
    return paths, lambda size: (batch for path in paths for batch in pq.ParquetFile(path).iter_batches(size))


def parquet_columns(folder, scale, _, size=1 << 16):
    rows = int(scale * 1_500_000)
    columns = {f"c{n}": rng.integers(0, 1000, rows) if n % 2 else rng.random(rows, np.float32) for n in range(8)}
    paths, batches = parquet_files(folder, columns)

    def usual():
        return count({name: batch[name].to_numpy() for name in columns} for batch in batches(size))

    return Dataset.from_parquet(paths, batch_size=size), "pyarrow", usual


def parquet_rows(folder, scale, _):
    rows = int(scale * 25_000)
    tokens = list(rng.integers(0, 50_000, (rows, 32), np.int32))
    paths, batches = parquet_files(folder, {"id": np.arange(rows), "text": sentences(rows, 20), "tokens": tokens})
    ours = Dataset.from_parquet(paths).batch(BATCH)
    return ours, "pyarrow", lambda: count(batch.to_pylist() for batch in batches(BATCH))


def jsonl(folder, scale, _, suffix="jsonl"):
    import pyarrow.json

    texts = sentences(int(scale * 15_000), 100)
    data = "".join(json.dumps({"id": n, "text": one, "meta": {"score": n / 7}}) + "\n" for n, one in enumerate(texts))
    stored = gzip.compress(data.encode(), 1) if suffix.endswith(".gz") else data.encode()
    paths = written(folder, suffix, lambda path: Path(path).write_bytes(stored))

    def usual():
        return count(batch.to_pylist() for path in paths for batch in pyarrow.json.open_json(path))

    return Dataset.from_jsonl(paths).batch(BATCH), "pyarrow", usual


def csv_rows(folder, scale, _):
    import pyarrow.csv

    names = ["id", "price", "city", "text"]

    def write(path):
        with open(path, "w", newline="") as file:
            texts = enumerate(sentences(int(scale * 50_000), 10))
            csv.writer(file).writerows([names, *([n, n / 8, "Köln, DE", one] for n, one in texts)])

    paths, strings = (
        written(folder, "csv", write),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, "utf8")),
    )

    def usual():
        return count(one.to_pylist() for path in paths for one in pyarrow.csv.open_csv(path, convert_options=strings))

    return Dataset.from_csv(paths).batch(BATCH), "pyarrow", usual


def npy(folder, scale, _):
    paths = written(folder, "npy", lambda path: np.save(path, rng.integers(0, 256, (int(scale * 50_000), 784), "u1")))

    def usual():
        arrays = (np.asarray(np.load(path, mmap_mode="r")) for path in paths)
        return count(np.stack(list(rows[at : at + BATCH])) for rows in arrays for at in range(0, len(rows), BATCH))

    return Dataset.from_npy(paths).batch(BATCH), "NumPy, by rows", usual


def images(folder, scale, _):
    from PIL import Image

    paths = [folder / f"{number}.jpg" for number in range(int(scale * 300))]
    for path in paths:
        Image.fromarray(rng.integers(0, 256, (24, 32, 3), np.uint8)).resize((500, 375)).save(path)
    ours = Dataset.from_image_folder(folder).batch(16, collate=list)
    return ours, "Pillow", lambda: count([np.array(Image.open(path).convert("RGB"))] for path in paths)


def huggingface(folder, scale, _):
    import datasets

    datasets.disable_progress_bars()
    rows = int(scale * 25_000)
    datasets.Dataset.from_dict({"id": np.arange(rows), "text": sentences(rows, 20)}).save_to_disk(folder)
    table = datasets.load_from_disk(folder)
    return Dataset.from_huggingface(table).batch(BATCH), "datasets", lambda: count([one] for one in table)


WITH_TENSORFLOW = {
    "tfrecord": tfrecord,
    "tfrecord-gzip": functools.partial(tfrecord, suffix="tfrecord.gz"),
    "tfrecord-blobs": functools.partial(tfrecord, blobs=True),
    "text": text,
}
CASES = {
    **WITH_TENSORFLOW,
    "webdataset": webdataset,
    "parquet-columns": parquet_columns,
    "parquet-rows": parquet_rows,
    "jsonl": jsonl,
    "jsonl-gzip": functools.partial(jsonl, suffix="jsonl.gz"),
    "csv": csv_rows,
    "npy": npy,
    "images": images,
    "huggingface": huggingface,
}


def compare(name, dataset, other, usual, rounds):
    counts = set()
    with dataset.distribute() as loader:
        contenders = {
            "usual": lambda: counts.add(usual()),
            "inline": lambda: counts.add(count(dataset)),
            "workers": lambda: counts.add(count(from_a_standstill(loader))),
        }
        times = seconds_of(contenders, rounds)
    (rows,) = counts
    theirs, *ours = (rows / statistics.median(seconds) for seconds in times)
    figures = "".join(f"{rate:>12,.0f} {rate / theirs:5.2f}x" for rate in ours)
    print(f"{name:16}{other:15}{theirs:>12,.0f}{figures}", flush=True)


def main(options):
    print(f"{'records a second':16}{'usual reader':>27}{'inline':>19}{'distribute()':>19}")
    with contextlib.ExitStack() as stack:
        os.environ["DATASERVICE_CACHE"] = stack.enter_context(tempfile.TemporaryDirectory())
        os.environ["HF_HUB_OFFLINE"] = "1"
        tensorflow = options.tensorflow and stack.enter_context(tensorflow_in(options.tensorflow))
        for name in options.names:
            if name in WITH_TENSORFLOW and not tensorflow:
                print(f"{name:16}needs --tensorflow")
                continue
            with tempfile.TemporaryDirectory() as folder:
                compare(name, *CASES[name](Path(folder), options.scale, tensorflow), options.rounds)


if __name__ == "__main__" and sys.argv[1:] == ["--serve"]:
    serve_tensorflow()
elif __name__ == "__main__":
    from dataservice import Dataset

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--tensorflow", metavar="PYTHON", help="an interpreter that has TensorFlow")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1.0, help="of the number of records")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - CASES.keys():
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(CASES)}")
    main(arguments)
