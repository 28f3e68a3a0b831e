"""The work that every loader is given, and what each epoch of it must deliver."""

import functools
import gzip
import io
import os
import time
from pathlib import Path
from typing import Any

import numpy as np

CORES = len(os.sched_getaffinity(0))
FLOATS_IN_PAGE = 1024


class Unavailable(Exception):
    """A workload's data is not on this machine."""


@functools.cache
def stored(folder: str, name: str) -> np.ndarray:
    """Read once in each process, so that no loader has to send the data to its workers."""
    return np.asarray(np.load(Path(folder, f"{name}.npy"), allow_pickle=True))


class Workload:
    summary: str
    unit = "samples"
    feeds_accelerator = False

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def prepare(self, tokenizer: str) -> None:
        """Writes the data into the folder, once for all runs."""

    def expected(self) -> np.ndarray:
        """How often an epoch delivers each id."""
        raise NotImplementedError

    def consume(self, batch: Any) -> np.ndarray:
        """Reads a batch as a training loop would, and returns its ids."""
        raise NotImplementedError


class Samples(Workload):
    """A map-style source of `{"id": index, "x": floats}`."""

    length: int
    batch_size: int | None
    concurrency = CORES

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> dict[str, Any]:
        raise NotImplementedError

    def order(self, epoch: int) -> np.ndarray:
        """For loaders that have no shuffle of their own."""
        return np.random.default_rng(epoch).permutation(self.length)

    def expected(self) -> np.ndarray:
        return np.ones(self.length, np.int64)

    def consume(self, batch: Any) -> np.ndarray:
        # A copy to a device would fault in every page, so a loader gains nothing by mapping lazily.
        np.asarray(batch["x"]).ravel()[::FLOATS_IN_PAGE].sum()
        return np.asarray(batch["id"])


class Tiny(Samples):
    summary = "16 floats, unbatched"
    length, batch_size = 20_000, None

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"id": index, "x": np.full(16, index, np.float32)}


class Rows(Samples):
    summary = "Fashion-MNIST, batches of 256"
    length, batch_size = 60_000, 256
    ARCHIVE = Path("/usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz")

    def prepare(self, tokenizer: str) -> None:
        if not self.ARCHIVE.exists():
            raise Unavailable("needs Debian's dataset-fashion-mnist")
        pixels = np.frombuffer(gzip.decompress(self.ARCHIVE.read_bytes())[16:], np.uint8)
        np.save(Path(self.folder, "rows"), pixels.reshape(self.length, 28, 28))

    def __getitem__(self, index: int) -> dict[str, Any]:
        image = stored(self.folder, "rows")[index]
        return {"id": index, "x": (image[:, ::-1] if index % 2 else image).astype(np.float32) / 255}


class Bulk(Samples):
    summary = "ready tensors, 19 MB a batch"
    length, batch_size = 6_400, 32
    feeds_accelerator = True
    DISTINCT = 64

    def prepare(self, tokenizer: str) -> None:
        np.save(Path(self.folder, "bulk"), np.random.default_rng(0).random((self.DISTINCT, 3, 224, 224), np.float32))

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"id": index, "x": stored(self.folder, "bulk")[index % self.DISTINCT]}


class Jpeg(Samples):
    summary = "decode, crop and resize"
    length, batch_size = 2_048, 64
    feeds_accelerator = True
    DISTINCT, WIDTH, HEIGHT, CROP, SIDE = 256, 500, 375, 320, 224

    def prepare(self, tokenizer: str) -> None:
        from PIL import Image
        from skimage import data

        photos = [Image.fromarray(getattr(data, name)()) for name in ("astronaut", "chelsea", "coffee", "rocket")]
        files = np.empty(self.DISTINCT, object)
        for number in range(self.DISTINCT):
            margin, which = divmod(number, len(photos))
            view = photos[which].resize((self.WIDTH, self.HEIGHT), box=(margin, margin, *photos[which].size))
            view.save(file := io.BytesIO(), "JPEG", quality=92)
            files[number] = file.getvalue()
        np.save(Path(self.folder, "jpeg"), files)

    def corner(self, index: Any) -> tuple[Any, Any]:
        """The left and top of a sample's crop."""
        return index % (self.WIDTH - self.CROP), index % (self.HEIGHT - self.CROP)

    def __getitem__(self, index: int) -> dict[str, Any]:
        from PIL import Image

        photo = Image.open(io.BytesIO(stored(self.folder, "jpeg")[index % self.DISTINCT]))
        left, top = self.corner(index)
        small = photo.resize(
            (self.SIDE,) * 2, Image.Resampling.BILINEAR, (left, top, left + self.CROP, top + self.CROP)
        )
        planes = np.ascontiguousarray(np.moveaxis(np.asarray(small), 2, 0), np.float32)
        planes *= 1 / 255
        return {"id": index, "x": planes}


class Latency(Samples):
    summary = "10 ms of waiting, 32 at once"
    length, batch_size = 2_048, 32
    concurrency = 32

    def __getitem__(self, index: int) -> dict[str, Any]:
        time.sleep(0.010)
        return {"id": index, "x": np.full(1024, index, np.float32)}


class Text(Workload):
    """The pipeline of examples/text_pipeline.py. Its ids are the tokens."""

    summary = "filter, shuffle, tokenize, pack, mix"
    unit = "tokens"

    @property
    def tokenizer_file(self) -> str:
        return str(Path(self.folder, "tokenizer.json"))

    def prepare(self, tokenizer: str) -> None:
        from examples import text_pipeline as example

        if not all(files() for files, _ in example.CORPORA.values()):
            raise Unavailable("needs Debian's python3-doc and fortunes")
        if not Path(tokenizer).is_file():
            from huggingface_hub import hf_hub_download

            tokenizer = hf_hub_download(tokenizer, "tokenizer.json")
        Path(self.tokenizer_file).write_bytes(Path(tokenizer).read_bytes())
        loaded = example.load_tokenizer(self.tokenizer_file)
        tokens = np.concatenate([example.tokenize(text, loaded) for text in self.texts()])
        np.save(Path(self.folder, "text"), np.bincount(tokens))

    def texts(self) -> list[str]:
        from examples import text_pipeline as example

        return [text for files, read in example.CORPORA.values() for text in read(files()) if example.is_prose(text)]

    def expected(self) -> np.ndarray:
        return stored(self.folder, "text")

    def consume(self, batch: Any) -> np.ndarray:
        return np.asarray(batch["tokens"])[np.asarray(batch["segment_ids"]) > 0]


WORKLOADS: dict[str, type[Workload]] = {one.__name__.lower(): one for one in (Tiny, Rows, Bulk, Jpeg, Latency, Text)}
