"""Decodes and transforms images, with torchvision's names and Pillow's pixels. See docs/images.md."""

from dataservice.image.compose import Compose
from dataservice.image.transform import Transform

__all__ = [
    "Compose",
    "Transform",
]
