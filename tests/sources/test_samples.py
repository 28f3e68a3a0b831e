"""Files that other projects wrote, which lie beside the checkout."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

import dataservice as ds

SAMPLES = Path(__file__).parents[2].parent / "shared" / "samples"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text("utf-8")) if SAMPLES.exists() else {}


def samples(folder):
    found = [
        pytest.param(SAMPLES / name, facts, id=name) for name, facts in EXPECTED.items() if name.startswith(folder)
    ]
    return pytest.mark.parametrize(("path", "facts"), found)


def plain(value):
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(plain, value))
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value


@samples("tfrecord/")
def test_tfrecord(path, facts):
    payloads = list(ds.Dataset.from_tfrecord(path, parse=False))
    assert (len(payloads), hashlib.sha256(b"".join(payloads)).hexdigest()) == (facts["count"], facts["sha256"])
    if facts["payload"] == "other":
        with pytest.raises(ds.errors.DataLoss, match=r"offset 0: it is not an Example .* parse=False"):
            list(ds.Dataset.from_tfrecord(path))
    else:
        examples = list(ds.Dataset.from_tfrecord(path))
        assert (len(examples), sorted(examples[0])) == (facts["count"], facts["keys"])


@samples("webdataset/")
def test_webdataset(path, facts):
    found = list(ds.Dataset.from_webdataset(path))
    assert (len(found), sorted(found[0])) == (facts["count"], ["__key__", *facts["keys"]])
    assert (found[0]["__key__"], found[-1]["__key__"]) == (facts["first_key"], facts["last_key"])


@samples(("parquet/", "jsonl/", "csv/"))
def test_rows(path, facts):
    rows = list(getattr(ds.Dataset, f"from_{path.parent.name}")(path))
    assert (len(rows), sorted(rows[0])) == (facts["count"], facts["keys"])
    assert {key: plain(rows[0][key]) for key in facts["first"]} == facts["first"]


@samples("parquet/")
def test_parquet_in_columns(path, facts):
    (batch, *_) = batches = ds.Dataset.from_parquet(path, batch_size=1)
    assert (len(batches), sorted(batch)) == (facts["count"], facts["keys"])


@samples("text/")
def test_text(path, facts):
    lines = ds.Dataset.from_text(path)
    assert (len(lines), lines[0], lines[-1]) == (facts["count"], facts["first"], facts["last"])


@samples("npy/")
def test_npy(path, facts):
    for name, array in facts.get("arrays", {None: facts}).items():
        rows = [row[name] for row in ds.Dataset.from_npy(path, columns=[name])] if name else ds.Dataset.from_npy(path)
        assert (len(rows), plain(rows[0])) == (array["count"], array["first"])
        if not isinstance(array["sum"], dict):
            assert np.sum(list(rows)) == pytest.approx(array["sum"])


@samples("images/")
def test_images(path, facts):
    ((image, _),) = ds.Dataset.from_image_folder(path)
    assert (image.shape, image.dtype) == ((*reversed(facts["upright_size"]), 3), np.uint8)
