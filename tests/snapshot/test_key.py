import functools
import re
import sys
import threading
import types

import numpy as np
import pytest
from support.processes import run_python, write_script

import dataservice as ds
from dataservice.errors import InvalidArgument, NotFound


def key_of(dataset, **options):
    return dataset.snapshot("unused", **options)._step.key


def defined(text):
    scope = {"__name__": "users_module", "np": np, "functools": functools, "re": re, "threading": threading}
    exec(text, scope)
    return ds.Dataset.range(3).map(scope["f"])


@pytest.mark.parametrize(
    "text",
    [
        "def f(x): return x + @",
        "def f(x): return [y + @ for y in x]",
        "def f(x, n=@): return x + n",
        "def f(x, *, n=@): return x + n",
        "f = (lambda n: lambda x: x + n)(@)",
        "N = {'a': [@]}\ndef f(x): return N",
        "N = {'a', @}\ndef f(x): return N",
        "N = np.full(9999, @)\ndef f(x): return N",
        "N = re.compile('@').match\ndef f(x): return N(x)",
        "N = {1: @}.get\ndef f(x): return N(x)",
        "def g(x): return f(x) + @\ndef f(x): return g(x)",
        "@functools.cache\ndef g(x): return @\ndef f(x): return g(x)",
        "@functools.singledispatch\ndef f(x): return @",
        "f = np.vectorize(lambda x: @)",
        "f = functools.partial(pow, exp=@)",
        "class F:\n def __call__(self, x): return @\nf = F()",
        "class B:\n n = @\nclass F(B):\n def m(self, x): return self.n\nf = F().m",
        "class F:\n def __call__(self, x): pass\nf = F(); f.lock = threading.Lock(); f.n = @",
    ],
)
def test_the_key_sees(text):
    one, two = (re.sub(r"@(?!functools)", number, text) for number in "12")
    assert key_of(defined(one)) == key_of(defined(f"\n\n# moved\n{one}")) != key_of(defined(two))


def test_the_key_sees_a_function_of_the_users_own_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "helpers", helpers := types.ModuleType("helpers"))
    keys = set()
    for number in (1, 2, 1):
        exec(f"def g(x): return {number}", vars(helpers))
        keys.add(key_of(defined("import helpers\ndef f(x): return helpers.g(x)")))
    assert len(keys) == 2


def test_the_key_sees_steps_data_and_options_but_not_threads_or_the_epoch(tmp_path):
    source = ds.Dataset.range(9)
    (text := tmp_path / "a.txt").write_text("a\n")
    variants = [source, source.take(3), source.batch(2), source.batch(3), source.with_options(seed=1)]
    variants += [source.with_options(split_size=2), ds.Dataset.from_text(text)]
    variants += [ds.Dataset.mix({"a": source, "b": source}, [1, weight]) for weight in (1, 2)]
    variants += [ds.Dataset.from_arrays(np.arange(9) * n) for n in (1, 2)]
    variants += [ds.Dataset.from_sequence([n]) for n in (1, 1.0, True)]
    text.write_text("b\n")
    variants.append(ds.Dataset.from_text(text))
    assert len({key_of(source, version=1), *map(key_of, variants)}) == len(variants) + 1
    assert key_of(source.map(abs)) == key_of(source.map(abs, threads=4).with_options(epoch=2))


def test_a_changed_pipeline_leaves_the_old_snapshot_and_from_snapshot_asks_which(tmp_path):
    with pytest.raises(NotFound, match="no snapshot in"):
        ds.Dataset.from_snapshot(tmp_path)
    for n in (2, 3):
        assert list(ds.Dataset.range(3).map(lambda x, n=n: x * n).snapshot(tmp_path, version=n)) == [0, n, 2 * n]
    with pytest.raises(InvalidArgument, match="snapshots of 2 pipelines") as raised:
        ds.Dataset.from_snapshot(tmp_path)
    (folder,) = re.findall(r"  (\S+): version=3", str(raised.value))
    assert list(ds.Dataset.from_snapshot(folder)) == [0, 3, 6]
    assert list(ds.Dataset.from_snapshot(tmp_path, version=2)) == [0, 2, 4]
    with pytest.raises(NotFound, match="of version 4"):
        ds.Dataset.from_snapshot(tmp_path, version=4)


SCRIPT = """
import dataclasses, enum, logging, pathlib, sys
from random import randint
from numpy.random import rand
import dataservice as ds

log, WORDS, ROOT = logging.getLogger("x"), {"a", "b", "c", "d", "e"}, pathlib.Path("x")

class Kind(enum.Enum):
    ONE = 1

@dataclasses.dataclass
class Sample:
    value: float
    kind: Kind = Kind.ONE

def make(x):
    print("computed", file=sys.stderr)
    log.debug("%s %s", ROOT, x in WORDS or x in {"p", "q", "r", "s"})
    return Sample(randint(0, 9) + rand())

(sample,) = ds.Dataset.range(1).map(make).snapshot("stored")
assert type(sample) is Sample and sample.kind is Kind.ONE
"""


def test_another_process_has_the_same_key_and_gets_its_own_classes_back(tmp_path, monkeypatch):
    script, runs = write_script(tmp_path, SCRIPT), []
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        runs.append(run_python(script, cwd=tmp_path).stderr.count("computed"))
    assert runs == [1, 0]


def test_reading_a_classs_annotations_does_not_change_the_key():
    class Scale:
        factor: int = 2

        def __call__(self, x: int) -> int:
            return x * self.factor

    before = key_of(ds.Dataset.range(3).map(Scale()))
    assert Scale.__annotations__ == {"factor": int}
    assert key_of(ds.Dataset.range(3).map(Scale())) == before
