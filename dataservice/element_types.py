"""The type variables that stand for an element of a Dataset or a Loader."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    # `typing.TypeVar` has a default only from Python 3.13 on. Type checkers bring their own typing_extensions.
    from typing_extensions import TypeVar

    T = TypeVar("T", covariant=True, default=Any)
    """The element. A plain `Dataset` or `Loader` in an annotation has elements of type `Any`."""
    Collated = TypeVar("Collated", default=Any)
    """What `collate` returns. A batch that is made without `collate` has the type `Any`."""
else:
    from typing import TypeVar

    T = TypeVar("T", covariant=True)
    Collated = TypeVar("Collated")
