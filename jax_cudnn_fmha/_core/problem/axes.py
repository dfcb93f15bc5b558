"""Names the axes of arrays, so that vmap, sharding, padding and slicing treat all by one rule.

A group is a pytree of arrays whose `axes()` spells the axes of each, a letter for an axis:

  a letter of `Sizes`   that axis; the first letter stands for all batch dimensions
  "r", "c"              the rows and columns of a block mask: queries and keys, 64 to an entry
  "j"                   the groups of a selection, each of which serves an equal part of the heads
  a capital             the same axis, but it may have size 1 and broadcast
  "."                   an axis that is never split or padded
  "g"                   the dropout seeds, each of which serves an equal part of the batch

A field may be a group in turn. Every device holds the whole of an array that has no axes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar


class Sizes(NamedTuple):
    """The extent of each axis of an attention problem."""

    b: int  # the last batch dimension
    t: int  # queries
    s: int  # keys
    n: int  # query heads
    k: int  # key/value heads
    d: int  # head size of query and key
    e: int  # head size of value


class Group(Protocol):
    def axes(self) -> dict[str, str]: ...


Arrays = TypeVar("Arrays", bound=Group)


def map_arrays(function: Callable[..., Any], group: Arrays, *others: Any) -> Arrays:
    """Applies `function(array, axes, *matching fields of others)` to each array that has axes."""
    axes = group.axes()

    def mapped(name: str, field: Any) -> Any:
        matching = (getattr(other, name) for other in others)
        if field is None or name not in axes:
            return map_arrays(function, field, *matching) if hasattr(field, "axes") else field
        if isinstance(field, dict):
            return {key: function(array, axes[name]) for key, array in field.items()}
        return function(field, axes[name], *matching)

    fields = group._asdict() if hasattr(group, "_asdict") else vars(group)
    return type(group)(**{name: mapped(name, field) for name, field in fields.items()})
