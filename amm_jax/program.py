"""A function of one batch, which the runtime maps over any number of records."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from jaxtyping import Array, PyTree


class Program(NamedTuple):
    """`function(*static, shared, *batch)` gives named arrays, with a row for each record."""

    name: str  # stands for `function` and `static` in cache keys, so it must tell them apart
    function: Callable[..., dict[str, Array]]
    static: tuple[Hashable, ...] = ()
    slow: bool = False  # whether one batch is work enough for one call
    from_user: bool = False  # if so, the code that it lowers to joins the cache key


# (program, shared, columns) -> the program's arrays for all the columns' rows
Over = Callable[[Program, PyTree, Sequence[Any]], dict[str, Any]]
