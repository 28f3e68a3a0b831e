import gc
import os
import random
import sys

import pytest

import dataservice as ds
from dataservice.sources import progress
from dataservice.sources.paths import expand_braces, list_files

NAMES = ["d/10.txt", "d/9.txt", "d/sub/a.txt", "d/README.md", "d/.hidden.txt", "d/_logs/b.txt", "e/part-0", "e/_DONE"]


@pytest.fixture(autouse=True)
def tree(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [*NAMES, "odd[1]{a,b}"]:
        write(name, name)


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("d", NAMES[:3]),
        ("e/", ["e/part-0"]),
        ("d/*.txt", NAMES[:2]),
        ("d/sub/**", ["d/sub/a.txt"]),
        ("d/{9..10}.txt", ["d/9.txt", "d/10.txt"]),
        (["e/p*", "d/{sub,9.txt}", "e/part-0"], ["e/part-0", "d/sub/a.txt", "d/9.txt", "e/part-0"]),
        ("odd[1]{a,b}", ["odd[1]{a,b}"]),
    ],
)
def test_each_way_to_name_files_has_a_fixed_order(paths, expected):
    dataset = ds.Dataset.from_text(paths)
    os.chdir("/")
    assert list(dataset) == expected


def test_paths_and_file_urls_are_local(tmp_path):
    assert ds.Dataset.from_text(iter([tmp_path / "e", f"file://{tmp_path}/d/9.txt"]))[1] == "d/9.txt"


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("{08..10}", "08 09 10"),
        ("{0..10}", " ".join(map(str, range(11)))),
        ("{2..1}{a,}", "2a 2 1a 1"),
        ("{a,b{1..2}}", "a b1 b2"),
        ("{a}", "{a}"),
    ],
)
def test_braces_expand_as_in_a_shell(pattern, expected):
    assert expand_braces(pattern) == expected.split()


@pytest.mark.parametrize(
    ("paths", "error", "message"),
    [
        ("d/*.csv", ds.errors.NotFound, r"no file matches /.*/d/\*\.csv"),
        ("d/{9..11}.txt", ds.errors.NotFound, "d/11.txt does not exist"),
        ("nothing", ds.errors.NotFound, "holds no files"),
        ([], ds.errors.NotFound, "is empty"),
        ("", ds.errors.InvalidArgument, "is empty"),
        ("pipe", ds.errors.InvalidArgument, "cannot be read twice"),
        ("{0..99999999999}", ds.errors.InvalidArgument, "names more than"),
        ({"d"}, TypeError, "sorted"),
        (3, TypeError, "not int"),
    ],
)
def test_what_names_no_file_has_its_own_error(paths, error, message):
    os.mkdir("nothing")
    os.mkfifo("pipe")
    with pytest.raises(error, match=message):
        ds.Dataset.from_text(paths)


def test_linked_folders_are_followed_but_not_in_circles():
    os.symlink("../d/sub", "e/linked")
    os.symlink("../../e", "d/sub/back")
    assert list(ds.Dataset.from_text("e")) == ["d/sub/a.txt"]


def test_a_folder_and_a_glob_give_the_same_files_sorted_as_strings(write, tmp_path):
    rng = random.Random(0)
    names = {"/".join(rng.choices(["a", "a-b", "a0", "é"], k=rng.randrange(4))) + f"/{n % 9}.txt" for n in range(80)}
    expected = sorted(str(write(name, f"tree{'/' * (name[0] != '/')}{name}")) for name in names)
    by_name = list_files(expected, "", None)
    assert [(file.path, file.size) for file in by_name] == [(path, os.path.getsize(path)) for path in expected]
    for paths in ("tree", "./tree//**/*.txt", tmp_path / "tree/**"):
        assert list_files(paths, "", None) == by_name
    assert gc.isenabled()


def test_a_broken_link_among_many_files_is_named():
    os.symlink("absent", "d/link.txt")
    for paths in ("d", "d/*.txt"):
        with pytest.raises(ds.errors.NotFound, match=r"/d/link\.txt does not exist, or is a link"):
            ds.Dataset.from_text(paths)


@pytest.mark.parametrize("paths", ["d", "d/*.txt"])
def test_a_long_listing_shows_its_progress_on_a_terminal(monkeypatch, capsys, paths):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    list_files(paths, "", None)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    list_files(paths, "", None)
    assert "dataservice: listing " in capsys.readouterr().err
