import fsspec
import numpy as np
import pytest
from support.indexed_checks import check_elements, check_notices_change, check_on_workers_and_in_a_fork, overwrite

import dataservice as ds

library = pytest.importorskip("array_record.python.array_record_module")

RECORDS = [np.random.default_rng(n).bytes(n * 7 % 500) for n in range(95)]


def written(path, options, records=RECORDS):
    writer = library.ArrayRecordWriter(str(path), options)
    for record in records:
        writer.write(record)
    writer.close()
    return path


@pytest.mark.parametrize("options", ["", "group_size:1,uncompressed", "group_size:10,brotli", "group_size:65536"])
def test_records_come_as_they_were_written(tmp_path, options):
    written(tmp_path / "a.array_record-00000-of-00003", options, RECORDS[:44])
    written(tmp_path / "a.array_record-00001-of-00003", options, [])
    written(tmp_path / "a.array_record-00002-of-00003", options, RECORDS[44:])
    (tmp_path / "features.json").write_text("{}")
    check_elements(ds.Dataset.from_array_record(tmp_path), RECORDS)


@pytest.mark.parametrize("options", ["group_size:1", "group_size:10"])
def test_workers_and_forks_read_it_and_a_change_is_noticed(tmp_path, cluster, options):
    dataset = ds.Dataset.from_array_record(written(tmp_path / "a", options))
    check_on_workers_and_in_a_fork(dataset, cluster)
    check_notices_change(dataset, tmp_path / "a")


@pytest.mark.parametrize(
    ("size", "place", "lost"), [(1, "row 25", range(25, 26)), (10, "rows 20 to 29", range(20, 30))]
)
def test_damage_costs_only_its_group(tmp_path, size, place, lost):
    path = written(tmp_path / "a", f"group_size:{size},uncompressed")
    overwrite(path, path.read_bytes().index(RECORDS[25]), b"damage")
    dataset = ds.Dataset.from_array_record(path)
    with pytest.raises(ds.errors.DataLoss, match=f"{path} is damaged in {place}"):
        list(dataset)
    assert list(dataset.ignore_errors()) == RECORDS[: lost.start] + RECORDS[lost.stop :]


def test_a_truncated_file_and_a_url_raise_at_once(tmp_path, write):
    data = written(tmp_path / "a", "").read_bytes()
    with pytest.raises(ds.errors.DataLoss, match="truncated, damaged or not an ArrayRecord file"):
        ds.Dataset.from_array_record(write(data[:-70_000]))
    fsspec.filesystem("memory").pipe(f"{tmp_path}/a", data)
    with pytest.raises(ds.errors.InvalidArgument, match="Copy the files to a local disk"):
        ds.Dataset.from_array_record(f"memory://{tmp_path}/a")
