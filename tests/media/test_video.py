import platform

import av
import numpy as np
import pytest
from support.counting_store import CountingStore
from support.media import HEIGHT, WIDTH, copy_video, numbers_of, picture, write_video

import dataservice as ds
from dataservice import audio, image, video
from dataservice._native import yuv
from dataservice.sources import media_container
from dataservice.video import codec, reader, scan

B_FRAMES = {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}
OPEN_GROUPS = {"x264-params": "bframes=3:b-adapt=0:scenecut=0:open-gop=1"}
X265 = {"x265-params": "log-level=none:pools=none:keyint=10:bframes=3:b-adapt=0:scenecut=0"}
UNEVEN_TIMES = np.cumsum([0, *np.random.default_rng(0).integers(1, 9, 39)]).tolist()

KINDS = {
    "b-frames.mp4": {"options": B_FRAMES, "muxer": {"movflags": "faststart"}},
    "b-frames.mov": {"options": B_FRAMES},
    "b-frames.mkv": {"options": B_FRAMES},
    "b-frames.avi": {"options": B_FRAMES},
    "b-frames.flv": {"options": B_FRAMES},
    "b-frames.ts": {"options": B_FRAMES},
    "raw.h264": {"options": B_FRAMES},
    "fragments.mp4": {"options": B_FRAMES, "muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "open-groups.mp4": {"options": OPEN_GROUPS},
    "open-groups.mkv": {"options": OPEN_GROUPS},
    "intra-refresh.mp4": {"options": {"x264-params": "intra-refresh=1"}},
    "uneven.mp4": {"options": B_FRAMES, "times": UNEVEN_TIMES},
    "uneven.webm": {"codec": "libvpx-vp9", "options": {"cpu-used": "8"}, "times": UNEVEN_TIMES},
    "vp8.webm": {"codec": "libvpx"},
    "hevc.mp4": {"codec": "libx265", "options": X265},
    "10-bit.mkv": {"codec": "libx265", "options": X265, "pix_fmt": "yuv420p10le"},
    "444.mp4": {"pix_fmt": "yuv444p"},
    "interlaced.ts": {"options": {"flags": "+ildct"}},
    "mpeg4.avi": {"codec": "mpeg4", "options": {"bf": "2"}},
    "mpeg2.mpg": {"codec": "mpeg2video", "options": {"bf": "2"}},
    "mjpeg.avi": {"codec": "mjpeg", "pix_fmt": "yuvj422p"},
}


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    for name, arguments in KINDS.items():
        write_video(folder / name, **arguments)
    return folder


@pytest.fixture
def decoded(monkeypatch):
    """The number of each packet that is given to a decoder."""
    numbers = []
    decode = codec.decode_numbered
    monkeypatch.setattr(codec, "decode_numbered", lambda *given: numbers.append(given[2]) or decode(*given))
    return numbers


def check_exact(data, numbers):
    """Each frame alone, and random choices of frames, equal those of one pass over the whole video."""
    assert video.info(data).frames == len(numbers)
    whole = video.frames(data, range(len(numbers)))
    assert numbers_of(whole) == list(numbers)
    rng = np.random.default_rng(0)
    for indices in [*np.arange(len(numbers))[:, None], *rng.integers(-len(numbers), len(numbers), (6, 5))]:
        assert np.array_equal(video.frames(data, indices), whole[indices]), indices
    return whole


@pytest.mark.parametrize("name", KINDS)
def test_frames_are_exact_by_index(videos, name):
    whole = check_exact(videos / name, range(40))
    assert (whole.shape, whole.dtype) == ((40, HEIGHT, WIDTH, 3), np.uint8)
    assert np.abs(whole.astype(int) - [picture(number) for number in range(40)]).mean() < 9
    assert np.array_equal(video.frames((videos / name).read_bytes(), [33, 7]), whole[[33, 7]])


@pytest.mark.parametrize("name", ["uneven.mp4", "uneven.webm", "b-frames.avi", "b-frames.ts", "raw.h264"])
def test_info_tells_when_each_frame_is_shown(videos, name):
    about = video.info(videos / name)
    assert (about.height, about.width) == (HEIGHT, WIDTH)
    assert np.allclose(about.times * 25, KINDS[name].get("times", range(40)))
    assert about.seconds > about.times[-1]
    assert "uneven" in name or about.rate == pytest.approx(25)


@pytest.mark.parametrize("name", ["b-frames.mp4", "open-groups.mp4", "hevc.mp4"])
def test_an_edit_list_hides_the_frames_before_a_cut(videos, name, tmp_path):
    def begin_at_frame_13(packets):
        shift = int(13 / (25 * packets[0].time_base))
        for packet in packets:
            packet.pts -= shift
            packet.dts -= shift
        return packets

    check_exact(copy_video(videos / name, tmp_path / "cut.mp4", begin_at_frame_13), range(13, 40))


def test_frames_that_a_cut_has_made_undecodable_do_not_count(videos, tmp_path):
    check_exact(copy_video(videos / "b-frames.ts", tmp_path / "cut.ts", lambda packets: packets[4:]), range(10, 40))

    def from_second_keyframe(packets):
        return packets[[number for number, packet in enumerate(packets) if packet.is_keyframe][1] :]

    check_exact(copy_video(videos / "open-groups.mkv", tmp_path / "cut.mkv", from_second_keyframe), range(10, 40))


def test_timestamps_that_hide_the_order_or_start_again_are_not_believed(videos, tmp_path):
    def in_packet_order(packets):
        for number, packet in enumerate(packets):
            packet.pts = packet.dts = number * packet.duration
        return packets

    check_exact(copy_video(videos / "b-frames.mp4", tmp_path / "copied.mp4", in_packet_order), range(40))
    check_exact((videos / "b-frames.ts").read_bytes() * 2, [*range(40), *range(40)])


@pytest.mark.parametrize("name", ["b-frames.mp4", "mpeg4.avi"])
def test_packets_that_are_wrongly_marked_as_keyframes_give_no_wrong_frame(videos, name, tmp_path):
    def mark_all(packets):
        for packet in packets:
            packet.is_keyframe = True
        return packets

    check_exact(copy_video(videos / name, tmp_path / name, mark_all), range(40))


@pytest.mark.parametrize(
    "name", ["b-frames.mp4", "b-frames.mkv", "b-frames.ts", "open-groups.mp4", "hevc.mp4", "vp8.webm"]
)
def test_only_the_needed_groups_are_decoded_and_each_once(videos, name, decoded):
    video.frames(videos / name, [35, 11, 14, 12, 31, 14])
    assert len(decoded) == len(set(decoded)) <= 18
    assert min(decoded) >= 7


def test_a_path_is_indexed_once_until_the_file_changes(tmp_path, monkeypatch):
    scans = []
    original = scan.scan
    monkeypatch.setattr(scan, "scan", lambda file: scans.append(file.name) or original(file))
    for count in (12, 15):
        path = write_video(tmp_path / "a.mp4", count=count)
        assert numbers_of(video.frames(path, [-1])) == [video.info(path).frames - 1] == [count - 1]
    assert len(scans) == 2


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_frames_are_upright(videos, degrees, mirrored, tmp_path):
    source = videos / "b-frames.mp4"
    path = copy_video(source, tmp_path / "a.mov", prepare=lambda s: s.set_display_rotation(degrees, hflip=mirrored))
    expected = np.rot90(video.frames(source, [3, 25]), degrees // 90, axes=(1, 2))
    assert np.array_equal(video.frames(path, [3, 25]), expected[:, :, ::-1] if mirrored else expected)
    assert (video.info(path).height, video.info(path).width) == expected.shape[1:3]


def test_frames_of_another_size_are_scaled_to_the_first(tmp_path):
    small = write_video(tmp_path / "small.ts", count=10).read_bytes()
    large = write_video(tmp_path / "large.ts", count=10, size=(96, 128)).read_bytes()
    assert check_exact(small + large, [*range(10), *range(10)]).shape[1:3] == (HEIGHT, WIDTH)


@pytest.mark.parametrize("space", [1, 2, 5, 9])
@pytest.mark.parametrize("colour_range", [1, 2])
@pytest.mark.parametrize("layout", ["yuv420p", "yuv422p"])
def test_colours_are_those_of_ffmpeg(space, colour_range, layout, tmp_path):
    fields = {"pix_fmt": layout, "colorspace": space, "color_range": colour_range}
    path = write_video(tmp_path / "a.mp4", count=2, size=(32, 1056), **fields)
    with av.open(path) as container:
        expected = np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)], int)
    assert np.abs(video.frames(path, [0, 1]) - expected).max() <= (0 if platform.machine() == "x86_64" else 3)


def test_the_conversion_is_its_formula_at_every_size():
    rng = np.random.default_rng(0)
    factors = black, luma, red_v, green_u, green_v, blue_u = (16, 9539, 14686, -1747, -4366, 17305)
    for height, width in [(1, 1), (3, 513), (2, 1025), *rng.integers(1, 70, (30, 2)).tolist()]:
        y = rng.integers(256, size=(height, width), dtype=np.uint8)
        u, v = rng.integers(256, size=(2, (height + 1) // 2, (width + 1) // 2), dtype=np.uint8)
        out = np.empty((height, width, 3), np.uint8)
        yuv.to_rgb((y.ravel(), u.ravel(), v.ravel()), (width, u.shape[1], v.shape[1]), True, factors, out)
        u, v = (plane.astype(int).repeat(2, 0).repeat(2, 1)[:height, :width] - 128 for plane in (u, v))
        colours = [v * red_v >> 13, (u * green_u >> 13) + (v * green_v >> 13), u * blue_u >> 13]
        expected = ((y.astype(int) - black) * luma >> 13)[:, :, None] + np.stack(colours, axis=-1)
        assert np.array_equal(out, expected.clip(0, 255))
    with pytest.raises(ValueError, match="smaller than the frame"):
        yuv.to_rgb((b"123", b"1", b"1"), (2, 1, 1), True, factors, np.empty((2, 2, 3), np.uint8))


def test_a_clip_has_one_random_crop(videos):
    path = videos / "b-frames.mp4"
    crop = image.RandomResizedCrop(16)
    for transform in (crop, image.Compose([crop, image.RandomHorizontalFlip()])):
        clip = video.frames(path, [4, 20], transform=transform, rng=np.random.default_rng(5))
        assert np.array_equal(clip, [transform(one, np.random.default_rng(5)) for one in video.frames(path, [4, 20])])
    assert video.frames(path, [1, 2], transform=lambda frame: frame[:5]).shape == (2, 5, WIDTH, 3)


@pytest.mark.parametrize(
    "name", ["b-frames.mp4", "b-frames.mov", "fragments.mp4", "b-frames.mkv", "vp8.webm", "mpeg4.avi"]
)
@pytest.mark.parametrize("kept", [0, 0.01, 0.6, 0.9])
def test_a_truncated_file_is_data_loss_whatever_the_frame(videos, name, kept, tmp_path):
    data = (videos / name).read_bytes()
    (tmp_path / name).write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(ds.errors.DataLoss, match=name):
        video.frames(tmp_path / name, [0])


@pytest.mark.parametrize("name", ["b-frames.mp4", "hevc.mp4", "uneven.webm", "mpeg4.avi", "b-frames.ts"])
def test_random_damage_gives_frames_or_one_of_our_errors(videos, name):
    rng = np.random.default_rng(0)
    original = np.fromfile(videos / name, np.uint8)
    outcomes = set()
    for _ in range(40):
        data = original.copy()
        data[rng.integers(len(data), size=4)] = rng.integers(256, size=4)
        try:
            outcomes.add(len(video.frames(data.tobytes(), [2, 17, -1])))
        except ds.errors.DataServiceError as error:
            outcomes.add(type(error))
    assert {3, ds.errors.DataLoss} <= outcomes


@pytest.mark.parametrize("decode", [audio.decode, video.info])
def test_a_file_cannot_name_another_file_or_a_url(videos, decode, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "part.ts").write_bytes((videos / "b-frames.ts").read_bytes())
    with CountingStore(tmp_path) as store:
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n"
        texts = [
            playlist.format("part.ts"),
            playlist.format(f"{store.url}/part.ts"),
            "ffconcat version 1.0\nfile part.ts\n",
        ]
        for text in texts:
            with pytest.raises(ds.errors.InvalidArgument, match="is a playlist"):
                decode(text.encode())
        monkeypatch.setattr(media_container, "_PLAYLIST_STARTS", ())  # FFmpeg must refuse them too
        for text in texts:
            (tmp_path / "list.m3u8").write_text(text)
            with pytest.raises(ds.errors.DataLoss, match="unknown format"):
                decode("list.m3u8")
        with pytest.raises(ds.errors.InvalidArgument, match="from_files"):
            decode(f"{store.url}/part.ts")
        with pytest.raises(FileNotFoundError):
            decode("concat:part.ts|part.ts")
        assert not store.sent


def test_mistakes_and_limits_raise_errors_that_name_them(videos, monkeypatch):
    path = videos / "b-frames.mp4"
    for indices, error, message in [
        ([40], ds.errors.InvalidArgument, "has 40 frames, so it has no frame 40"),
        ([-41], ds.errors.InvalidArgument, "no frame -41"),
        ([], ds.errors.InvalidArgument, "at least one frame"),
        (3, TypeError, r"write \[3\]"),
        (np.linspace(0, 39, 4), TypeError, "must be an integer, not float64"),
    ]:
        with pytest.raises(error, match=message):
            video.frames(path, indices)
    for module, limit in [(reader, "MAX_BYTES"), (scan, "MAX_PACKETS"), (media_container, "MAX_PIXELS")]:
        with monkeypatch.context() as patch:
            patch.setattr(module, limit, 10)
            with pytest.raises(ds.errors.ResourceExhausted):
                video.frames(path.read_bytes() + limit.encode(), [0])
