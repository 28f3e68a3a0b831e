import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.isolation import run_offline
from support.processes import run_python
from support.torchrun import torchrun

EXAMPLES = Path(__file__).parent.parent / "examples"


def needs(*paths):
    return pytest.mark.skipif(not all(map(os.path.exists, paths)), reason=f"needs {' and '.join(paths)}")


def accuracies(output):
    return [float(number) for number in re.findall(r"accuracy ([\d.]+)%", output)]


def test_the_demo_learns_the_digits():
    output = run_python(EXAMPLES / "digits.py").stdout
    assert accuracies(output)[-1] > 93
    assert output.endswith("equal the inline run's: True\n")


@needs("/usr/share/datasets/fashion-mnist")
def test_fashion_mnist_trains_to_the_same_accuracy_embedded_and_on_servers(servers):
    pytest.importorskip("torch")
    dispatcher = servers.dispatcher()
    servers.worker(dispatcher), servers.worker(dispatcher)
    command, on_cpu = [EXAMPLES / "fashion_mnist.py", "--epochs", 1], {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    embedded = accuracies(run_python(*command, env=on_cpu).stdout)
    assert embedded == accuracies(run_python(*command, "--service", dispatcher.address, env=on_cpu).stdout)
    assert embedded[-1] > 85


@needs("/usr/share/doc/python3/html/_sources", "/usr/share/games/fortunes")
def test_the_text_pipeline_gives_the_same_on_one_executor_and_on_four(tmp_path):
    pytest.importorskip("tokenizers")
    # A byte-level BPE of a few merges, so that the test downloads nothing.
    merges = ["Ġ t", "h e", "Ġt he", "i n"]
    alphabet = map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])
    words = [*alphabet, *(merge.replace(" ", "") for merge in merges)]
    model = {"type": "BPE", "vocab": {word: number for number, word in enumerate(words)}, "merges": merges}
    splitter = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": model, "pre_tokenizer": splitter}))
    command = [EXAMPLES / "text_pipeline.py", "--tokenizer", tmp_path / "tokenizer.json", "--executors"]
    one, four = (run_python(*command, executors).stdout.splitlines() for executors in (1, 4))
    assert one[-1] == four[-1]
    assert one[-1].startswith("digest ")
    assert int(one[-2].split()[0].replace(",", "")) > 5_000_000


def test_a_run_that_dies_at_a_bad_document_goes_on_without_it_on_other_ranks(tmp_path):
    died, found, finished = run_python(EXAMPLES / "bad_document.py", tmp_path / "run").stdout.splitlines()
    assert " of 2 died at step " in died
    assert found == "the bad document is record 117 of part-2.txt"
    assert finished.startswith("3 ranks finished the epoch")


def test_two_ranks_classify_images_and_test_on_each_once(tmp_path):
    pytest.importorskip("torch")
    run_offline(tmp_path, torchrun(EXAMPLES / "image_classification.py"))
    output = (tmp_path / "output").read_text()
    assert output.count("on 300 images") == 4
    assert accuracies(output)[-1] > 85


def test_a_language_model_that_is_killed_resumes_to_the_same_final_loss(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("DATASERVICE_CACHE", str(tmp_path))
    script = EXAMPLES / "language_model.py"
    unbroken = run_python(script, tmp_path / "unbroken.pt").stdout.splitlines()
    command = [sys.executable, script, tmp_path / "killed.pt", "--pause-at", "25"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as killed:
        try:
            assert "paused\n" in killed.stdout
        finally:
            killed.kill()
    resumed = run_python(script, tmp_path / "killed.pt").stdout.splitlines()
    assert resumed == ["resumed after step 20", *unbroken[2:]]
    assert float(resumed[-1].split()[2]) < 3
