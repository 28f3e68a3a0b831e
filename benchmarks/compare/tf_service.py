"""The tf.data service, with a dispatcher here and a worker in a second process.

Its workers cannot run Python, so each workload is written again in TensorFlow's own ops.
"""

import multiprocessing
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.compare.meter import Epochs
from benchmarks.compare.workloads import Bulk, Jpeg, Rows, Samples, Tiny, stored

UNBATCHED_SPLIT = 256


def _in_ops(work: Samples) -> Callable[[Any], Any]:
    import tensorflow as tf

    match work:
        case Tiny():
            return lambda index: tf.fill([16], tf.cast(index, tf.float32))
        case Rows():
            images = tf.constant(stored(work.folder, "rows"))

            def flipped(index: Any) -> Any:
                image = images[index]
                return tf.cast(tf.cond(index % 2 > 0, lambda: tf.reverse(image, [1]), lambda: image), tf.float32) / 255

            return flipped
        case Bulk():
            tensors = tf.constant(stored(work.folder, "bulk"))
            return lambda index: tensors[index % work.DISTINCT]
        case Jpeg():
            files = tf.constant(stored(work.folder, "jpeg").tolist())

            def decoded(index: Any) -> Any:
                left, top = work.corner(tf.cast(index, tf.int32))
                crop = tf.io.decode_and_crop_jpeg(files[index % work.DISTINCT], [top, left, work.CROP, work.CROP], 3)
                return tf.transpose(tf.image.resize(crop, [work.SIDE] * 2), [2, 0, 1]) / 255

            return decoded
    raise AssertionError(work)


def _serve(pipe: Any) -> None:
    from tensorflow import data

    service = data.experimental.service
    service.WorkerServer(service.WorkerConfig(pipe.recv(), worker_address="localhost:%port%")).join()


def tf_service(work: Samples) -> Epochs:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=_serve, args=(theirs,), daemon=True).start()  # first, so that both import at once
    import tensorflow as tf

    service = tf.data.experimental.service
    dispatcher = service.DispatchServer()
    ours.send(dispatcher.target.removeprefix("grpc://"))

    # The dispatcher hands out the source's elements one call at a time, so each of them stands for many samples.
    load, order, size = _in_ops(work), tf.constant(work.order(0)), work.batch_size or UNBATCHED_SPLIT
    indices = tf.data.Dataset.range(0, len(work), size).map(lambda start: order[start : start + size]).unbatch()
    dataset = indices.map(lambda index: {"id": index, "x": load(index)}, num_parallel_calls=tf.data.AUTOTUNE)
    if work.batch_size:
        dataset = dataset.batch(work.batch_size)
    dataset = dataset.apply(service.distribute(service.ShardingPolicy.DYNAMIC, dispatcher.target, compression=None))
    dataset = dataset.prefetch(2)

    def epoch(_alive: Any = dispatcher) -> Iterator[Any]:  # the server stops when it is collected
        yield from dataset.as_numpy_iterator()

    return epoch
