"""Tells whether arrays or objects that share memory can all take their saved values."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from tensorquay.bundle.stored import Stored, Want
from tensorquay.trees import skeletons
from tensorquay.trees.description import GAP, Ref
from tensorquay.trees.kinds import Memory, Target
from tensorquay_core import dtypes
from tensorquay_fs.errors import InvalidArgumentError

Pair: TypeAlias = tuple[Target, Ref, str]
"""An array, its saved value and its name."""


def conflict(twin: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"it shares memory with {twin!r}, but their saved values differ")


def check(stored: Stored, saved: Any, twin_saved: Any, twin: str) -> None:
    """For one array or object that a tree holds twice."""
    if _differ(stored, twin_saved, saved):
        raise conflict(twin)


def _differ(stored: Stored, first: Any, second: Any) -> bool:
    """Compare two parts of a skeleton, in what they both have."""
    if first is second or first is GAP or second is GAP:
        return False
    if type(first) is Ref and type(second) is Ref:
        return first.key != second.key and _tensors_differ(stored, first.key, second.key)
    ours, theirs = skeletons.children_of(first), skeletons.children_of(second)
    if ours is None or theirs is None:
        return repr(first) != repr(second)
    others = dict(theirs)
    return any(_differ(stored, child, others.get(key, GAP)) for key, child in ours)


def _tensors_differ(stored: Stored, first: str, second: str) -> bool:
    a, b = stored.entries[first], stored.entries[second]
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return True
    ours, theirs = ({box: piece.crc for box, piece in entry.parts()} for entry in (a, b))
    if ours.keys() == theirs.keys() and None not in ours.values():
        return ours != theirs
    # No checksums, or of different slices. It is rare, so its imports wait until now.
    from tensorquay.conversion.comparing import largest_differences

    return largest_differences(stored, stored, {first: (first, second)})[first] != 0


class _View(NamedTuple):
    space: tuple[str, bool]
    start: int
    stop: int
    memory: Memory
    pair: Pair


def overwriting(stored: Stored, pairs: Collection[Pair]) -> Iterator[tuple[str, str]]:
    """Name views, such as a transpose or a slice, whose saved values differ where they overlap."""
    allocations = {target.allocation() for target, _, _ in pairs}
    if None not in allocations and len(allocations) == len(pairs):
        return
    for views in _interleaved(pairs):
        if _overlap(views) and (names := _rehearse(stored, views)):
            yield names


def _interleaved(pairs: Collection[Pair]) -> Iterator[list[_View]]:
    """Group the arrays whose ranges of addresses meet."""
    views = []
    for pair in pairs:
        if (memory := pair[0].memory()) and all(memory.shape):
            start, stop = memory.address, memory.address + memory.itemsize
            for size, stride in zip(memory.shape, memory.strides, strict=True):
                if stride < 0:
                    start += (size - 1) * stride
                else:
                    stop += (size - 1) * stride
            space = memory.device, pair[0].dtype is dtypes.string
            views.append(_View(space, start, stop, memory, pair))
    views.sort(key=lambda view: view[:2])
    first = reached = 0
    for at, view in enumerate(views):
        if view.start >= reached or view.space != views[first].space:
            yield views[first:at]
            first, reached = at, 0
        reached = max(reached, view.stop)
    yield views[first:]


def _cell_size(views: Sequence[_View]) -> int:
    """Return the largest integer size that every element starts and stops on."""
    steps = (
        (view.start - views[0].start, view.memory.itemsize, *view.memory.strides) for view in views
    )
    return math.gcd(8, *itertools.chain.from_iterable(steps))


def _mirror(views: Sequence[_View], cell: type | str) -> list[NDArray[Any]]:
    """Give arrays over new, zeroed memory that overlap as `views` do. A last axis holds cells."""
    unit, origin = _cell_size(views), views[0].start
    cells = np.zeros((max(view.stop for view in views) - origin) // unit, cell)
    return [
        as_strided(
            cells[(memory.address - origin) // unit :],
            (*memory.shape, memory.itemsize // unit),
            [stride // unit * cells.itemsize for stride in (*memory.strides, unit)],
        )
        for memory in (view.memory for view in views)
    ]


def _overlap(views: Sequence[_View]) -> bool:
    """Blocks of one matrix's columns interleave, and yet share nothing."""
    if any(math.prod(x.shape) * x.itemsize > stop - start for _, start, stop, x, _ in views):
        return True  # It overlaps itself, as an expanded tensor does.
    for taken in _mirror(views, bool) if len(views) > 1 else ():
        if taken.any():
            return True
        taken[...] = True
    return False


def _rehearse(stored: Stored, views: Sequence[_View]) -> tuple[str, str] | None:
    """Load into a stand-in for their memory. Name the first two that disagree."""
    is_text = views[0].pair[0].dtype is dtypes.string
    cell = object if is_text else f"u{_cell_size(views)}"
    stored.check([view.pair[1].key for view in views])
    writers, contents = _mirror(views, np.min_scalar_type(len(views)).name), _mirror(views, cell)
    for number, (view, writer, held) in enumerate(zip(views, writers, contents, strict=True), 1):
        target, ref, name = view.pair
        values = np.empty(view.memory.shape, target.dtype.numpy)
        stored.fill([Want(ref.key, values, view.memory.box)])
        for flip in view.memory.flips:
            flip(values, out=values)
        cells = values[..., None] if is_text else values[..., None].view(cell)
        if (twins := writer[(writer > 0) & (held != cells)]).size:
            return name, views[twins[0] - 1].pair[2]
        writer[...], held[...] = number, cells
        if (held != cells).any():
            return name, name
    return None
