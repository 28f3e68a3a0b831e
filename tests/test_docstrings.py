"""Every public name explains itself, and its examples run.

An example is a doctest. It runs in a new folder, and finds `ds`, `np`, `Dataset`, `audio`, `image` and `video`
imported. That folder has the sample files of `support.example_files` which the example names. An example that imports a
missing package is skipped. Its changes to the environment are undone, and those of `devices` run on a stand-in for four
GPUs.
"""

import doctest
import importlib
import inspect
import io
import os
import re
from unittest import mock

import numpy as np
import pytest
from support import example_files, nvml

import dataservice as ds
from dataservice import audio, image, video

PACKAGES = ["audio", "cluster", "coordination", "devices", "errors", "image", "video"]
MODULES = ["dataservice", *(f"dataservice.{name}" for name in PACKAGES)]
NEED_FRAMEWORKS = ["dataservice.integrations.huggingface", "dataservice.integrations.lightning"]
MADE_BY_FUNCTIONS = {"Dataset", "Loader"}
CALLED_BY_FRAMEWORKS = re.compile(r"integrations\..*\.(on_\w+|get_resumed_dataloader)")
"""Hooks that no user calls, and whose arguments the framework documents. They need only a summary."""
SUMMARY = "a summary of one line"
GLOBALS = {"ds": ds, "np": np, "Dataset": ds.Dataset, "audio": audio, "image": image, "video": video}


def is_ours(value):
    module = getattr(value, "__module__", None) or ""
    return module.startswith("dataservice.") and not module.startswith("dataservice._protos")


def members_of(public_class):
    for owner in filter(is_ours, public_class.__mro__):
        for name in vars(owner):
            member = inspect.getattr_static(public_class, name)
            member = getattr(member, "__func__", member)
            if not name.startswith("_") and (inspect.isfunction(member) or isinstance(member, property)):
                yield name, member


def public_names():
    """Each public class, function, method and property once, by name. Those of a missing framework are left out."""
    found = {}
    for module_name in MODULES + NEED_FRAMEWORKS:
        try:
            module = importlib.import_module(module_name)
        except ImportError:
            assert module_name in NEED_FRAMEWORKS
            continue
        for name in module.__all__:
            try:
                value = getattr(module, name)
            except ImportError:
                assert name == "DataLoader"
                continue
            if is_ours(value) and (inspect.isclass(value) or inspect.isfunction(value)):
                found.setdefault(value, f"{module_name}.{name}")
                for member_name, member in members_of(value) if inspect.isclass(value) else ():
                    found.setdefault(member, f"{module_name}.{name}.{member_name}")
    return {name.removeprefix("dataservice."): value for value, name in found.items()}


PUBLIC = public_names()


def section(text, title):
    found = re.search(rf"^{title}:\n((?: {{4}}.*\n?|\n)+)", text, re.MULTILINE)
    return found[1] if found else ""


def parameters_of(value):
    if inspect.isclass(value):
        value = None if value.__name__ in MADE_BY_FUNCTIONS or not is_ours(value.__init__) else value.__init__
    if not inspect.isfunction(value):
        return set()
    return set(inspect.signature(value).parameters) - {"self", "cls"}


def returns_something(value):
    return inspect.isfunction(value) and value.__annotations__.get("return") not in (None, "None")


def gaps_of(value):
    text = inspect.getdoc(value) or ""
    described = section(text, "Args")
    if inspect.isclass(value):
        described += section(text, "Attributes")
    gaps = sorted(parameters_of(value) - set(re.findall(r"^ {4}\*{0,2}(\w+):", described, re.MULTILINE)))
    if not text.partition("\n")[0].endswith("."):
        gaps.append(SUMMARY)
    if returns_something(value) and not section(text, "(?:Returns|Yields)"):
        gaps.append("Returns")
    needs_example = not isinstance(value, property) and not (inspect.isclass(value) and issubclass(value, Exception))
    if needs_example and ">>>" not in section(text, "Examples"):
        gaps.append("Examples")
    return gaps


def gaps_by_name():
    for name, value in PUBLIC.items():
        gaps = gaps_of(value)
        if CALLED_BY_FRAMEWORKS.fullmatch(name):
            gaps = [gap for gap in gaps if gap == SUMMARY]
        if gaps:
            yield name, gaps


def test_a_bare_docstring_is_found_wanting():
    def scale(values, *, factor) -> list:
        """Scales the values.

        Args:
            values: The numbers.
        """

    assert gaps_of(scale) == ["factor", "Returns", "Examples"]


@pytest.mark.again_with_frameworks
def test_every_public_name_has_a_summary_an_example_its_arguments_and_its_result():
    assert {"Dataset.map", "Loader.state_dict", "image.Resize"} <= set(PUBLIC)
    assert dict(gaps_by_name()) == {}


@pytest.fixture
def environment():
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def four_gpus(tmp_path_factory):
    with nvml.stand_in(tmp_path_factory) as host:
        host.has(*[nvml.Card()] * 4)
        yield


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if ">>>" in (value.__doc__ or "")])
def test_the_example_runs(name, environment, tmp_path, monkeypatch, request):
    if name.startswith("devices."):
        request.getfixturevalue("four_gpus")
    text = inspect.getdoc(PUBLIC[name])
    for package in re.findall(r">>> (?:import|from) (\w+)", text):
        pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    example_files.write_those_named(text, tmp_path)
    example = doctest.DocTestParser().get_doctest(text, dict(GLOBALS), name, None, None)
    report = io.StringIO()
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    failed, attempted = runner.run(example, out=report.write)
    assert not failed, report.getvalue()
    assert attempted
