"""The real frameworks. Importing them is the main cost, so each has one program that checks many things."""

import importlib.util
import shutil
from pathlib import Path

import pytest
from support.isolation import run_offline
from support.torchrun import torchrun

PROGRAMS = Path(__file__).parent / "programs"


def needs(*modules):
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


@pytest.fixture
def run(tmp_path):
    shutil.copy(PROGRAMS / "older_torch.py", tmp_path)
    return lambda name: run_offline(tmp_path, (PROGRAMS / f"{name}.py").read_text())


@needs("lightning")
def test_lightning_resumes_with_the_same_batches(run):
    run("lightning_trainer")


@needs("transformers", "accelerate")
def test_the_hugging_face_trainer_and_accelerate_resume_with_the_same_batches(run):
    run("huggingface_trainers")


@needs("lightning")
def test_lightning_divides_a_data_loader_among_ranks_as_it_does_pytorchs(tmp_path):
    run_offline(tmp_path, torchrun(PROGRAMS / "lightning_ranks.py"))


@needs("transformers", "accelerate")
def test_accelerate_and_the_trainer_divide_a_data_loader_among_ranks_as_they_do_pytorchs(tmp_path):
    run_offline(tmp_path, torchrun(PROGRAMS / "accelerate_ranks.py"))


@needs("torch")
def test_under_torchrun_ranks_share_a_pool_take_equal_steps_and_one_may_evaluate_alone(tmp_path):
    run_offline(tmp_path, torchrun(PROGRAMS / "torchrun_ranks.py"))


@needs("torch", "datasets", "webdataset")
def test_iterables_that_know_of_ranks_are_neither_duplicated_nor_sharded_twice(run):
    run("torch_iterables")


@needs("jax")
def test_jax_wraps_the_buffers_on_any_device_and_orbax_keeps_the_state(run):
    run("jax_arrays")


@needs("jax")
def test_the_processes_of_jax_find_their_ranks(run):
    run("jax_processes")


@needs("ipykernel", "jupyter_client")
def test_a_notebook_survives_an_interrupt_and_picks_up_an_edited_module(run):
    run("jupyter_kernel")
