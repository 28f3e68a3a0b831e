"""Runs transforms one after another."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataservice.image.inputs import ImageInput, as_array
from dataservice.image.transform import Transform, generator


class Compose:
    """Runs transforms, and any functions of one image, in order."""

    def __init__(self, transforms: Iterable[Transform | Callable[[Any], Any]]) -> None:
        self.transforms = list(transforms)

    def __call__(self, data_or_array: ImageInput, rng: np.random.Generator | None = None) -> Any:
        return self.apply_to_clip([as_array(data_or_array)], rng)[0]

    def apply_to_clip(self, frames: Iterable[NDArray[Any]], rng: np.random.Generator | None = None) -> NDArray[Any]:
        """Transforms frames of one size with the same random choices, and returns them stacked."""
        rng = generator(rng)
        images = list(frames)
        for step in self.transforms:
            if isinstance(step, Transform):
                height, width = images[0].shape[:2]
                drawn = step.draw(rng, height, width)
                images = [step.apply(image, drawn) for image in images]
            else:
                images = [step(image) for image in images]
        return np.stack(images)
