"""The verdict of `stats()` names a faster way for a costly step that works on images."""

import types

import pytest
from PIL import Image

from dataservice import Dataset, image
from dataservice._protos import dispatcher_pb2 as pb
from dataservice.client.stats import Stats
from dataservice.dataset.dataset import plan_of
from dataservice.sources import jpeg_file

CROP = image.Compose([image.RandomResizedCrop(8)])


def verdict(dataset, busy=None, waited=9):
    """By default all executors are busy with step 1."""
    busy = busy or {1: 80}
    usage = pb.Usage(waited_seconds=waited, running_seconds=11, elements=99)
    work = pb.JobOverview(workers=4, executors=8, step_seconds=busy, worker_seconds=sum(busy.values()))
    return Stats(plan_of(dataset), usage, 1.0, work, False).as_dict()["verdict"]


def mapped(function):
    return Dataset.range(9).map(function)


def opens(path):
    return Image.open(path)


def imports_on_use(path):
    import PIL.ImageMorph

    return PIL.ImageMorph


class Photos:
    def __call__(self, path):
        return CROP(opens(path))


def library_object(module, name, **attributes):
    """Stands for an object of a library that the tests do not install."""
    return type(name, (types.SimpleNamespace,), {"__module__": module})(**attributes)


def holding(*objects):
    return lambda element: objects


@pytest.mark.parametrize("function", [opens, imports_on_use, Photos(), Image.open])
def test_a_pillow_step_is_pointed_to_dataservice_image(function):
    assert "uses Pillow. dataservice.image is faster" in verdict(mapped(function))


def test_there_is_no_advice_where_it_would_not_help():
    assert "image" not in verdict(mapped(abs))
    assert "image" not in verdict(mapped(CROP.__call__))
    assert "image" not in verdict(mapped(opens), waited=1.1)
    assert "image" not in verdict(mapped(opens).map(abs), {1: 8, 2: 72})


def test_a_step_that_does_not_dominate_gets_advice_too():
    text = verdict(mapped(opens).map(abs), {0: 10, 1: 30, 2: 40})
    assert text.startswith("There are too few workers")
    assert "map(opens) uses Pillow" in text


def test_an_image_folder_is_told_to_leave_decoding_to_the_transform(tmp_path):
    (tmp_path / "cats").mkdir()
    Image.new("RGB", (9, 9)).save(tmp_path / "cats" / "0.jpg")
    assert "With decode=False" in verdict(Dataset.from_image_folder(tmp_path), {0: 80})
    assert "decode=False" not in verdict(Dataset.from_image_folder(tmp_path, decode=False), {0: 80})


def test_torchvision_users_are_told_what_to_change():
    default_loader = types.FunctionType((lambda: None).__code__, {"__name__": "torchvision.datasets.folder"})
    folder = library_object("torchvision.datasets.folder", "ImageFolder", loader=default_loader)
    their_crop = library_object("torchvision.transforms.transforms", "RandomResizedCrop")
    assert "faster ones of the same names" in verdict(mapped(holding(folder, their_crop)))
    assert "loader=str" in verdict(mapped(holding(folder, CROP)))


def test_a_hugging_face_column_counts_only_if_it_decodes():
    datasets = pytest.importorskip("datasets")
    for decode in (True, False):
        table = datasets.Dataset.from_dict({"photo": ["0.jpg"]}).cast_column("photo", datasets.Image(decode=decode))
        assert ("uses Pillow" in verdict(Dataset.from_sequence(table), {0: 80})) == decode


@pytest.mark.parametrize("function", [CROP, lambda data: image.decode(data)])
def test_a_missing_fast_path_is_named_with_its_remedy(function, monkeypatch):
    monkeypatch.setattr(jpeg_file, "decodes_regions", lambda: False)
    assert "With Pillow's wheel from PyPI" in verdict(mapped(function))
