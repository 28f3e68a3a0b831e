import os
import re
import shutil
from pathlib import Path

import pytest
from support.processes import run_python

EXAMPLES = Path(__file__).parents[2] / "examples"
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def test_a_network_learns_the_direction_of_motion_from_clips():
    pytest.importorskip("torch")
    output = run_python(EXAMPLES / "video_clips.py", "--epochs", 5, env=os.environ | ONE_THREAD).stdout
    assert output.count("on 48 clips") == 5
    assert max(map(float, re.findall(r"accuracy ([\d.]+)%", output))) > 85


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
def test_whispers_loss_on_other_recordings_falls():
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(try_to_load_from_cache("openai/whisper-tiny", "model.safetensors"), str):
        pytest.skip("needs openai/whisper-tiny in Hugging Face's cache, where the example's first run puts it")
    environment = os.environ | ONE_THREAD | {"HF_HUB_OFFLINE": "1"}
    output = run_python(EXAMPLES / "whisper_speech.py", "--steps", 3, "--batch-size", 1, env=environment).stdout
    before, after = map(float, re.findall(r"test loss ([\d.]+)", output))
    assert after < 0.8 * before
