"""A snapshot is never served after a file that it was made from has changed."""

import argparse
import contextlib
import dataclasses
import functools
import gzip
import os
import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import fsspec.implementations.memory
import pyarrow as pa
import pytest
from support.processes import Tally, run_python, write_script

from dataservice import Dataset, errors
from dataservice.dataset.snapshot import dependencies

both_kinds = pytest.mark.parametrize("before", [lambda d: d, lambda d: d.filter(bool)], ids=["indexed", "staged"])


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def folders():
    return len(os.listdir("stored"))


def write_labels(label, opener=open, path="labels.txt"):
    """The edit lies in the middle of the file, and keeps its size."""
    with opener(path, "wt") as file:
        file.write("a\n" * 5000 + f"{label}\n" + "a\n" * 5000)


def uncompressed_gzip(path, mode):
    return gzip.open(path, mode, compresslevel=0)


@both_kinds
@pytest.mark.parametrize("opener", [open, uncompressed_gzip])
@pytest.mark.parametrize("hashed", [True, False])
def test_a_source_that_is_edited_to_the_same_size_is_read_again(before, opener, hashed, monkeypatch):
    monkeypatch.setattr(dependencies, "HASHED_BYTES", dependencies.HASHED_BYTES * hashed)
    for number, label in enumerate("xy"):
        write_labels(label, opener)
        os.utime("labels.txt", (0, 0 if hashed else number))
        stored = before(Dataset.from_text("labels.txt").with_options(split_size=4096)).snapshot("stored")
        assert list(stored)[5000] == label
    assert folders() == 2


def test_a_remote_source_that_is_edited_is_read_again():
    class Store(fsspec.implementations.memory.MemoryFileSystem):
        protocol = "versioned"

        def info(self, path, **options):
            return super().info(path, **options) | {"ETag": label}

    fsspec.register_implementation("versioned", Store, clobber=True)
    for label in "xy":
        write_labels(label, fsspec.open, "versioned://freshness/labels.txt")
        stored = Dataset.from_text("versioned://freshness/labels.txt").with_options(split_size=4096).snapshot("stored")
        assert list(stored)[5000] == label


def test_a_hugging_face_dataset_with_one_other_label_is_read_again():
    datasets = pytest.importorskip("datasets")
    for label, expected_folders in ((1, 1), (1, 1), (2, 2)):
        table = datasets.Dataset.from_dict({"label": [0, label, 0, 0, 0, 0]})
        assert Dataset.from_huggingface(table).snapshot("stored")[1] == {"label": label}
        assert folders() == expected_folders


def unnamed():
    """No string in the code names the file."""
    return "".join(["voca", "bulary"][part] for part in (0, 1))


def read_in_a_thread():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(Path(unnamed()).read_text).result()


def load_vocabulary():
    return Path(unnamed()).read_text()


def natively(*parts):
    return pa.memory_map(os.path.join(*parts)).read().decode()


READERS = {
    "setup": lambda d: d.map(lambda x, words: words, setup=load_vocabulary),
    "function": lambda d: d.map(lambda x: load_vocabulary()),
    "a late sample": lambda d: d.map(lambda x: load_vocabulary() if x == 69 else ""),
    "threads": lambda d: d.map(lambda x: load_vocabulary(), threads=4),
    "its own thread": lambda d: d.map(lambda x: read_in_a_thread()),
    "an earlier stage": lambda d: d.map(lambda x: load_vocabulary()).resplit(9).map(str),
    "a shard's reader": lambda d: Dataset.from_shards([0], lambda shard: [load_vocabulary()]),
    "an earlier snapshot": lambda d: d.map(lambda x: load_vocabulary()).snapshot("first").map(str),
    "native code": lambda d: d.map(lambda x: natively("vocabulary")),
    "native code and a Path": lambda d: d.map(
        functools.partial(lambda path, x: natively(path), Path("vocabulary").absolute())
    ),
}


@both_kinds
@pytest.mark.parametrize("reader", READERS)
def test_a_file_that_user_code_reads_is_followed(before, reader):
    for text, expected_folders in (("cat", 1), ("cat", 1), ("dog", 2), ("cat", 2)):
        Path("vocabulary").write_text(text)
        assert list(READERS[reader](before(Dataset.range(70))).snapshot("stored"))[-1] == text
        assert folders() == expected_folders


@both_kinds
def test_workers_record_what_they_read_and_run_setup_again(before, cluster):
    for text in ("cat", "dog"):
        Path("vocabulary").write_text(text)
        with READERS["setup"](before(Dataset.range(70))).snapshot("stored").distribute(cluster, timeout=60) as loader:
            assert set(loader) == {text}


def test_files_that_native_code_finds_by_a_folder_and_a_name_are_followed():
    os.mkdir("images")
    Path("images/0.bin").write_text("same")
    for text in ("cat", "dog"):
        Path("images/1.bin").write_text(text)
        dataset = Dataset.from_sequence(["0.bin", "1.bin"]).map(lambda name: natively("images", name))
        assert list(dataset.snapshot("stored")) == ["same", text]


def read_natively(path):
    with pa.OSFile(path) as file:
        return file.read().decode()


@both_kinds
@pytest.mark.parametrize(
    "read",
    [
        lambda x, name="words": natively(f"{name}.txt"),
        lambda x: natively(os.environ["WORDS_FILE"]),
        lambda x: read_natively(f"labels/{x}/{x}"),
    ],
    ids=["an ending", "a variable", "a folder"],
)
def test_paths_that_the_code_puts_together_for_native_code_are_followed(before, read, monkeypatch):
    monkeypatch.setenv("WORDS_FILE", "words.txt")
    os.makedirs("labels/1")
    for text, expected_folders in (("cat", 1), ("cat", 1), ("dog", 2)):
        for path in ("words.txt", "labels/1/1"):
            Path(path).write_text(text)
        assert list(before(Dataset.range(1, 2)).map(read).snapshot("stored")) == [text]
        assert folders() == expected_folders


@dataclasses.dataclass
class Settings:
    words: str
    checkpoint: Path
    log: str = "last.pt"


@pytest.mark.parametrize("kind", [argparse.Namespace, Settings])
def test_a_file_that_only_an_unread_setting_names_is_no_dependency(kind):
    settings = kind(words="words.txt", checkpoint=Path("last.pt"))
    for run, (text, expected_folders) in enumerate([("cat", 1), ("cat", 1), ("dog", 2)]):
        Path("words.txt").write_text(text)
        Path("last.pt").write_text(f"step {run}")
        assert list(Dataset.range(1).map(lambda x: natively(settings.words)).snapshot("stored")) == [text]
        assert folders() == expected_folders


def test_a_new_file_in_a_folder_that_a_library_has_searched_is_no_change():
    os.mkdir("run")
    dataset = Dataset.range(1).map(lambda x: len(fsspec.filesystem("file").ls("run")) * 0)
    for number in range(2):
        assert list(dataset.snapshot("stored")) == [0]
        os.mkdir(f"run/checkpoint-{number}")
    assert folders() == 1


def test_a_listed_folder_a_database_and_a_file_that_was_missing_are_followed():
    def read(_):
        database = sqlite3.connect(unnamed() + ".db")
        try:
            override = Path(unnamed()).read_text()
        except FileNotFoundError:
            override = None
        return len(os.listdir(unnamed() + ".d")), database.execute("select count(*) from t").fetchone()[0], override

    def stored():
        return list(Dataset.range(1).map(read).snapshot("stored"))

    os.mkdir("vocabulary.d")
    database = sqlite3.connect("vocabulary.db", isolation_level=None)
    database.execute("create table t (x)")
    assert stored() == [(0, 0, None)]
    Path("vocabulary.d/new").touch()
    assert stored() == [(1, 0, None)]
    database.execute("insert into t values (1)")
    assert stored() == [(1, 1, None)]
    Path("vocabulary").write_text("now")
    assert stored() == [(1, 1, "now")]


def test_a_database_with_a_write_ahead_log_that_is_opened_by_uri_is_followed():
    def count(_):
        with contextlib.closing(sqlite3.connect(f"file:{unnamed()}?mode=ro", uri=True)) as reader:
            return reader.execute("select count(*) from t").fetchone()[0]

    with contextlib.closing(sqlite3.connect("vocabulary", isolation_level=None)) as writer:
        writer.executescript("pragma journal_mode=wal; create table t (x)")
        for rows in range(2):
            dataset = Dataset.range(1).map(count).snapshot("stored")
            assert list(dataset) == list(dataset) == [rows]
            writer.execute("insert into t values (1)")


@pytest.mark.parametrize("by_rename", [False, True])
def test_a_file_that_setup_downloads_is_followed_and_a_scratch_file_is_not(by_rename):
    def download():
        with contextlib.suppress(FileNotFoundError):
            return load_vocabulary()
        target = Path(unnamed() + ".part" * by_rename)
        target.write_text("cat")
        target.rename(unnamed())
        return load_vocabulary()

    def through_scratch(x, words):
        Path("scratch").write_text(f"{words} {x}")
        return Path("scratch").read_text()

    for text, expected_folders in (("cat", 1), ("cat", 1), ("dog", 2)):
        if text == "dog":
            Path("vocabulary").write_text(text)
        dataset = Dataset.range(2).map(through_scratch, setup=download).snapshot("stored")
        assert list(dataset) == list(dataset) == [f"{text} 0", f"{text} 1"]
        assert folders() == expected_folders


def test_python_files_that_are_data_and_a_listing_of_the_working_directory_are_followed():
    dataset = Dataset.range(1).map(lambda x: "".join(path.read_text() for path in sorted(Path().glob("*.py"))))
    for name, text, expected in (("a.py", "1", "1"), ("a.py", "2", "2"), ("b.py", "3", "23")):
        Path(name).write_text(text)
        assert list(dataset.snapshot("stored")) == [expected]


def test_a_module_that_a_function_imports_as_it_runs_is_followed(tmp_path):
    script = write_script(
        tmp_path,
        """
        import dataservice as ds

        def scale(x):
            from settings import FACTOR
            return x * FACTOR

        print(list(ds.Dataset.range(2).map(scale).snapshot("stored")))
        """,
    )
    for factor in (2, 30):
        Path("settings.py").write_text(f"FACTOR = {factor}")
        assert run_python(script).stdout == f"[0, {factor}]\n"


@both_kinds
def test_logs_copies_and_deleted_inputs_cost_no_work(before, tmp_path):
    def stored(source):
        return list(
            before(Dataset.from_text(source)).map(tally.add).map(lambda x: x + load_vocabulary()).snapshot("stored")
        )

    tally = Tally(tmp_path)
    for folder in ("here", "there"):
        os.mkdir(folder)
        Path(folder, "0.txt").write_text("a\nb\n")
    Path("vocabulary").write_text("!")
    assert stored("here") == stored("there") == ["a!", "b!"]
    os.unlink("vocabulary")
    assert stored("here") == ["a!", "b!"]
    assert tally.lines == ["a", "b"]


@both_kinds
@pytest.mark.parametrize("name", ["vocabulary", "labels.txt"])
def test_a_change_between_two_epochs_raises(before, name, cluster):
    Path("vocabulary").write_text("cat")
    Path("labels.txt").write_text("a\n")
    dataset = READERS["function"](before(Dataset.from_text("labels.txt"))).snapshot("stored").shuffle(2)
    with dataset.distribute(cluster, timeout=60) as loader:
        assert list(loader) == ["cat"]
        Path(name).write_text("horse")
        for source in (loader, dataset):
            with pytest.raises(errors.FailedPrecondition, match=rf"{name} has changed.*Build the dataset again"):
                list(source)


def test_a_damaged_record_is_not_trusted():
    Path("vocabulary").write_text("cat")
    assert set(READERS["function"](Dataset.range(3)).snapshot("stored")) == {"cat"}
    for record in Path("stored").glob("*/dependencies/*"):
        record.write_text(record.read_text().replace("[", "{"))
    Path("vocabulary").write_text("dog")
    assert set(READERS["function"](Dataset.range(3)).snapshot("stored")) == {"dog"}


@both_kinds
@pytest.mark.parametrize("edited", [None, "labels.txt", "vocabulary"])
def test_a_snapshot_without_records_is_adopted_unless_an_input_is_newer(before, edited, tmp_path):
    def stored():
        lines = before(Dataset.from_text("labels.txt").with_options(split_size=4096)).skip(5000).take(1)
        return list(lines.map(tally.add).map(lambda x: x + Path("vocabulary").read_text()).snapshot("stored"))

    def edit(name):
        write_labels("y") if name == "labels.txt" else Path(name).write_text("2")
        os.utime(name, (0, time.time() + 5))

    tally = Tally(tmp_path)
    write_labels("x")
    Path("vocabulary").write_text("1")
    assert stored() == ["x1"]
    shutil.rmtree(next(Path("stored").glob("*/dependencies")))  # as the first release left it
    if edited:
        edit(edited)
        assert stored() == [{"labels.txt": "y1", "vocabulary": "x2"}[edited]]
        return
    assert stored() == ["x1"]
    assert tally.lines == ["x"]
    write_labels("z")
    os.utime("labels.txt", (0, 0))  # only the new record can show this change
    assert stored() == ["z1"]
