"""What every indexed source of files must do, whatever its format."""

import os
import pickle
import signal

import numpy as np
import pytest

import dataservice as ds
from support.equality import assert_same, fingerprint


def check_elements(dataset, expected):
    """In order, by index, and in each kind of shuffle."""
    assert len(dataset) == len(expected)
    assert_same(list(dataset), expected)
    for index in np.random.default_rng(0).permutation(len(expected))[:5].tolist():
        assert_same(dataset[index], expected[index])
    order = list(ds.Dataset.range(len(expected)).shuffle(seed=1))
    assert_same(list(dataset.shuffle(seed=1)), [expected[index] for index in order])
    assert sorted(map(_text, dataset.shuffle(shards=2))) == sorted(map(_text, expected))


def _text(element):
    return repr(fingerprint(element))


def check_same_sequences(remote, local):
    for pipeline in (lambda data: data.shuffle(), lambda data: data.shuffle(shards=2), lambda data: data):
        assert_same(list(pipeline(remote)), list(pipeline(local)))


def check_on_workers_and_in_a_fork(dataset, cluster):
    shuffled = dataset.shuffle(shards=2)
    with shuffled.distribute(cluster) as loader:
        assert_same(list(loader), list(shuffled))
    expected = fingerprint(list(dataset))
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os.environ["DATASERVICE_CACHE_BYTES"] = "0"  # so that the child decodes too
            os.write(writing, pickle.dumps(fingerprint(list(dataset)) == expected))
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(child, 0)
    assert answer == pickle.dumps(True)


def check_notices_change(dataset, path):
    """Also once the elements are in the cache."""
    assert list(dataset)
    status = path.stat()
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns + 10**9))
    with pytest.raises(ds.errors.FailedPrecondition, match=f"{path.name} has changed"):
        list(dataset.ignore_errors())


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
        file.write(data)
