"""A position that also says which elements it stands for, and whether those are excluded.

The steps after a lost count hand on a position with each element. A stage that needs to follow single records gives
them tags for positions. Most steps notice nothing, since a tag is an int. A step that groups elements joins their tags.
"""

import operator
from collections.abc import Sequence
from typing import cast


class Tag(int):
    members: Sequence[int]
    """The positions of the stage's head that the element was made from."""
    exclusion: int
    """The number of the `exclude` call that removes the element, counted from 1. 0 if it stays."""

    def __new__(cls, position: int, members: Sequence[int], exclusion: int = 0) -> "Tag":
        tag = super().__new__(cls, position)
        tag.members = members
        tag.exclusion = exclusion
        return tag


def join_tags(positions: Sequence[int]) -> tuple[Tag, list[bool]]:
    """The tag of a group, and for each member whether it stays in the group.

    A group of only excluded members keeps them all, and is itself excluded.
    """
    tags = cast(Sequence[Tag], positions)
    stays = [not tag.exclusion for tag in tags]
    exclusion = 0
    if not any(stays):
        exclusion = max(map(operator.attrgetter("exclusion"), tags))
        stays = [True] * len(tags)
    members = [member for tag, is_kept in zip(tags, stays, strict=True) if is_kept for member in tag.members]
    return Tag(tags[0], members, exclusion), stays
