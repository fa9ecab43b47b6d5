"""The kinds of Python's own types and of NumPy's."""

import copy
import dataclasses
import enum
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorquay.bundle.sources import VariantSource, array_source
from tensorquay.bundle.stored import Want
from tensorquay.bundle.strings import Variant
from tensorquay.trees.description import VALUE_TYPES, Ref, describe_value, form_of
from tensorquay.trees.kinds import (
    Array,
    Branch,
    Container,
    Converted,
    InPlace,
    Kind,
    Replacing,
    Target,
    Value,
    Wrapper,
)
from tensorquay.trees.marks import STATE, Mark, Slots
from tensorquay_core import dtypes
from tensorquay_fs.errors import InvalidArgumentError


class _InText(InPlace):
    """Bytes go straight into an object array. Other text is converted once it has all arrived."""

    __slots__ = ("_loaded", "_ref")

    def wants(self, ref: Ref) -> Sequence[Want]:
        self._ref = _as_text_of(self._array, ref)
        self._loaded = np.empty(self.shape, object) if self._ref.form else self._array
        return (Want(ref.key, self._loaded),)

    def finish(self) -> Any:
        if self._loaded is not self._array:
            values = self._ref.present(self._loaded)
            if values.itemsize > self._array.itemsize:
                return values  # Longer strings would be cut short.
            self._array[...] = values
        return self._array

    def identity(self) -> Hashable:
        return id(self)  # It may have to be replaced, so it reads for itself.


def _as_text_of(array: NDArray[Any], ref: Ref) -> Ref:
    return Ref(ref.key, form_of(array) or ("str" if ref.form in ("str", "U", "T") else ""))


def _array_target(array: NDArray[Any]) -> Target:
    is_text = array.dtype.kind in "OSTU"
    if array.flags.writeable:
        if is_text:
            return _InText(array)
        return InPlace(np.asarray(array) if isinstance(array, np.matrix) else array)
    # As with the JAX array that it is often a view of, a new one takes its place.
    return Replacing(
        dtypes.as_dtype(array.dtype),
        array.shape,
        lambda loaded, ref: _as_text_of(array, ref).present(loaded) if is_text else loaded,
    )


def _scalar_target(scalar: Any) -> Target:
    return Replacing(dtypes.as_dtype(scalar.dtype), (), lambda loaded, _: loaded[()])


def _open_mapping(node: Mapping[Any, Any]) -> Branch:
    def update(changes: dict[Any, Any]) -> Any:
        if not isinstance(node, MutableMapping):
            return type(node)({**node, **changes}) if changes else node  # type: ignore[call-arg]
        for key, value in changes.items():
            node[key] = value
        return node

    # PyTorch's modules give an `OrderedDict`, and refuse keys that they do not know.
    can_grow = isinstance(node, dict) and not (node and isinstance(node, OrderedDict))
    plain = Branch("dict", node, update, takes=_any_key if can_grow else None)
    if "param_groups" not in node or not _are_torch_slots(node.get("state")):
        return plain
    marked = Slots(node["state"])
    return plain._replace(
        children={**node, "state": marked},
        update=lambda changes: update(changes | {"state": marked.tree}),
    )


def _any_key(_: object) -> bool:
    return True


def _are_torch_slots(state: Any) -> bool:
    """For what `torch.optim`'s `state_dict` gave. ASGD's holds averaged weights, as "ax"."""
    return type(state) is dict and all(type(x) is dict and "ax" not in x for x in state.values())


def _open_list(node: list[Any]) -> Branch:
    def update(changes: dict[Any, Any]) -> Any:
        for index, value in changes.items():
            node.extend([None] * (index + 1 - len(node)))
            node[index] = value
        return node

    return Branch("list", dict(enumerate(node)), update, takes=_any_key)


def _open_tuple(node: tuple[Any, ...]) -> Branch:
    def update(changes: dict[Any, Any]) -> Any:
        return type(node)([changes.get(i, old) for i, old in enumerate(node)]) if changes else node

    return Branch("tuple", dict(enumerate(node)), update)


def open_named_tuple(node: Any) -> Branch:
    return Branch(
        "dict", node._asdict(), lambda changes: node._replace(**changes) if changes else node
    )


def _open_dataclass(node: Any) -> Branch:
    def update(changes: dict[Any, Any]) -> Any:
        result = copy.copy(node) if changes and node.__dataclass_params__.frozen else node
        for name, value in changes.items():
            object.__setattr__(result, name, value)
        return result

    names = [field.name for field in dataclasses.fields(node) if hasattr(node, field.name)]
    return Branch("dict", {name: getattr(node, name) for name in names}, update)


def _open_stateful(node: Any) -> Branch:
    state = node.state_dict()
    if not isinstance(state, Mapping):
        raise InvalidArgumentError(f"its state_dict() gave a {type(state).__name__}, not a dict")

    opened = _open_mapping(state)

    def update(changes: dict[Any, Any]) -> Any:
        node.load_state_dict(opened.update(changes))
        return node

    return opened._replace(update=update, role=STATE)


def _open_namespace(node: Any) -> Branch:
    def update(changes: dict[Any, Any]) -> Any:
        vars(node).update(changes)
        return node

    return Branch("dict", vars(node), update)


def _members(node: set[Any] | frozenset[Any]) -> list[Any]:
    """In an order that all processes agree on. They must be what a dict's keys may be."""
    members = [int(x) if isinstance(x, np.integer) else x for x in node]
    return sorted(members, key=lambda member: repr(describe_value(member)))


def _refill(node: Any, items: Any) -> Any:
    if isinstance(node, frozenset):
        return type(node)(items)
    node.clear()
    (node.extend if isinstance(node, deque) else node.update)(items)
    return node


def _retype(old: Any, value: Any) -> Any:
    return type(old)(value)


_ARRAY = Array(lambda array: array_source(np.asarray(array)), _array_target, form_of)
_SCALAR = Array(_ARRAY.source, _scalar_target, lambda _: "scalar", immutable=True)
_VARIANT = Array(
    VariantSource, lambda old: Replacing(dtypes.variant, old.shape, lambda new, _: new[()])
)


def state_holder(read: Callable[[Any], Any], write: Callable[[Any, Any], Any]) -> Container:
    """Return the kind of an object that gives and takes its state whole, as generators do."""

    def open_holder(node: Any) -> Branch:
        state = read(node)

        def update(changes: dict[Any, Any]) -> Any:
            write(node, changes.get("state", state))
            return node

        return Branch("dict", {"state": state}, update)

    return Container(open_holder)


def _named_flags(old: enum.Flag, names: str) -> enum.Flag:
    flags = type(old)(0)
    for name in filter(None, str.split(names, "|")):
        flags |= type(old)[name]
    return flags


def exact_kind(cls: type) -> Kind | None:
    """For the types that no framework has a say in."""
    if issubclass(cls, np.ndarray) and not cls.__module__.startswith("numpy.ma"):
        return _ARRAY
    if issubclass(cls, np.generic) and not issubclass(cls, str | bytes):
        return _SCALAR
    if issubclass(cls, enum.Enum):
        if issubclass(cls, VALUE_TYPES):
            return Converted(lambda member: member.value, _retype)
        if issubclass(cls, enum.Flag):
            return Converted(lambda flags: flags.name or "", _named_flags)
        return Converted(lambda member: member.name, lambda old, name: type(old)[name])
    if issubclass(cls, VALUE_TYPES):
        return Value()
    if cls is Variant:
        return _VARIANT
    if issubclass(cls, Mark):
        return Wrapper(lambda mark: mark.tree, lambda mark, x: setattr(mark, "tree", x), cls.role)
    return None


def general_kind(cls: type) -> Kind:
    """For what no framework has claimed."""
    if hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict"):
        return Container(_open_stateful)
    if dataclasses.is_dataclass(cls):
        return Container(_open_dataclass)
    if issubclass(cls, Mapping):
        return Container(_open_mapping)
    if issubclass(cls, tuple):
        return Container(open_named_tuple if hasattr(cls, "_fields") else _open_tuple)
    if issubclass(cls, list):
        return Container(_open_list)
    argparse = sys.modules.get("argparse")  # Slow to import.
    if issubclass(cls, SimpleNamespace) or (argparse and issubclass(cls, argparse.Namespace)):
        return Container(_open_namespace)
    if issubclass(cls, deque | set | frozenset):
        return Converted(list if issubclass(cls, deque) else _members, _refill, collection=True)
    if issubclass(cls, PurePath):
        return Converted(str, _retype)
    if cls is random.Random:
        return state_holder(cls.getstate, cls.setstate)
    if issubclass(cls, np.random.RandomState):
        return state_holder(lambda rng: rng.get_state(legacy=False), cls.set_state)
    if issubclass(cls, np.random.Generator):
        return state_holder(
            lambda rng: rng.bit_generator.state,
            lambda rng, state: setattr(rng.bit_generator, "state", state),
        )
    raise InvalidArgumentError(
        f"a {cls.__qualname__} is not an array, a Python value, a container, or an object with "
        "state_dict and load_state_dict"
    )
