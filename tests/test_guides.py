"""Follows the pages of the manual that need a terminal or show their output, as a reader would.

A page becomes one bash script. Its shell blocks run as they stand. A Python block that opens with a comment such as
`# train.py` is saved under that name, and any other Python block runs as a script of its own. The script runs where
only loopback exists, so the pages' fixed ports are free and no cloud client can call out.
"""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.isolation import run_offline
from support.processes import run_python, write_script

from benchmarks.offline import can_seal, offline_environment, sealed

pytestmark = pytest.mark.long

ROOT = Path(__file__).parent.parent
GUIDES = ROOT / "docs" / "guides"
PATH_WITH_COMMANDS = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

SERVER_COMMANDS = ("dataservice dispatcher", "dataservice worker", "moto_server")
WAIT_FOR_S3 = "until (: > /dev/tcp/127.0.0.1/${AWS_ENDPOINT_URL##*:}) 2> /dev/null; do kill -0 $!; sleep 0.05; done"


def needs(*packages):
    is_missing = not all(map(importlib.util.find_spec, packages))
    return pytest.mark.skipif(is_missing, reason=f"needs {' and '.join(packages)}")


def blocks_of(page):
    """Each code block's language and text."""
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def texts_of(page, language):
    return [text for found, text in blocks_of(page) if found == language]


def as_bash(language, text):
    """What a reader does with one block."""
    if language == "python":
        named = re.match(r"# (\w+\.py)\n", text)
        if named:
            return f"cat > {named[1]} << 'END'\n{text}END"
        return f"cat > block.py << 'END'\n{text}END\npython -W error block.py"
    if language != "sh" or text.startswith("pip install"):
        return ""
    if not text.startswith(SERVER_COMMANDS):
        return text
    in_background = f"{text.strip()} >&2 &\nservers+=($!)"
    return f"{in_background}\n{WAIT_FOR_S3}" if text.startswith("moto_server") else in_background


def follow(blocks, folder, afterwards=""):
    """Returns what the blocks print, with the folder called /data as in the manual."""
    if not can_seal():
        pytest.skip("making namespaces needs root or user namespaces, util-linux and iproute2")
    script = "\n".join([*(as_bash(language, text) for language, text in blocks), afterwards])
    environment = offline_environment(folder) | {"PATH": PATH_WITH_COMMANDS}
    command = [*sealed(), "bash", "-eu", "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=170, cwd=folder, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.replace(str(folder), "/data")


def shown_by(page):
    return "".join(texts_of(page, "text"))


def test_the_tutorial_prints_what_it_shows(tmp_path):
    page = ROOT / "docs" / "tutorial.md"
    script = write_script(tmp_path, "\n".join(texts_of(page, "python")))
    assert run_python("-W", "error", script, cwd=tmp_path).stdout == shown_by(page)


@pytest.mark.parametrize("page", sorted(GUIDES.glob("*.md")), ids=lambda page: page.stem)
def test_a_guide_begins_by_installing_extras_that_exist(page):
    _, first_block = blocks_of(page)[0]
    command = re.match(r"pip install (?:PATH|'PATH\[([\w,-]+)\]') ", first_block)
    assert command
    project = (ROOT / "pyproject.toml").read_text("utf-8")
    extras = project.partition("[project.optional-dependencies]")[2].partition("\n[")[0]
    for extra in re.findall(r"[\w-]+", command[1] or ""):
        assert f"\n{extra} = [" in extras


def test_the_loss_spike_is_found_and_passed_as_the_guide_shows(tmp_path):
    page = GUIDES / "loss-spike.md"
    assert follow(blocks_of(page), tmp_path) == shown_by(page)


def test_the_bottleneck_guide_finds_the_slow_step(tmp_path):
    output = follow(blocks_of(GUIDES / "bottleneck.md"), tmp_path)
    costliest_steps = re.findall(r"^SHARE +SECONDS +STEP\n +\S+ +\S+ +(.*)", output, re.MULTILINE)
    assert costliest_steps == ["map(fetch)", "map(fetch, threads=auto)"]
    assert output.startswith("The step map(fetch) is the bottleneck")


@needs("moto", "s3fs")
def test_the_s3_guide_indexes_and_reads_a_bucket(tmp_path):
    page = GUIDES / "s3.md"
    output = follow(blocks_of(page), tmp_path)
    assert output.startswith(shown_by(page))
    assert "/data/scratch" in output


def test_the_shared_service_serves_a_job_and_shuts_down(tmp_path):
    each_server_ends_well = 'for server in "${servers[@]}"; do wait $server; echo ended; done'
    output = follow(blocks_of(GUIDES / "shared-service.md"), tmp_path, each_server_ends_well)
    assert output.startswith("5000 words\n127.0.0.1:5050: 0 jobs, 1 worker")
    assert re.search(r"^localhost:5051 +serving", output, re.MULTILINE)
    assert output.endswith("ended\nended\n")


def test_the_language_model_guide_packs_text(tmp_path):
    packing = texts_of(GUIDES / "language-model.md", "python")[-1]
    script = write_script(tmp_path, f"{packing}print(*sorted(next(iter(batches))))")
    assert run_python("-W", "error", script, cwd=tmp_path).stdout == "positions segment_ids tokens\n"


@needs("torch")
def test_the_language_model_trains_on_two_machines_with_the_guides_command(tmp_path):
    page = GUIDES / "language-model.md"
    sample_files, training, _ = texts_of(page, "python")
    _, variables, torchrun = texts_of(page, "sh")
    run_python(write_script(tmp_path, sample_files, "sample_files.py"), cwd=tmp_path)
    (tmp_path / "machines").mkdir()
    write_script(tmp_path, training, "train.py")
    run_offline(
        tmp_path / "machines",
        f"""
        import sys

        sys.path.insert(0, {str(ROOT / "tests")!r})
        from support.machines import Machines

        machines = Machines(2)
        launchers = []
        with open("output", "w") as output:
            for number in range(2):
                values = f"HEAD={{machines.addresses[0]}} MACHINES=2 MACHINE={{number}} GPUS=1"
                command = ["bash", "-eu", "-c", {variables!r} + values + "\\n" + {torchrun!r}]
                path = {{"PATH": {PATH_WITH_COMMANDS!r}}}
                launchers.append(machines.start(number, command, path, cwd="..", stdout=output))
        assert [launcher.wait() for launcher in launchers] == [0, 0]
        """,
    )
    output = (tmp_path / "machines" / "output").read_text()
    assert re.findall(r"^step (\d+): loss \d", output, re.MULTILINE) == ["10", "20"]

    import torch

    state = torch.load(tmp_path / "checkpoint.pt")["loader"]
    assert state["position"] == 2 * 20  # each rank took batches of its own
