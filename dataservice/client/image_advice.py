"""Says how a costly step that works on images could be faster, from what its code names. None of that code is run."""

import types
import weakref
from typing import Any

from dataservice.dataset.plan.code_walk import CodeWalk, attributes_of, facts_of
from dataservice.dataset.steps.step import Step

_MANUAL = "(docs/formats/images.md)"
_TORCHVISION_CONTAINERS = ("Compose", "Lambda")  # these may hold anything, such as functions on audio

_known: weakref.WeakKeyDictionary[Step, str | None] = weakref.WeakKeyDictionary()


def image_advice(step: Step) -> str | None:
    """Returns the rest of a sentence that begins with the step's label, or None if there is nothing to say."""
    if step not in _known:
        _known[step] = _advice(step) if step.code is not None else None
    return _known[step]


def _advice(step: Step) -> str | None:
    if _class_name(step.code) == "dataservice.sources.image_folder.Images":
        if not step.code.decodes:
            return None
        return f"decodes whole images. With decode=False, dataservice.image decodes only the crop {_MANUAL}"

    walk = CodeWalk({"": step.code})
    uses_dataservice_image = _uses_dataservice_image(walk)
    if not uses_dataservice_image and any(map(_is_torchvision_transform, walk.objects)):
        return f"uses torchvision's transforms. dataservice.image has faster ones of the same names {_MANUAL}"
    if uses_dataservice_image and any(map(_is_folder_with_default_loader, walk.objects)):
        return "has Pillow decode whole images. With ImageFolder(..., loader=str), only the crop is decoded"
    if _uses_pillow(walk):
        return f"uses Pillow. dataservice.image is faster, if it is given each file's path or bytes {_MANUAL}"
    if uses_dataservice_image and _lacks_fast_jpeg_path():
        return (
            "decodes whole JPEG images, since dataservice.image cannot call the libjpeg-turbo of this build of Pillow. "
            "With Pillow's wheel from PyPI, it would decode only the crop"
        )
    return None


def _class_name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def _uses_dataservice_image(walk: CodeWalk) -> bool:
    return any(name.startswith("dataservice.image") for name in walk.library_modules)


def _is_torchvision_transform(value: Any) -> bool:
    name = _class_name(value)
    return name.startswith("torchvision.transforms.") and not name.endswith(_TORCHVISION_CONTAINERS)


def _is_folder_with_default_loader(value: Any) -> bool:
    loader = attributes_of(value).get("loader")
    return type(loader) is types.FunctionType and loader.__module__ == "torchvision.datasets.folder"


def _is_decoding_image_column(value: Any) -> bool:
    """Hugging Face's datasets decode such a column with Pillow."""
    return _class_name(value) == "datasets.features.image.Image" and attributes_of(value).get("decode") is True


def _uses_pillow(walk: CodeWalk) -> bool:
    if "PIL" in walk.libraries or any(_imports_pillow(function) for function in walk.functions):
        return True
    return any(_is_folder_with_default_loader(value) or _is_decoding_image_column(value) for value in walk.objects)


def _imports_pillow(function: types.FunctionType) -> bool:
    """An import within a function may not have run in this process."""
    return any(name.partition(".")[0] == "PIL" for name, _ in facts_of(function.__code__).imports)


def _lacks_fast_jpeg_path() -> bool:
    from dataservice.sources import jpeg_file

    try:
        return not jpeg_file.decodes_regions()
    except ImportError:  # without Pillow, the step decodes nothing
        return False
