"""Transforms that decide at random which other transforms run."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np

from dataservice.errors import InvalidArgument
from dataservice.image import other_steps, ranges
from dataservice.image.batch_mixing import BatchMixer, batch_and_generator
from dataservice.image.compose import Chooser, Compose, Step


class _ListChooser(Chooser):
    """Runs the transforms that a subclass chooses, on an image or, if they are MixUp and CutMix, on a batch."""

    def __init__(self, transforms: Iterable[Step]) -> None:
        name = type(self).__name__
        if not isinstance(transforms, Iterable):
            raise TypeError(f"{name} takes a list of transforms, as in {name}([{type(transforms).__name__}(...)])")
        self.transforms = Compose(transforms).transforms  # which checks them
        if not self.transforms:
            raise InvalidArgument(f"{name} needs at least one transform")

    def __call__(self, *inputs: Any, rng: np.random.Generator | None = None) -> Any:
        """Takes what `Compose` takes. With MixUp or CutMix among the transforms, it takes what they take."""
        if not _mixes_batches(self):
            other_steps.refuse_torchvision_as_caller()
            given: list[Any] = [*inputs] if rng is None else [*inputs, rng]
            return Compose([self])(*given)
        batch, rng = batch_and_generator(inputs, rng)
        for transform in cast(list[Callable[..., Any]], self._choose(rng)):
            batch = transform(batch, rng) if _mixes_batches(transform) else transform(batch)
        return batch

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({arguments})"


def _mixes_batches(transform: object) -> bool:
    if isinstance(transform, _ListChooser):
        return any(map(_mixes_batches, transform.transforms))
    return isinstance(transform, BatchMixer)


class RandomApply(_ListChooser):
    """Runs either all of some transforms, or none.

    Examples:
        >>> sometimes = image.RandomApply([image.RandomInvert(p=1)], p=0.5)
        >>> rng = np.random.default_rng(0)
        >>> [sometimes(np.uint8([[0]]), rng).item() for _ in range(4)]
        [0, 255, 255, 0]

    Args:
        transforms: Transforms, or functions of one image.
        p: The probability that they run.
    """

    def __init__(self, transforms: Iterable[Step], p: float = 0.5) -> None:
        super().__init__(transforms)
        self.p = ranges.probability(p)

    def _choose(self, rng: np.random.Generator) -> list[Step]:
        return self.transforms if rng.random() < self.p else []


class RandomChoice(_ListChooser):
    """Runs one of some transforms.

    Examples:
        >>> either = image.RandomChoice([image.CenterCrop(32), image.CenterCrop(64)], p=[3, 1])
        >>> either("cat.jpg", np.random.default_rng(0)).shape
        (32, 32, 3)

    Args:
        transforms: Transforms, or functions of one image. Or MixUp and CutMix, for a batch.
        p: A weight for each transform. By default all are equally likely.
    """

    def __init__(self, transforms: Iterable[Step], p: Sequence[float] | None = None) -> None:
        super().__init__(transforms)
        weights = [1.0] * len(self.transforms) if p is None else [ranges.number_within("p", one, 0) for one in p]
        if len(weights) != len(self.transforms) or not any(weights):
            raise InvalidArgument(f"p needs a weight for each of the {len(self.transforms)} transforms, and not all 0")
        self.p = [weight / sum(weights) for weight in weights]

    def _choose(self, rng: np.random.Generator) -> list[Step]:
        return [self.transforms[rng.choice(len(self.p), p=self.p)]]


class RandomOrder(_ListChooser):
    """Runs all of some transforms, in a random order.

    Examples:
        >>> both = image.RandomOrder([image.RandomRotation(10), image.GaussianBlur(5)])
        >>> both("cat.jpg").shape
        (375, 500, 3)

    Args:
        transforms: Transforms, or functions of one image.
    """

    def _choose(self, rng: np.random.Generator) -> list[Step]:
        return [self.transforms[index] for index in rng.permutation(len(self.transforms))]
