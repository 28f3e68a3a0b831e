import os
import zlib

import numpy as np
import pytest
from support.processes import run_python

import dataservice as ds
from dataservice import audio


def noise(count, seed=0):
    """Its loudness varies by 60 dB."""
    rng = np.random.default_rng(seed)
    return (rng.uniform(-1, 1, count) * rng.choice([1, 0.03, 0.001], count // 800 + 1).repeat(800)[:count]).astype("f4")


@pytest.mark.parametrize("mels", [80, 128])
@pytest.mark.parametrize("count", [1, 16_000, 77_777, 479_700, 479_999, 480_000])
def test_it_matches_whispers_feature_extractor(mels, count):
    extractor = pytest.importorskip("transformers").WhisperFeatureExtractor(feature_size=mels)
    samples = noise(count)
    expected = extractor(samples, sampling_rate=16_000)["input_features"][0]
    features = audio.log_mel(samples, mels=mels)
    assert (features.shape, features.dtype) == ((mels, 3000), np.float32)
    np.testing.assert_allclose(features, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("count", [201, 1000, 16_001])
def test_it_matches_the_extractor_without_padding(count):
    extractor = pytest.importorskip("transformers").WhisperFeatureExtractor()
    expected = extractor(noise(count), sampling_rate=16_000, padding="longest")["input_features"][0]
    np.testing.assert_allclose(audio.log_mel(noise(count), seconds=None), expected, rtol=0, atol=1e-4)


def test_padding_that_is_left_out_changes_no_bit():
    for count in [0, 1, 15_399, 15_400, 15_401, 15_999, *np.random.default_rng(1).integers(16_000, size=20)]:
        samples = noise(count, count)
        padded = np.pad(samples, (0, 16_000 - count))
        assert np.array_equal(audio.log_mel(samples, seconds=1), audio.log_mel(padded, seconds=None))


def test_a_tone_lights_its_band_and_silence_is_the_floor():
    features = audio.log_mel(np.sin(2 * np.pi * 1000 * np.arange(16_000) / 16_000), seconds=2)
    assert features[:, 50].argmax() == 26
    assert np.allclose(features[:, 110:], features.max() - 2)
    assert (audio.log_mel(np.zeros(100)) == -1.5).all()


def test_the_bits_do_not_depend_on_the_instructions_that_numpy_uses(tmp_path):
    np.save(tmp_path / "noise.npy", noise(40_000))
    program = (
        "import numpy, zlib; from dataservice import audio; print(zlib.crc32(audio.log_mel(numpy.load('noise.npy'))))"
    )
    optional = " ".join(np.show_config("dicts")["SIMD Extensions"].get("found", []))
    output = run_python("-c", program, cwd=tmp_path, env={**os.environ, "NPY_DISABLE_CPU_FEATURES": optional}).stdout
    assert int(output) == zlib.crc32(audio.log_mel(noise(40_000)))


def test_samples_that_would_give_wrong_features_are_refused():
    for samples, message in [
        (np.zeros(480_001), "more than seconds=30"),
        (np.zeros((2, 1000)), "one channel"),
        (np.array([0, np.nan]), "finite"),
    ]:
        with pytest.raises(ds.errors.InvalidArgument, match=message):
            audio.log_mel(samples)
    with pytest.raises(ds.errors.InvalidArgument, match="too few"):
        audio.log_mel(np.zeros(200), seconds=None)
    with pytest.raises(TypeError, match="not int16"):
        audio.log_mel(np.zeros(1000, np.int16))
