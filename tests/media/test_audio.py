import os
import struct
import wave

import numpy as np
import pytest
import soundfile
import soxr
from support.media import sweep, write_audio, write_video

import dataservice as ds
from dataservice import audio
from dataservice.audio import ffmpeg_track, track

RATE = 48_000
SOUND = sweep(2.5037, RATE, channels=2)

# The writer, and the largest error that the format may make.
BY_LIBSNDFILE = {
    "16.wav": ("PCM_16", 1e-4),
    "24.wav": ("PCM_24", 1e-6),
    "8.wav": ("PCM_U8", 1e-2),
    "float.wav": ("FLOAT", 0),
    "double.wav": ("DOUBLE", 0),
    "ulaw.wav": ("ULAW", 2e-2),
    "24.flac": ("PCM_24", 1e-6),
    "16.aiff": ("PCM_16", 1e-4),
    "vorbis.ogg": ("VORBIS", 0.05),
    "lame.mp3": ("MPEG_LAYER_III", 0.05),
}
BY_FFMPEG = {
    "ffmpeg.mp3": ("libmp3lame", 0.05),
    "aac.m4a": ("aac", 0.05),
    "alac.m4a": ("alac", 1e-4),
    "opus.opus": ("libopus", 0.05),
    "opus.webm": ("libopus", 0.05),
    "16.mkv": ("pcm_s16le", 1e-4),
    "8.mov": ("pcm_u8", 1e-2),
}
FORMATS = BY_LIBSNDFILE | BY_FFMPEG


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audio")
    for name, (subtype, _) in BY_LIBSNDFILE.items():
        soundfile.write(folder / name, SOUND.T, RATE, subtype)
    for name, (codec, _) in BY_FFMPEG.items():
        options = {"aac_pns": "0", "aac_coder": "fast"} if codec == "aac" else None
        muxer = {"movflags": "faststart"} if name.endswith("m4a") else None
        write_audio(folder / name, codec, SOUND, RATE, options=options, muxer=muxer)
    return folder


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_gives_what_was_written_without_the_encoders_delay_or_padding(files, name):
    samples = audio.decode(files / name, mono=False)
    assert audio.info(files / name) == audio.AudioInfo(RATE, 2, SOUND.shape[1])
    assert samples.shape == SOUND.shape
    assert samples.dtype == np.float32
    assert samples.flags.c_contiguous
    assert np.abs(samples - SOUND)[:, 2000:-2000].max() <= FORMATS[name][1]
    assert np.array_equal(audio.decode((files / name).read_bytes()), (samples[0] + samples[1]) / 2)


@pytest.mark.parametrize("name", FORMATS)
def test_a_span_is_that_slice_of_the_whole(files, name):
    rng = np.random.default_rng(0)
    for rate in (RATE, 16_000, 44_100):
        whole = audio.decode(files / name, rate=rate)
        for start in [0, *rng.uniform(0, 2.5, 3), 2.45]:
            span = audio.decode(files / name, rate=rate, start=start, seconds=0.2)
            expected = whole[round(start * rate) :][: round(0.2 * rate)]
            np.testing.assert_allclose(span, expected, rtol=0, atol=1e-3 if "opus" in name else 2e-6)


@pytest.mark.parametrize("name", ["lame.mp3", "aac.m4a", "opus.webm"])
def test_the_packets_before_a_span_are_not_decoded(files, name, monkeypatch):
    decoded = []
    decode = ffmpeg_track.FfmpegTrack._decode
    monkeypatch.setattr(ffmpeg_track.FfmpegTrack, "_decode", lambda *a, **k: decoded.append(1) or decode(*a, **k))
    audio.decode(files / name, start=2.3, seconds=0.05)
    assert len(decoded) < 45


@pytest.mark.parametrize(("source", "target"), [(8000, 16_000), (22_050, 16_000), (44_101, 16_000), (96_000, 8000)])
def test_resampling_gives_the_same_tones_at_the_new_rate(tmp_path, source, target):
    soundfile.write(tmp_path / "a.wav", sweep(2, source).T, source, "FLOAT")
    samples = audio.decode(tmp_path / "a.wav", rate=target)
    assert np.array_equal(samples, soxr.resample(sweep(2, source)[0], source, target))
    assert np.abs(samples - sweep(2, target)[0])[200:-200].max() < 1e-4
    span = audio.decode(tmp_path / "a.wav", rate=target, start=1.5, seconds=0.25)
    np.testing.assert_allclose(span, samples[target * 6 // 4 : target * 7 // 4], rtol=0, atol=2e-6)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("kept", [0, 0.0001, 0.6, 0.98])
def test_a_truncated_file_is_data_loss_with_its_name(files, name, kept, tmp_path):
    data = (files / name).read_bytes()
    (tmp_path / name).write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(ds.errors.DataLoss, match=name):
        audio.decode(tmp_path / name)


def test_damage_within_a_flac_file_is_data_loss(files):
    data = bytearray((files / "24.flac").read_bytes())
    data[len(data) // 2 : len(data) // 2 + 20] = bytes(range(20))
    with pytest.raises(ds.errors.DataLoss, match="damaged"):
        audio.decode(data)


@pytest.mark.parametrize("placeholder", [0xFFFFFFFF, 0x7FFFF000])
def test_a_wav_file_that_was_written_to_a_pipe_is_whole(files, placeholder):
    data = bytearray((files / "16.wav").read_bytes())
    struct.pack_into("<I", data, 4, placeholder)
    struct.pack_into("<I", data, data.index(b"data") + 4, placeholder)
    assert np.array_equal(audio.decode(data), audio.decode(files / "16.wav"))


def test_joined_files_and_mp3_without_a_length_are_read_to_their_end(files, tmp_path):
    soundfile.write(tmp_path / "other.ogg", SOUND.T, RATE)
    ogg = (files / "vorbis.ogg").read_bytes() + (tmp_path / "other.ogg").read_bytes()
    mp3 = (files / "ffmpeg.mp3").read_bytes() * 2 + b"TAG" + bytes(125)
    unstated = write_audio(tmp_path / "a.mp3", "libmp3lame", np.tile(SOUND, 2), RATE, muxer={"write_xing": "0"})
    for data in (ogg, mp3, unstated):
        samples = audio.decode(data)
        assert len(samples) == audio.info(data).samples
        assert 0 <= len(samples) - 2 * SOUND.shape[1] < 0.1 * RATE
        np.testing.assert_allclose(audio.decode(data, start=4), samples[4 * RATE :], rtol=0, atol=1e-6)


def test_an_empty_recording_and_an_empty_span_give_no_samples(files, tmp_path):
    with wave.open(str(tmp_path / "empty.wav"), "wb") as empty:
        empty.setparams((1, 2, 8000, 0, "NONE", ""))
    assert audio.decode(tmp_path / "empty.wav", rate=16_000).shape == (0,)
    assert audio.decode(files / "aac.m4a", mono=False, start=1, seconds=0).shape == (2, 0)


def test_mistakes_raise_errors_that_name_them(files, tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    for data, options, message in [
        (files / "16.wav", {"start": 3}, "not before the end of .*16.wav"),
        (files / "lame.mp3", {"start": 3, "rate": 8000}, "not before the end"),
        (files / "16.wav", {"seconds": float("nan")}, "seconds must be from 0"),
        (files / "16.wav", {"rate": 16}, "rate must be at least 1000"),
        (write_video(tmp_path / "silent.mp4", count=2), {}, "has no audio stream"),
        (tmp_path / "pipe", {}, "not a regular file"),
    ]:
        with pytest.raises(ds.errors.InvalidArgument, match=message):
            audio.decode(data, **options)
    with pytest.raises(TypeError, match="encoded bytes or a path, not ndarray"):
        audio.decode(SOUND)
    monkeypatch.setattr(track, "MAX_SAMPLES", 10_000)
    for name in ("16.wav", "lame.mp3"):
        assert len(audio.decode(files / name, seconds=0.1)) == 4800
        with pytest.raises(ds.errors.ResourceExhausted, match="Decode it in parts"):
            audio.decode(files / name)
