"""Small pipelines of every shape that the service treats differently, each with its inline output."""

import contextlib
import functools

import numpy as np

from dataservice import Dataset
from dataservice._protos import types_pb2
from dataservice.dataset.dataset import plan_of

FAILED = "the planted error"


class PlantedError(Exception):
    pass


class Source:
    """Stands for a file that the program rewrites between epochs."""

    version = 0

    @contextlib.contextmanager
    def at(self, version):
        current = self.version
        self.version = version
        try:
            yield
        finally:
            self.version = current


SOURCE = Source()


def read(index):
    return index + 1000 * SOURCE.version + 1


def is_kept(value):
    return value % 3 != 0 and not 20 < value % 1000 < 30


def fail_at_33(value):
    if value % 1000 == 33:
        raise PlantedError
    return value


def shard(number):
    return (read(100 * number + index) for index in range([9, 2, 0, 14, 7][number]))


def numbers(count=48):
    return Dataset.range(count).shuffle().map(read)


SHAPES = {
    "indexed": lambda: numbers().batch(2),
    "one element a split": lambda: numbers(90).batch(4),
    "one placed element a split": lambda: numbers(90).filter(is_kept).batch(4).map(abs),
    "filtered": lambda: numbers().filter(is_kept),
    "in the client": lambda: numbers().filter(is_kept).batch(3),
    "staged": lambda: numbers().filter(is_kept).shuffle(6).map(abs),
    "streamed": lambda: Dataset.from_shards(range(5), shard, interleave=2).shuffle(5).map(abs),
    "mixed": lambda: Dataset.mix([numbers(24).filter(is_kept), numbers(8).filter(is_kept).repeat(2)], stop="all").batch(
        2
    ),
    "skipping": lambda: numbers().map(fail_at_33).ignore_errors().batch(2).map(abs),
    "failing": lambda: numbers().filter(lambda value: value % 5).map(fail_at_33).resplit(3).map(abs),
}


def plain(element):
    return tuple(element.tolist()) if isinstance(element, np.ndarray) else element


class Pipeline:
    source = SOURCE

    def __init__(self, shape):
        self._dataset = SHAPES[shape]().with_options(split_size=4)
        self.plan = plan_of(self._dataset)
        self.definition = types_pb2.DatasetDef(outline=self.plan.outline)
        self.fails = shape == "failing"
        self.inline = {(epoch, version): self._run_inline(epoch, version) for epoch in (0, 1) for version in (0, 1)}

    def _run_inline(self, epoch, version):
        elements = []
        with SOURCE.at(version), contextlib.suppress(PlantedError):
            for element in self._dataset.with_options(epoch=epoch):
                elements.append(plain(element))
        return elements


@functools.cache
def pipeline_of(shape):
    return Pipeline(shape)
