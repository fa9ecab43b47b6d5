"""Walks a tree beside what was saved, and plans how its containers take what is loaded."""

import copy
from collections import UserDict
from collections.abc import Callable, Hashable, Iterable, MutableMapping
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from tensorquay.hosts.group import Group, current_rank
from tensorquay.trees import description, keys, marks, skeletons, ties
from tensorquay.trees.classifying import kind_of
from tensorquay.trees.description import GAP, VALUE_TYPES
from tensorquay.trees.kinds import Array, Branch, Container, Converted, Optimizer, Value, Wrapper
from tensorquay.trees.leaves import Finish, Leaves
from tensorquay.trees.saved import Saved
from tensorquay.trees.surroundings import SavedOptimizer, Surroundings
from tensorquay_fs import errors


class _Linking(NamedTuple):
    """An optimizer whose slots can be matched only once all variables have been."""

    kind: Optimizer
    node: Any
    name: str
    own_variables: list[int]
    match_own: Callable[[], Finish | None]


class Match:
    """Finds what is stored under the name of each node, and hands the leaves to `leaves`."""

    def __init__(self, saved: Saved, tree: Any, leaves: Leaves, group: Group | None) -> None:
        self._saved, self._leaves, self._mismatches = saved, leaves, leaves.mismatches
        self._around, self._group = Surroundings(tree), group
        self._skip = marks.SLOT if saved.skip_slots else 0
        self.optimizers: list[_Linking] = []
        self.met_slots = False
        self._first_met: dict[int, tuple[Any, Any, str]] = {}
        self._visits: dict[Hashable, Any] = {}

    def visit(self, node: Any, saved: Any, name: str, depth: int, roles: int) -> Finish | None:
        """Plan for `node`. `saved` is what has its place in the skeleton, or `GAP`."""
        try:
            kind = kind_of(type(node))
            if saved is GAP:
                saved = self._saved.by_name.get(name, GAP)
            if roles & self._skip and isinstance(kind, Array | Value | Converted):
                self.met_slots = True
                self._mismatches.names.append(name)
                return None
            if isinstance(kind, Array):
                if saved is GAP:
                    saved = self._saved.by_edges(name)
                return self._leaves.array(kind, node, saved, name, roles)
            if isinstance(kind, Value):
                return self._leaves.value(node, saved, name, roles)
            if depth >= keys.MAX_DEPTH:
                raise errors.InvalidArgumentError("it contains itself or is nested too deeply")
            if isinstance(kind, Wrapper):
                return self._wrapper(kind, node, saved, name, depth, roles)
            if isinstance(kind, Converted):
                return self._leaves.converted(kind, node, saved, name, roles)
            if kind.shared and self._was_visited(node, saved, name):
                self._mismatches.names.append(name)
                return None
            if isinstance(kind, Container):
                node = node if kind.shared else self._unshared(node, saved, name)
                if not roles & self._skip and (whole := self._whole(node, saved, depth)):
                    found = skeletons.leaves(node, ((dict, name),) if name else ())
                    self._mismatches.names += [leaf.name for leaf in found]
                    return whole
                return self._branch(kind.open(node), saved, name, depth, roles)
            return self._optimizer(kind, node, saved, name, depth, roles)
        except errors.InvalidArgumentError as error:
            if saved is GAP:  # Harmless if it was not asked for.
                self._mismatches.missing(name)
            else:
                self._mismatches.names.append(name)
                self._mismatches.faults.append(f"{name!r}: {error}")
            return None

    def link(self, optimizer: _Linking) -> list[Finish]:
        """Plan for the slots that the object graph ties to variables, creating those it lacks."""
        kind, node, own_name, own_variables, match_own = optimizer
        met = self._leaves.variables
        own_keys = {met[at][2] for at in own_variables if at in met}
        if not (own_keys and kind.build):  # It is missing, which has been noted.
            return []
        saved, steps = self._saved.linked_slots(own_keys), []
        wanted = {key for (key, _), slot in saved.items() if not slot or slot in self._saved.refs}
        if trained := [variable for variable, _, key in met.values() if key in wanted]:
            kind.build(node, trained)
            steps.append(match_own())  # That may have given it more variables of its own.
        for variable, slot_name, slot in kind.links(node, [x for x, *_ in met.values()]):
            if id(variable) in met:
                _, name, key = met[id(variable)]
                ref = self._saved.refs.get(saved.get((key, slot_name)) or "", GAP)
                name = f"{name}{keys.SLOT_INFIX}{own_name}/{slot_name}"
                steps.append(self.visit(slot, ref, name, 1, marks.SLOT))
        return list(filter(None, steps))

    def _was_visited(self, node: Any, saved: Any, name: str) -> bool:
        """Each path to a shared object is followed, if it leads somewhere new in the checkpoint."""
        visit = id(node), id(saved), self._saved.graph.find(name)
        seen, self._visits[visit] = visit in self._visits, node
        return seen

    def _unshared(self, node: Any, saved: Any, name: str) -> Any:
        """Copy a container that is met again: `{"params": p, "average": p}` takes two values."""
        meeting = node, saved, name
        if (first := self._first_met.setdefault(id(node), meeting)) is meeting:
            return node
        if isinstance(node, dict | list | UserDict) or is_dataclass(node):
            return copy.copy(node)
        if isinstance(node, MutableMapping | SimpleNamespace) or hasattr(node, "load_state_dict"):
            ties.check(self._saved.stored, saved, *first[1:])
        return node

    def _branch(
        self, branch: Branch, saved: Any, name: str, depth: int, roles: int
    ) -> Finish | None:
        if not branch.built and _by_local_name(saved).keys() - map(str, branch.children):
            raise errors.InvalidArgumentError(
                "it has no variables to load into yet. Build it first"
            )
        if not branch.children:
            self._mismatches.names.append(name)
        # Parallel lists, as a look-up in a very large dict misses the processor's cache.
        places, children = list(branch.children), list(branch.children.values())
        names, stem = list(map(description.local_name, places)), f"{name}/" if name else ""
        roles |= branch.role
        steps = [
            self.visit(child, saved_child, stem + local, depth + 1, roles)
            for child, saved_child, local in zip(
                children, _counterparts(names, saved), names, strict=True
            )
        ]
        if roles & (marks.STATE | self._skip) == marks.STATE:
            for key, item in _lacking(branch, saved).items():
                if self._saved.without_skipped(item) is not GAP:
                    self._mismatches.names.append(f"{stem}{key}")
                    places.append(key)
                    children.append(GAP)
                    steps.append(self._leaves.fresh(item))

        def finish_branch() -> Any:
            planned = zip(places, children, steps, strict=True)
            return branch.update(
                {key: new for key, old, step in planned if step and (new := step()) is not old}
            )

        return finish_branch if any(steps) else None

    def _optimizer(
        self, kind: Optimizer, node: Any, saved: Any, name: str, depth: int, roles: int
    ) -> Finish | None:
        self.met_slots = True
        known = SavedOptimizer(
            saved,
            self._saved.stored.entries,
            self._leaves.cast,
            self._saved.skip_slots,
            lambda: self._saved.has_keras_slots(saved, name),
        )
        branch, roles = kind.open(node, self._around, known), roles & ~marks.SLOT

        def match_again() -> Finish | None:
            return self._branch(kind.open(node, self._around, known), saved, name, depth, roles)

        if kind.build and not self._skip:
            own = list(map(id, branch.children.values()))
            self.optimizers.append(_Linking(kind, node, name, own, match_again))
        return self._branch(branch, saved, name, depth, roles)

    def _wrapper(
        self, kind: Wrapper, node: Any, saved: Any, name: str, depth: int, roles: int
    ) -> Finish | None:
        if kind.role & marks.PER_RANK & ~roles and saved is not GAP:
            rank, size = (self._group.rank, self._group.size) if self._group else current_rank()
            if type(saved) is not list:
                raise errors.InvalidArgumentError("it was not saved with PerRank")
            if len(saved) != size:
                reason = (
                    f" It has state for {len(saved)} ranks, and there are {size}."
                    " Name it in allow_missing to keep what the tree holds."
                )
                self._mismatches.missing(name, reason=reason)
                return None
            saved, name = saved[rank], f"{name}/{rank}" if name else str(rank)
        inner = kind.inner(node)
        if kind.role & marks.SLOT and saved is GAP and type(inner) is dict and not inner:
            self.met_slots = True
            if not self._skip:  # They are yet to be created, so no leaf would report them.
                self._mismatches.missing_slot(name)
        finish = self.visit(inner, saved, name, depth + 1, roles | kind.role)

        def finish_wrapper() -> Any:
            if finish and (new := finish()) is not inner:
                kind.replace(node, new)
            return node

        return finish_wrapper if finish else None

    def _whole(self, node: Any, saved: Any, depth: int) -> Finish | None:
        """An empty dict, or a list or tuple of Python values, takes all that was saved for it."""
        if isinstance(node, dict):
            is_open, alike = not node, type(saved) is dict
        else:
            is_open = type(node) in (list, tuple) and _is_plain(node, depth)
            alike = type(saved) in (list, tuple)
        is_partial = type(saved) in (list, tuple) and any(item is GAP for item in saved)
        if not is_open or saved is GAP or is_partial:
            return None
        if not alike:
            if node or type(node) not in (dict, list, tuple):
                return None
            return None if self._saved.without_skipped(saved) is GAP else self._leaves.fresh(saved)
        load = self._leaves.fresh(saved)

        def finish() -> Any:
            if type(node) is tuple:
                return tuple(load())
            if isinstance(node, dict):
                for key, child in load().items():
                    node[key] = child
            else:
                node[:] = load()
            return node

        return finish


def _is_plain(node: Any, depth: int) -> bool:
    """Tell whether `node` is nothing but Python values in built-in containers."""
    children = skeletons.children_of(node)
    if children is None:
        return type(node) in VALUE_TYPES
    return depth < keys.MAX_DEPTH and all(_is_plain(child, depth + 1) for _, child in children)


def _by_local_name(saved: Any) -> dict[str, Any]:
    return {str(key): child for key, child in skeletons.children_of(saved) or ()}


def _counterparts(names: list[str], saved: Any) -> Iterable[Any]:
    """Give the saved child of each name, or `GAP`."""
    if type(saved) is dict and list(saved) == names:  # In a large dict, a look-up misses the cache.
        return saved.values()
    by_name = _by_local_name(saved)
    return [by_name.get(name, GAP) for name in names]


def _lacking(branch: Branch, saved: Any) -> dict[Any, Any]:
    """Give the saved items that a dict or a list has no child for, and would take."""
    if branch.takes is None or type(saved).__name__ != branch.tag:
        return {}
    items = dict(skeletons.children_of(saved) or ())
    if any(item is GAP for item in items.values()):  # Only some of a list was selected.
        return {}
    own = set(map(description.local_name, branch.children))
    return {key: item for key, item in items.items() if str(key) not in own and branch.takes(key)}
