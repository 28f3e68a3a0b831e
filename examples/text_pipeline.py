"""A language-model pipeline over two corpora: stream, filter, shuffle, tokenize, pack, mix, batch.

apt-get install python3-doc fortunes && pip install tokenizers
python examples/text_pipeline.py --executors 1
python examples/text_pipeline.py --executors 4     # prints the same digest
"""

import argparse
import functools
import hashlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

import dataservice as ds

MANUAL = Path("/usr/share/doc/python3/html/_sources")
FORTUNES = Path("/usr/share/games/fortunes")
SHARDS = 16
END_OF_TEXT = "<|endoftext|>"


def manual_files() -> list[Path]:
    return sorted(MANUAL.rglob("*.txt"))


def fortune_files() -> list[Path]:
    return sorted(path for path in FORTUNES.glob("*") if path.is_file() and not path.suffix)


def paragraphs(files: list[Path]) -> Iterator[str]:
    for path in files:
        yield from path.read_text("utf-8", errors="replace").split("\n\n")


def fortunes(files: list[Path]) -> Iterator[str]:
    for path in files:
        yield from path.read_text("utf-8", errors="replace").split("\n%\n")


CORPORA = {"manual": (manual_files, paragraphs), "fortunes": (fortune_files, fortunes)}


def is_prose(text: str) -> bool:
    return len(text) >= 80


def load_tokenizer(name: str) -> Any:
    tokenizer = Tokenizer.from_file(name) if Path(name).is_file() else Tokenizer.from_pretrained(name)
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # a step since tokenizers 1.0


def tokenize(text: str, tokenizer: Any) -> np.ndarray:
    return np.array(tokenizer.encode(text + END_OF_TEXT).ids, np.int32)


def build(tokenizer: str, passes: int = 1, length: int = 1024, batch_size: int = 8, corpora=CORPORA) -> ds.Dataset:
    """Three rows of the manual for each row of fortunes, until both have been seen `passes` times."""
    setup = functools.partial(load_tokenizer, tokenizer)

    def rows(files: list[Path], read) -> ds.Dataset:
        # A shard costs about a millisecond, and these files are tiny, so each shard is several of them.
        shards = [files[first::SHARDS] for first in range(SHARDS)] * passes
        texts = ds.Dataset.from_shards(shards, read).filter(is_prose).shuffle(10_000)
        return texts.map(tokenize, setup=setup).pack(length)

    packed = {name: rows(files(), read) for name, (files, read) in corpora.items()}
    return ds.Dataset.mix(packed, {"manual": 3, "fortunes": 1}, stop="all").batch(batch_size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--executors", type=int, help="default: one for each core")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a Hugging Face name or a tokenizer.json")
    options = parser.parse_args()
    if not (manual_files() and fortune_files()):
        sys.exit("The corpora are missing. Install them: apt-get install python3-doc fortunes")

    dataset = build(options.tokenizer)
    print(dataset.explain())
    digest, tokens, slots, began = hashlib.sha256(), 0, 0, time.perf_counter()
    for batch in dataset.distribute(executors=options.executors):
        for field in batch.values():
            digest.update(field)
        tokens += np.count_nonzero(batch["segment_ids"])
        slots += batch["tokens"].size
    print(f"{tokens:,} tokens in {time.perf_counter() - began:.1f} s, {1 - tokens / slots:.2%} padding")
    print(f"digest {digest.hexdigest()[:16]}")


if __name__ == "__main__":
    main()
