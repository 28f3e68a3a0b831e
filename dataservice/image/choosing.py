"""Transforms that decide at random which other transforms run."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dataservice import arguments
from dataservice.errors import InvalidArgument
from dataservice.image import ranges
from dataservice.image.batch_mixing import BatchMixer, batch_and_generator
from dataservice.image.compose import Compose
from dataservice.image.transform import Transform


class Choice(NamedTuple):
    """The chosen transforms draw from a seed, since each may change the size for which the next one draws."""

    indices: tuple[int, ...]
    seed: int


class _Chooser(Transform):
    """Runs the transforms that a subclass chooses, on an image or, if they are MixUp and CutMix, on a batch."""

    def __init__(self, transforms: Iterable[Callable[..., Any]]) -> None:
        name = type(self).__name__
        if not isinstance(transforms, Iterable):
            raise TypeError(f"{name} takes a list of transforms, as in {name}([{type(transforms).__name__}(...)])")
        self.transforms = list(transforms)
        if not self.transforms:
            raise InvalidArgument(f"{name} needs at least one transform")
        for transform in self.transforms:
            arguments.function(f"each transform of {name}", transform)
        self._mixes_batches = any(map(_mixes_batches, self.transforms))
        self._steps = [] if self._mixes_batches else [Compose([transform]) for transform in self.transforms]

    def _choose(self, rng: np.random.Generator) -> Iterable[int]:
        raise NotImplementedError

    def draw(self, rng: np.random.Generator, height: int, width: int) -> Choice:
        return Choice(tuple(self._choose(rng)), seed=int(rng.integers(2**63)))

    def apply(self, image: NDArray[Any], drawn: Choice) -> NDArray[Any]:
        if self._mixes_batches:
            raise InvalidArgument("MixUp and CutMix work on a batch. Call them after batch(), and not in a Compose")
        if drawn.indices:
            rng = np.random.default_rng(drawn.seed)
            for index in drawn.indices:
                image = self._steps[index](image, rng)
        return image

    def __call__(self, *inputs: Any, rng: np.random.Generator | None = None) -> Any:
        """Transforms one image. With MixUp or CutMix among the transforms, it takes what they take."""
        if not self._mixes_batches:
            return super().__call__(*inputs) if rng is None else super().__call__(*inputs, rng=rng)  # type: ignore[misc]
        batch, rng = batch_and_generator(inputs, rng)
        for index in self._choose(rng):
            transform = self.transforms[index]
            batch = transform(batch, rng) if _mixes_batches(transform) else transform(batch)
        return batch


def _mixes_batches(transform: object) -> bool:
    return isinstance(transform, BatchMixer) or (isinstance(transform, _Chooser) and transform._mixes_batches)


class RandomApply(_Chooser):
    """Runs either all of some transforms, or none.

    Example:
        >>> jitter = image.RandomApply([image.ColorJitter(0.8, 0.8, 0.8, 0.2)], p=0.8)

    Args:
        transforms: Transforms, or functions of one image.
        p: The probability that they run.
    """

    def __init__(self, transforms: Iterable[Callable[..., Any]], p: float = 0.5) -> None:
        super().__init__(transforms)
        self.p = ranges.probability(p)

    def _choose(self, rng: np.random.Generator) -> Iterable[int]:
        return range(len(self.transforms)) if rng.random() < self.p else ()


class RandomChoice(_Chooser):
    """Runs one of some transforms.

    Example:
        >>> mix = image.RandomChoice([image.MixUp(num_classes=10), image.CutMix(num_classes=10)])

    Args:
        transforms: Transforms, or functions of one image. Or MixUp and CutMix, for a batch.
        p: A weight for each transform. By default all are equally likely.
    """

    def __init__(self, transforms: Iterable[Callable[..., Any]], p: Sequence[float] | None = None) -> None:
        super().__init__(transforms)
        weights = [1.0] * len(self.transforms) if p is None else [ranges.number_within("p", one, 0) for one in p]
        if len(weights) != len(self.transforms) or not any(weights):
            raise InvalidArgument(f"p needs a weight for each of the {len(self.transforms)} transforms, and not all 0")
        self.p = [weight / sum(weights) for weight in weights]

    def _choose(self, rng: np.random.Generator) -> Iterable[int]:
        return [int(rng.choice(len(self.p), p=self.p))]


class RandomOrder(_Chooser):
    """Runs all of some transforms, in a random order.

    Example:
        >>> both = image.RandomOrder([image.RandomRotation(10), image.GaussianBlur(5)])

    Args:
        transforms: Transforms, or functions of one image.
    """

    def _choose(self, rng: np.random.Generator) -> Iterable[int]:
        return map(int, rng.permutation(len(self.transforms)))
