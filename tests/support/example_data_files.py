"""Writers of the records, tables and arrays that examples read, by file name. Each takes the path.

Every file of reviews holds the same three. A writer whose library is missing skips the test.
"""

import json

import numpy as np
import pytest

from support import format_writers, record_files

REVIEWS = [
    {"text": "Works well", "stars": 5},
    {"text": "Broke in a day", "stars": 1},
    {"text": "Good value", "stars": 4},
]


def write_text(path):
    path.write_text("".join(f"{review['text']}\n" for review in REVIEWS))


def write_jsonl(path):
    path.write_text("".join(f"{json.dumps(review)}\n" for review in REVIEWS))


def write_csv(path):
    path.write_text("text,stars\n" + "".join(f"{review['text']},{review['stars']}\n" for review in REVIEWS))


def write_tfrecord(path):
    features = [{"stars": np.array([review["stars"]]), "text": [review["text"].encode()]} for review in REVIEWS]
    path.write_bytes(record_files.tfrecord(map(record_files.example, features)))


def write_webdataset(path):
    members = []
    for number, review in enumerate(REVIEWS):
        members.append((f"{number}.txt", review["text"].encode()))
        members.append((f"{number}.cls", str(review["stars"]).encode()))
    path.write_bytes(record_files.tar(members))


def table():
    return pytest.importorskip("pyarrow").Table.from_pylist(REVIEWS)


def write_parquet(path):
    pytest.importorskip("pyarrow.parquet").write_table(table(), path)


def write_arrow(path):
    reviews = table()
    with pytest.importorskip("pyarrow.ipc").new_file(str(path), reviews.schema) as writer:
        writer.write_table(reviews)


def write_lance(path):
    pytest.importorskip("lance").write_dataset(table(), str(path))


def write_mds(path):
    with format_writers.mosaic().MDSWriter(out=str(path), columns={"text": "str", "stars": "int"}) as writer:
        for review in REVIEWS:
            writer.write(review)


def write_array_record(path):
    library = pytest.importorskip("array_record.python.array_record_module")
    writer = library.ArrayRecordWriter(str(path), "group_size:1")
    for review in REVIEWS:
        writer.write(review["text"].encode())
    writer.close()


WRITERS = {
    "reviews.array_record": write_array_record,
    "reviews.arrow": write_arrow,
    "reviews.csv": write_csv,
    "reviews.jsonl": write_jsonl,
    "reviews.lance": write_lance,
    "reviews.parquet": write_parquet,
    "reviews.tar": write_webdataset,
    "reviews.tfrecord": write_tfrecord,
    "reviews.txt": write_text,
    "reviews_mds": write_mds,
}
