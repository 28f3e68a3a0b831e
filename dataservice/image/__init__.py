"""Decodes and transforms images, with torchvision's names and Pillow's pixels. See docs/images.md."""

from dataservice.image.affine import RandomAffine, RandomRotation
from dataservice.image.auto_augment import RandAugment, TrivialAugmentWide
from dataservice.image.batch_mixing import CutMix, MixUp
from dataservice.image.blur import GaussianBlur
from dataservice.image.choosing import RandomApply, RandomChoice, RandomOrder
from dataservice.image.color import (
    ColorJitter,
    Grayscale,
    RandomAdjustSharpness,
    RandomAutocontrast,
    RandomEqualize,
    RandomGrayscale,
    RandomInvert,
    RandomPosterize,
    RandomSolarize,
)
from dataservice.image.compose import Compose
from dataservice.image.erasing import RandomErasing
from dataservice.image.interpolation import InterpolationMode
from dataservice.image.transform import Transform

__all__ = [
    "ColorJitter",
    "Compose",
    "CutMix",
    "GaussianBlur",
    "Grayscale",
    "InterpolationMode",
    "MixUp",
    "RandAugment",
    "RandomAdjustSharpness",
    "RandomAffine",
    "RandomApply",
    "RandomAutocontrast",
    "RandomChoice",
    "RandomEqualize",
    "RandomErasing",
    "RandomGrayscale",
    "RandomInvert",
    "RandomOrder",
    "RandomPosterize",
    "RandomRotation",
    "RandomSolarize",
    "Transform",
    "TrivialAugmentWide",
]
