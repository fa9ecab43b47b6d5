"""The kinds of node that a tree has, as saves, loads and the frameworks' adapters see them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorquay.bundle.boxes import Box, Shape
from tensorquay.bundle.index import Entry
from tensorquay.bundle.sources import Source
from tensorquay.bundle.stored import Want, allocate
from tensorquay.trees.description import Ref
from tensorquay_core import dtypes
from tensorquay_core.dtypes import DType

if TYPE_CHECKING:
    from tensorquay.trees.surroundings import SavedOptimizer, Surroundings


class Branch(NamedTuple):
    """A container, opened."""

    tag: Literal["dict", "list", "tuple"]
    """What it comes back as without `into`."""
    children: Mapping[Any, Any]
    update: Callable[[dict[Any, Any]], Any]
    """Takes the children that a load replaced. Returns the container, or a changed copy."""
    built: bool = True
    """False for a layer that has yet to create its variables."""
    role: int = 0
    """What its children gain in a load."""
    takes: Callable[[Any], bool] | None = None
    """Tells whether it takes a saved item for which it has no child now.

    It is asked only inside an object's `state_dict`."""


class Memory(NamedTuple):
    """Where the elements of an array lie, in bytes."""

    device: str
    address: int
    shape: Shape
    strides: tuple[int, ...]
    itemsize: int
    box: Box | None = None
    """The part of the tensor that it holds, if not all."""
    flips: Sequence[np.ufunc] = ()
    """What turns its values into those in memory, for a lazy conjugate or negation."""


class Target(ABC):
    """An array in the tree that is loaded into. Making one changes nothing."""

    __slots__ = ("dtype", "shape")
    dtype: DType
    shape: Shape

    @abstractmethod
    def wants(self, ref: Ref) -> Sequence[Want]:
        """Say which parts of the stored tensor go where."""

    @abstractmethod
    def finish(self) -> Any:
        """Return what takes the array's place, once all that it wanted has arrived."""

    def identity(self) -> Hashable:
        """Equal for targets that are filled in place and share their memory."""
        return id(self)

    def allocation(self) -> int | None:
        """Differs only for targets that cannot overlap. `None` if it takes `memory` to tell."""
        return id(self)

    def memory(self) -> Memory | None:
        """Say what it fills in place, if another array can be a view of that."""
        return None


class Scattered(NamedTuple):
    """An array of which this process holds only these parts, if any."""

    shape: Shape
    parts: Sequence[tuple[Box, Source]]


class Link(NamedTuple):
    """A slot that the object graph ties to a variable, rather than to a path in its optimizer."""

    variable: Any
    name: str
    slot: Any


class Container(NamedTuple):
    open: Callable[[Any], Branch]
    shared: bool = False
    """Whether it is one object of the graph, however many paths lead to it. Loads in place."""


class Optimizer(NamedTuple):
    """A container whose state belongs to other objects, and may not exist before a first step."""

    open: Callable[[Any, "Surroundings", "SavedOptimizer | None"], Branch]
    """The last argument is `None` in a save. Slots among the children are marked with `Slots`."""
    shared: bool = False
    links: Callable[[Any, list[Any]], Sequence[Link]] = lambda *_: ()
    """Gives all its linked slots. It is told the tree's variables, which it may not refer to."""
    build: Callable[[Any, list[Any]], None] | None = None
    """Creates the linked slots of these variables."""


class Wrapper(NamedTuple):
    """Holds one tree, which takes its place and its name."""

    inner: Callable[[Any], Any]
    replace: Callable[[Any, Any], None]
    role: int = 0


class Array(NamedTuple):
    source: Callable[[Any], Source | Scattered]
    target: Callable[[Any], Target]
    form: Callable[[Any], str] = lambda _: ""
    """How it comes back without `into`; see `description`."""
    shared: bool = False
    immutable: bool = False
    """Whether a load puts another object in its place."""


class Converted(NamedTuple):
    """Stored as something plainer, and loaded from all that was saved for it."""

    plain: Callable[[Any], Any]
    revive: Callable[[Any, Any], Any]
    """Takes the old object and the plain form. Returns what takes the old one's place."""
    collection: bool = False
    """If so it is stored as a list and refilled in place. If not, as one Python value."""


class Value:
    """Kept in the description."""


Kind: TypeAlias = Container | Optimizer | Wrapper | Array | Converted | Value


class InPlace(Target):
    __slots__ = ("_array",)

    def __init__(self, array: NDArray[Any]) -> None:
        self._array, self.dtype, self.shape = array, dtypes.as_dtype(array.dtype), array.shape

    def wants(self, ref: Ref) -> Sequence[Want]:
        return (Want(ref.key, self._array),)

    def finish(self) -> Any:
        return self._array

    def identity(self) -> Hashable:
        array = self._array
        owner = array if array.base is None else array.base
        # An address is slow to get, and most arrays are the whole of what owns their memory.
        if owner is array or (isinstance(owner, np.ndarray) and _layout(owner) == _layout(array)):
            return id(owner)
        return array.ctypes.data, *_layout(array)

    def allocation(self) -> int | None:
        if (owner := self._array.base) is None:
            return id(self._array)
        return id(owner) if isinstance(owner, np.ndarray) and owner.base is None else None

    def memory(self) -> Memory:
        array = self._array
        return Memory("cpu", array.ctypes.data, array.shape, array.strides, array.itemsize)


def _layout(array: NDArray[Any]) -> tuple[Any, ...]:
    return array.shape, array.strides, array.dtype


class Replacing(Target):
    """Loads into a new array, which `convert` turns into the result."""

    __slots__ = ("_convert", "_loaded", "_ref")

    def __init__(
        self, dtype: DType, shape: Shape, convert: Callable[[NDArray[Any], Ref], Any]
    ) -> None:
        self.dtype, self.shape, self._convert = dtype, shape, convert

    def wants(self, ref: Ref) -> Sequence[Want]:
        self._ref, self._loaded = ref, allocate(Entry(self.dtype, self.shape))
        return (Want(ref.key, self._loaded),)

    def finish(self) -> Any:
        return self._convert(self._loaded, self._ref)
