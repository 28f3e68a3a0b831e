import av
import pytest
from support.counting_store import CountingStore
from support.equality import assert_same
from support.indexed_checks import (
    check_elements,
    check_notices_change,
    check_on_workers_and_in_a_fork,
    check_same_sequences,
    overwrite,
)
from support.media import numbers_of, write_video

import dataservice as ds
from dataservice import video
from dataservice.video import clips, codec, scan

LENGTHS = {"a.mp4": 30, "b.mkv": 7, "c.avi": 22}


@pytest.fixture
def folder(tmp_path):
    for name, count in LENGTHS.items():
        write_video(tmp_path / name, count=count, options={"x264-params": "scenecut=0"})
    (tmp_path / "labels.csv").write_text("a.mp4,walk")
    return tmp_path


@pytest.mark.parametrize(("frames", "stride", "step"), [(4, 2, None), (7, 1, 3), (1, 1, 11), (3, 5, 1)])
def test_each_clip_is_its_frames(folder, frames, stride, step):
    expected = []
    for name, length in LENGTHS.items():
        for start in range(0, length - (frames - 1) * stride, step or frames * stride):
            indices = list(range(start, start + frames * stride, stride))
            expected.append(
                {"frames": video.frames(folder / name, indices), "path": str(folder / name), "start": start}
            )
            assert numbers_of(expected[-1]["frames"]) == indices
    check_elements(ds.Dataset.from_video_clips(folder, frames, stride=stride, step=step), expected)


def test_neighbouring_clips_share_their_decoding_but_not_their_memory(folder, monkeypatch):
    dataset = ds.Dataset.from_video_clips(folder / "a.mp4", 4, step=1)
    decoded = []
    decode = codec.decode_numbered
    monkeypatch.setattr(codec, "decode_numbered", lambda *given: decoded.append(given[2]) or decode(*given))

    def read_and_erase(clip):
        first = numbers_of(clip["frames"])[0]
        clip["frames"][:] = 0
        return first

    assert list(dataset.map(read_and_erase)) == list(range(27))
    assert decoded == list(range(30))


def test_the_index_is_kept_and_a_damaged_one_is_built_again(folder, cache, monkeypatch):
    expected = list(ds.Dataset.from_video_clips(folder, 5))
    with monkeypatch.context() as patch:
        patch.setattr(scan, "scan", None)
        assert_same(list(ds.Dataset.from_video_clips(folder, 5)), expected)
    for entry in (cache / "index").iterdir():
        overwrite(entry, -8, b"garbage!")
    assert_same(list(ds.Dataset.from_video_clips(folder, 5)), expected)


def test_workers_and_forks_read_it_and_a_change_is_noticed(folder, cluster):
    dataset = ds.Dataset.from_video_clips(folder, 4, stride=2)
    check_on_workers_and_in_a_fork(dataset, cluster)
    check_notices_change(dataset, folder / "a.mp4")


@pytest.mark.parametrize("small_file_bytes", [0, 1 << 20])
def test_remote_videos_give_the_same_clips_and_are_fetched_once(folder, small_file_bytes, monkeypatch):
    monkeypatch.setattr(clips, "_SMALL_FILE_BYTES", small_file_bytes)

    def clips_at(place):
        dataset = ds.Dataset.from_video_clips([f"{place}/{name}" for name in LENGTHS], 4)
        return dataset.map(lambda clip: (clip["frames"], clip["start"]))

    with CountingStore(folder) as store:
        remote = clips_at(store.url)
        check_same_sequences(remote, clips_at(folder))
        assert store.take_bytes_sent() < 1.1 * sum((folder / name).stat().st_size for name in LENGTHS)


def test_an_unreadable_video_raises_in_its_turn_and_can_be_skipped(folder, caplog):
    (folder / "b.mkv").write_bytes((folder / "b.mkv").read_bytes()[:-100])
    dataset = ds.Dataset.from_video_clips(folder, 10)
    assert "1 of 3 videos cannot be read" in caplog.text
    with pytest.raises(ds.errors.DataLoss, match=r"b\.mkv is truncated"):
        list(dataset)
    assert [clip["start"] for clip in dataset.ignore_errors()] == [0, 10, 20, 0, 10]
    with pytest.raises(ds.errors.DataLoss, match=r"b\.mkv is truncated"):
        ds.Dataset.from_video_clips(folder / "b.mkv", 2)


def test_damage_costs_only_the_clips_that_need_the_damaged_frame(folder):
    with av.open(folder / "a.mp4") as container:
        keyframe = [packet for packet in container.demux() if packet.is_keyframe][1]
    overwrite(folder / "a.mp4", keyframe.pos + 30, bytes(keyframe.size - 30))
    dataset = ds.Dataset.from_video_clips(folder / "a.mp4", 5)
    with pytest.raises(ds.errors.DataLoss, match=r"a\.mp4 is damaged: frames 10 to 14"):
        list(dataset)
    for order in (dataset, dataset.shuffle()):
        assert sorted(clip["start"] for clip in order.ignore_errors()) == [0, 5, 20, 25]


def test_videos_that_are_shorter_than_a_clip_are_reported(folder, caplog):
    assert len(ds.Dataset.from_video_clips(folder, 8)) == 5
    assert "1 of 3 videos have fewer than the 8 frames" in caplog.text
    with pytest.raises(ds.errors.InvalidArgument, match="spans 31 frames, but the longest video has 30"):
        ds.Dataset.from_video_clips(folder, 16, stride=2)
