"""Pairs the leaves of a tree with what was saved for them, and then reads their tensors."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeAlias

from tensorquay.bundle.index import Entry
from tensorquay.bundle.stored import Want, allocate, unwrap
from tensorquay.trees import description, marks, skeletons, ties
from tensorquay.trees.description import GAP, VALUE_TYPES, Ref
from tensorquay.trees.kinds import Array, Converted, Replacing, Target
from tensorquay.trees.mismatches import Mismatches
from tensorquay.trees.saved import Saved
from tensorquay_core.dtypes import DType, string
from tensorquay_fs import errors

Finish: TypeAlias = Callable[[], Any]
"""Gives what takes a node's place, once the tensors have been read."""


class Leaves:
    """Nothing changes before `read`. A leaf that does not fit raises `InvalidArgumentError`."""

    def __init__(self, saved: Saved, cast: bool, mismatches: Mismatches) -> None:
        self._saved, self._entries = saved, saved.stored.entries
        self.cast, self.mismatches = cast, mismatches
        self.variables: dict[int, tuple[Any, str, str]] = {}
        """Each shared array that has a saved value, with its name and that value's key."""
        self._targets: dict[Hashable, ties.Pair] = {}
        """By their identity."""
        self._fresh: list[Ref] = []
        """Tensors that take the place of something that is not an array."""
        self._arrays: dict[int, Any] = {}

    def array(self, kind: Array, array: Any, saved: Any, name: str, roles: int) -> Finish | None:
        if saved is GAP:
            self._lacks(name, roles, id(array) if kind.shared else None)
            return None
        self.mismatches.names.append(name)
        if type(saved) is not Ref:
            if kind.immutable and not array.shape and type(saved) in (bool, int, float, complex):
                return lambda: saved
            raise errors.InvalidArgumentError(f"an array here, but {_describe(saved)} was saved")
        if kind.shared:
            if id(array) in self.variables and self.variables[id(array)][2] == saved.key:
                return None
            self.mismatches.found.add(id(array))
            self.variables[id(array)] = array, name, saved.key
        if saved.key in self._saved.skipped:
            return None
        target, entry = kind.target(array), self._entries[saved.key]
        if target.shape != entry.shape or target.dtype is not entry.dtype:
            self._check_cast(target, entry)
            saved = Ref(saved.key)  # Its form went with its type.
        first, twin_saved, twin = self._targets.setdefault(target.identity(), (target, saved, name))
        if first is target:
            return target.finish
        ties.check(self._saved.stored, saved, twin_saved, twin)
        return None if kind.shared else target.finish

    def value(self, value: Any, saved: Any, name: str, roles: int) -> Finish | None:
        if saved is GAP and value is not None:
            self._lacks(name, roles)
            return None
        self.mismatches.names.append(name)
        if saved is GAP or (type(saved) is Ref and saved.key in self._saved.skipped):
            return None
        if type(saved) is not Ref or value is None:
            return self.fresh(saved)
        # TensorFlow keeps a step count as a scalar tensor.
        entry = self._entries[saved.key]
        if entry.shape:
            raise errors.InvalidArgumentError(
                f"{_describe(value)} here, but a tensor of shape {entry.shape} was saved"
            )
        if self._is_narrow_float(saved):  # As a Python float, it would go on in 64 bits.
            is_torch = saved.form == description.TORCH_FORM
            return self.fresh(saved if is_torch else Ref(saved.key, "scalar"))
        text = Ref(saved.key, "str" if isinstance(value, str) and entry.dtype is string else "")
        target = Replacing(entry.dtype, (), lambda loaded, _: text.present(loaded).item())
        self._targets[target.identity()] = target, saved, name
        return target.finish

    def converted(
        self, kind: Converted, node: Any, saved: Any, name: str, roles: int
    ) -> Finish | None:
        if type(saved) is Ref and isinstance(node, VALUE_TYPES):
            return self.value(node, saved, name, roles)
        if saved is GAP:
            self._lacks(name, roles)
            return None
        self.mismatches.names.append(name)
        if saved is None:
            return lambda: None
        if kind.collection and type(saved) in (list, tuple):
            if any(item is GAP for item in saved):
                raise errors.InvalidArgumentError("it takes all of its saved items, or none")
            if isinstance(node, set | frozenset) and not _is_hashable(saved):
                raise errors.InvalidArgumentError("a set here, but it cannot hold what was saved")
            load = self.fresh(saved)
            return lambda: kind.revive(node, load())
        if not kind.collection and type(saved) in VALUE_TYPES:
            with contextlib.suppress(ValueError, TypeError, KeyError):
                new = kind.revive(node, saved)
                return lambda: new
        found = repr(saved) if type(saved) in VALUE_TYPES else _describe(saved)
        raise errors.InvalidArgumentError(f"a {type(node).__name__} here, but {found} was saved")

    def fresh(self, saved: Any) -> Finish:
        if (kept := self._saved.without_skipped(saved)) is GAP:
            kept = None if type(saved) is Ref else type(saved)()
        skeletons.refs(kept, self._fresh)

        def present(ref: Ref) -> Any:
            array = unwrap(self._entries[ref.key], self._arrays[id(ref)])
            if ref.form == description.TORCH_FORM and "torch" in sys.modules:
                from tensorquay.frameworks.torch.memory import from_numpy

                return from_numpy(array)
            return ref.present(array)

        return lambda: skeletons.fill(kept, present)

    def check_overlaps(self) -> None:
        """Note the arrays that would overwrite some of each other's values."""
        for name, twin in ties.overwriting(self._saved.stored, self._targets.values()):
            self.mismatches.faults.append(f"{name!r}: {ties.conflict(twin)}")

    def read(self) -> None:
        stored, entries, pairs = self._saved.stored, self._entries, self._targets.values()
        stored.check([ref.key for ref in self._fresh])  # The tree vouches for the others' sizes.
        self._arrays.update((id(ref), allocate(entries[ref.key])) for ref in self._fresh)
        fresh = [Want(ref.key, self._arrays[id(ref)]) for ref in self._fresh]
        wants = (want for target, ref, _ in pairs for want in target.wants(ref))
        stored.fill(itertools.chain(wants, fresh))

    def _check_cast(self, target: Target, entry: Entry) -> None:
        faults = []
        if target.shape != entry.shape:
            faults.append(f"shape {target.shape} here, but {entry.shape} was saved")
        if target.dtype is not entry.dtype:
            castable = _castable(entry.dtype, target.dtype)
            if not (castable and self.cast):
                hint = " (cast=True converts it)" * castable
                faults.append(f"{target.dtype.name} here, but {entry.dtype.name} was saved{hint}")
        if faults:
            raise errors.InvalidArgumentError("; ".join(faults))

    def _lacks(self, name: str, roles: int, variable: Hashable = None) -> None:
        if roles & marks.UNLISTED:
            self.mismatches.names.append(name)
        elif roles & marks.SLOT:
            self.mismatches.missing_slot(name, variable)
        else:
            self.mismatches.missing(name, variable)

    def _is_narrow_float(self, ref: Ref) -> bool:
        """Only a checkpoint with a description tells what its writer computed with."""
        dtype, known = self._entries[ref.key].dtype, bool(self._saved.stored.description)
        return known and dtype.is_floating and dtype.size < 8 and ref.form != description.WEAK_FORM


def _castable(stored: DType, wanted: DType) -> bool:
    if stored.numpy.hasobject or wanted.numpy.hasobject:
        return False
    return wanted.is_complex or not stored.is_complex


def _is_hashable(items: Iterable[Any]) -> bool:
    return all(type(x) in VALUE_TYPES or (type(x) is tuple and _is_hashable(x)) for x in items)


def _describe(node: Any) -> str:
    return "a tensor" if type(node) is Ref else f"a Python {type(node).__name__}"
