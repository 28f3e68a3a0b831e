import gzip
import random
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.record_files import tar

import dataservice as ds

FIELDS = st.dictionaries(st.sampled_from(["jpg", "cls", "txt.gz"]), st.sampled_from([0, 1, 512, 700]), min_size=1)
KEYS = st.sampled_from(["a", "é", "v1.0/b", "deep/" * 25 + "c"])
SAMPLES = [{"__key__": f"{number}", "cls": b"%d" % number, "txt": b"text"} for number in range(4)]


def members(samples):
    return [(f"{one['__key__']}.{name}", data) for one in samples for name, data in one.items() if name != "__key__"]


def special(name, kind):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, "other.jpg" * (kind == tarfile.LNKTYPE)
    return info


@given(
    sizes=st.dictionaries(KEYS, FIELDS),
    format=st.sampled_from([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
)
def test_samples_read_as_they_were_written(write, sizes, format):
    samples = [{"__key__": key, **{name: b"x" * size for name, size in own.items()}} for key, own in sizes.items()]
    data = tar(members(samples), format)
    assert list(ds.Dataset.from_webdataset([write(data)])) == samples
    assert list(ds.Dataset.from_webdataset([write(gzip.compress(data))])) == samples


def test_members_of_no_sample_are_passed_over(write):
    others = [special("d.x", tarfile.DIRTYPE), ("d/._a.cls", b"?"), ("README", b"?"), ("__meta__/a.json", b"?")]
    data = tar([*others, ("d/a.JPG", b"1"), *others, ("d/a.cls", b"2"), *others])
    assert list(ds.Dataset.from_webdataset(write(data))) == [{"__key__": "d/a", "jpg": b"1", "cls": b"2"}]


def test_archives_that_were_joined_are_read_to_the_end(write):
    assert list(ds.Dataset.from_webdataset(write(tar(members(SAMPLES[:2])) + tar(members(SAMPLES[2:]))))) == SAMPLES


@pytest.mark.parametrize(
    ("member", "message"), [(("b.cls", b"2"), "'cls' twice"), (special("b.jpg", tarfile.LNKTYPE), "b.jpg is a link")]
)
def test_a_sample_that_cannot_be_read_whole_is_refused(write, member, message):
    dataset = ds.Dataset.from_webdataset(write(tar([("a.cls", b"0"), ("b.cls", b"1"), member, ("c.cls", b"3")])))
    with pytest.raises(ds.errors.DataLoss, match=f"offset 1024: .*{message}"):
        list(dataset)
    assert [sample["__key__"] for sample in dataset.ignore_errors()] == ["a", "c"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("header", range(8))
@pytest.mark.parametrize("damage", [b"?", bytes(512)])
def test_a_damaged_header_costs_its_sample_and_no_other(write, pack, header, damage):
    data = bytearray(tar(members(SAMPLES)))
    data[header * 1024 : header * 1024 + len(damage)] = damage
    dataset = ds.Dataset.from_webdataset(path := write(pack(data)))
    with pytest.raises(ds.errors.DataLoss, match=rf"{path}, offset \d+: a header fails its checksum"):
        list(dataset)
    assert list(dataset.ignore_errors(limit=1)) == SAMPLES[: header // 2] + SAMPLES[header // 2 + 1 :]


@pytest.mark.parametrize("size", [4096 + 100, 4096 + 512, 5120, 5120 + 514])
def test_a_truncated_file_gives_no_part_of_a_sample(write, size):
    dataset = ds.Dataset.from_webdataset(write(tar(members(SAMPLES))[:size]))
    with pytest.raises(ds.errors.DataLoss, match="truncated"):
        list(dataset)
    assert list(dataset.ignore_errors()) == SAMPLES[:2]


def test_random_damage_gives_the_same_by_index_and_as_a_stream(write):
    rng, samples = random.Random(0), [{**sample, "__key__": "é" + sample["__key__"]} for sample in SAMPLES]
    for _ in range(200):
        data = bytearray(tar(members(samples), tarfile.PAX_FORMAT)[: rng.randrange(9_000, 20_000)])
        for _ in range(3):
            data[rng.randrange(len(data) // 512) * 512 + rng.randrange(12)] = rng.choice(b"\0 19=-")
        indexed, streamed = (ds.Dataset.from_webdataset(write(one)) for one in (data, gzip.compress(data)))
        assert list(indexed.ignore_errors()) == list(streamed.ignore_errors())


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("seed", range(4))
def test_members_out_of_order_are_refused_before_any_sample(write, pack, seed):
    names = [f"{number}.{field}" for field in ("jpg", "cls") for number in range(30)]
    if seed:
        random.Random(seed).shuffle(names)
    paths = [write(pack(tar(members(SAMPLES)))), write(pack(tar((name, b"?") for name in names)))]
    with pytest.raises(ds.errors.InvalidArgument, match=rf"{paths[1]}, offset \d+: .* not adjacent.* tar --sort=name"):
        ds.Dataset.from_webdataset(paths)


def test_a_member_that_was_appended_is_an_error_that_cannot_be_skipped(write):
    data = tar([*members(SAMPLES), ("9.cls", b"9"), ("0.json", b"{}")])
    with pytest.raises(ds.errors.InvalidArgument, match="the sample '0' are not adjacent"):
        ds.Dataset.from_webdataset(write(data))
    with pytest.raises(ds.errors.InvalidArgument, match="the sample '0' are not adjacent"):
        list(ds.Dataset.from_webdataset(write(gzip.compress(data))).ignore_errors())


def test_a_key_may_come_again_as_another_whole_sample(write):
    assert list(ds.Dataset.from_webdataset(write(tar(members(SAMPLES * 2))))) == SAMPLES * 2


def test_remote_members_out_of_order_are_refused_before_any_sample(tmp_path):
    names = [f"{number}.{('jpg', 'cls')[(number + half) % 2]}" for half in range(2) for number in range(30)]
    memory = pytest.importorskip("fsspec").filesystem("memory")
    memory.pipe(f"{tmp_path}/a.tar", tar((name, bytes(100_000)) for name in names))
    with pytest.raises(ds.errors.InvalidArgument, match="the sample '0' are not adjacent"):
        ds.Dataset.from_webdataset(f"memory://{tmp_path}/a.tar")
    memory.rm(f"{tmp_path}/a.tar")
