"""Decodes and transforms images, with torchvision's names, arguments and distributions, and with Pillow's pixels.

Call a transform as `transform(data_or_array, rng=None)`. It takes a file's bytes or path, a Pillow image, or an array
of (height, width, channels). It returns a new NumPy array, which is uint8 of (height, width, 3) unless the transform
says otherwise. Random choices come from `rng`, or else follow Python's `random`.

The transforms need no torch, release the GIL, and work in any loader. Install the extra `images`, which is Pillow.
docs/formats/images.md says exactly which pixels they give.
"""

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
from dataservice.image.conversions import (
    ConvertImageDtype,
    Identity,
    Lambda,
    PILToTensor,
    ToDtype,
    ToImage,
    ToPILImage,
    ToPureTensor,
)
from dataservice.image.decoding import decode
from dataservice.image.erasing import RandomErasing
from dataservice.image.geometry import (
    CenterCrop,
    Pad,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
)
from dataservice.image.interpolation import InterpolationMode
from dataservice.image.transform import Transform
from dataservice.image.values import ChannelsFirst, Normalize, ToTensor

__all__ = [
    "CenterCrop",
    "ChannelsFirst",
    "ColorJitter",
    "Compose",
    "ConvertImageDtype",
    "CutMix",
    "GaussianBlur",
    "Grayscale",
    "Identity",
    "InterpolationMode",
    "Lambda",
    "MixUp",
    "Normalize",
    "PILToTensor",
    "Pad",
    "RandAugment",
    "RandomAdjustSharpness",
    "RandomAffine",
    "RandomApply",
    "RandomAutocontrast",
    "RandomChoice",
    "RandomCrop",
    "RandomEqualize",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomInvert",
    "RandomOrder",
    "RandomPosterize",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomSolarize",
    "RandomVerticalFlip",
    "Resize",
    "ToDtype",
    "ToImage",
    "ToPILImage",
    "ToPureTensor",
    "ToTensor",
    "Transform",
    "TrivialAugmentWide",
    "decode",
]
