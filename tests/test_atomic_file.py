import os

import pytest

from dataservice import atomic_file


def write(path, content, **options):
    with atomic_file.writing(path, **options) as file:
        file.write(content)


def test_the_content_appears_only_when_the_block_ends(tmp_path):
    path = tmp_path / "file"
    write(path, b"old")
    with atomic_file.writing(path, sync=True) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new"
    assert list(tmp_path.iterdir()) == [path]


def test_a_failure_leaves_the_file_as_it_was_and_no_draft(tmp_path):
    path = tmp_path / "file"
    write(path, b"old")
    with pytest.raises(TypeError):
        write(path, "not bytes")
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_without_overwrite_the_first_writer_to_finish_wins(tmp_path, monkeypatch, has_hard_links):
    def refuse(*_, **__):
        raise PermissionError

    if not has_hard_links:
        monkeypatch.setattr(os, "link", refuse)
    path = tmp_path / "file"
    with atomic_file.writing(path, overwrite=False) as slow:
        slow.write(b"slow")
        write(path, b"quick", overwrite=False)
    assert path.read_bytes() == b"quick"
    assert list(tmp_path.iterdir()) == [path]
