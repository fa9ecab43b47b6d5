"""Turns a tree into the tensors and the description that a checkpoint stores."""

from typing import Any, NamedTuple

import numpy as np

from tensorquay.bundle.shards import Piece
from tensorquay.bundle.sources import StringSource
from tensorquay.bundle.table import MAX_KEY_SIZE
from tensorquay.hosts.group import Group, current_rank
from tensorquay.trees import description, keys, marks, slots
from tensorquay.trees.classifying import kind_of
from tensorquay.trees.description import GAP, Ref
from tensorquay.trees.kinds import (
    Array,
    Branch,
    Container,
    Converted,
    Link,
    Optimizer,
    Scattered,
    Value,
    Wrapper,
)
from tensorquay.trees.surroundings import Surroundings
from tensorquay_core.schemas.bundle_pb2 import ObjectGraph
from tensorquay_fs import errors

_LONGEST_PATH = MAX_KEY_SIZE // 8  # Characters. Leaves room for UTF-8 and for a piece's extents.


class Flat(NamedTuple):
    pieces: list[Piece]
    """The weights in the tree's order, the object graph, and then the slots."""
    description: bytes


def flatten(tree: Any, skip_slot_variables: bool = False) -> Flat:
    """Copies no array. Whatever cannot be saved is refused here, by its path."""
    walk = Walk(tree, skip_slot_variables)
    return Flat([*walk.weights, walk.graph_piece(), *walk.slots], walk.description())


class _Shared(NamedTuple):
    """Where an object that is stored once was first met."""

    number: int
    path: str
    node: Any
    """Kept alive, so that its `id` is not reused."""


class Walk:
    """One process's view of a tree that is being saved."""

    def __init__(self, tree: Any, skip_slots: bool, group: Group | None = None) -> None:
        self.weights: list[Piece] = []
        self.slots: list[Piece] = []
        self.roles: dict[str, int] = {}
        """By key, for each array that has any."""
        self.per_rank: dict[str, list[Any]] = {}
        """By path, the description of each `PerRank`: a list with only this process's item."""
        self.graph = ObjectGraph(nodes=[{}])
        self._nodes = self.graph.nodes
        self._around, self._group = Surroundings(tree), group
        self._skip, self._skipped = marks.SLOT if skip_slots else 0, False
        self._shared: dict[tuple[int, int], _Shared] = {}
        self._optimizers: list[tuple[Optimizer, Any, Any, str, int]] = []
        self._path = ""
        try:
            described = self._visit(_with_named_slots(tree) if skip_slots else tree, "", None, "")
            for kind, optimizer, own, path, roles in self._optimizers:
                for link in kind.links(optimizer, [first.node for first in self._shared.values()]):
                    self._link(link, own, path, roles)
        except (errors.InvalidArgumentError, UnicodeError) as error:
            where = repr(keys.unescape(self._path[1:])[:200]) if self._path else "the tree"
            raise errors.InvalidArgumentError(f"cannot save {where}: {error}") from error
        self._described = {} if described is GAP else described
        if skip_slots and not self._skipped:
            slots.warn_none_found("the tree")

    def description(self) -> bytes:
        return description.encode(self._described)

    def graph_piece(self) -> Piece:
        return Piece(keys.OBJECT_GRAPH_KEY, StringSource([self.graph.SerializeToString()], ()))

    def _visit(
        self, node: Any, path: str, parent: Any, name: str, depth: int = 0, roles: int = 0
    ) -> Any:
        """Add `node` as the child `name` of the graph node `parent`. Describe it, or give `GAP`."""
        self._path = path
        kind = kind_of(type(node))
        if isinstance(kind, Value):
            return GAP if roles & self._skip else description.describe_value(node)
        if len(path) > _LONGEST_PATH or "\0" in name:
            raise errors.InvalidArgumentError(
                f"its path has a NUL or over {_LONGEST_PATH} characters"
            )
        if not isinstance(kind, Array) and depth >= keys.MAX_DEPTH:
            raise errors.InvalidArgumentError(
                f"it contains itself or lies {keys.MAX_DEPTH} levels deep"
            )
        if isinstance(kind, Wrapper):
            if kind.role & marks.PER_RANK & ~roles:
                own = self._add_node(parent, name, roles)
                return self._per_rank(kind.inner(node), path, own, depth, roles)
            return self._visit(kind.inner(node), path, parent, name, depth + 1, roles | kind.role)
        if isinstance(kind, Converted):
            return self._visit(kind.plain(node), path, parent, name, depth, roles)
        if kind.shared:
            if isinstance(kind, Optimizer):  # It refers to weights, and marks its own slots.
                roles &= ~marks.SLOT
            if (described := self._revisit(kind, node, path, parent, name, roles)) is not None:
                return described
            roles |= marks.TRACKED
        own = self._add_node(parent, name, roles)
        if isinstance(kind, Array):
            if not self._store(kind, node, keys.value_key(path), own, roles):
                return GAP
            return description.describe_array(kind.form(node), roles & marks.SLOT)
        if isinstance(kind, Container):
            return self._branch(kind.open(node), path, own, depth, roles)
        self._optimizers.append((kind, node, own, path, roles))
        return self._branch(kind.open(node, self._around, None), path, own, depth, roles)

    def _add_node(self, parent: Any, name: str, roles: int) -> Any:
        if roles & marks.UNLISTED:
            return ObjectGraph.Node()
        if parent is None:
            return self._nodes[0]
        edge = parent.children.add()  # Keyword arguments take a third longer.
        edge.node_id, edge.local_name = len(self._nodes), name
        return self._nodes.add()

    def _revisit(self, kind: Any, node: Any, path: str, parent: Any, name: str, roles: int) -> Any:
        """Add an edge to an object that was met before, and describe it. Else give `None`."""
        slot = roles & marks.SLOT  # What is a weight anywhere is stored as one.
        first = self._shared.get((id(node), 0)) or self._shared.get((id(node), slot))
        if first is None:
            number = -1 if roles & marks.UNLISTED else 0 if parent is None else len(self._nodes)
            self._shared[id(node), slot] = _Shared(number, path, node)
            return None
        if first.number >= 0:
            parent.children.add(node_id=first.number, local_name=name)
        if roles & (marks.TRACKED | marks.SLOT) or not isinstance(kind, Array):
            return GAP
        return description.describe_ref(Ref(keys.value_key(first.path), kind.form(node)), path)

    def _store(self, kind: Array, array: Any, key: str, own: Any, roles: int) -> bool:
        if roles & self._skip:
            self._skipped = True
            return False
        source = kind.source(array)
        pieces = self.slots if roles & marks.SLOT else self.weights
        if not isinstance(source, Scattered):
            pieces.append(Piece(key, source))
        elif self._group is None or roles & marks.PER_RANK:
            raise errors.InvalidArgumentError(
                "parts of it are in other processes. Save on each with group=, and outside PerRank"
            )
        else:
            pieces += [Piece(key, part, box, source.shape) for box, part in source.parts]
        if roles:
            self.roles[key] = roles
        attribute = own.attributes.add()
        attribute.name, attribute.checkpoint_key = keys.VALUE_ATTRIBUTE, key
        return True

    def _branch(self, branch: Branch, path: str, own: Any, depth: int, roles: int) -> Any:
        places = list(branch.children)
        names = list(map(description.local_name, places))
        if names != places and len(set(names)) < len(names):
            raise errors.InvalidArgumentError("two of its keys are spelled alike, as 1 and '1' are")
        children = [
            self._visit(child, f"{path}/{keys.escape(name)}", own, name, depth + 1, roles)
            for name, child in zip(names, list(branch.children.values()), strict=True)
        ]
        self._path = path
        return description.describe_container(branch.tag, places, children)

    def _per_rank(self, tree: Any, path: str, own: Any, depth: int, roles: int) -> Any:
        if self._group is None and (size := current_rank()[1]) > 1:
            raise errors.InvalidArgumentError(f"in a job of {size} processes, PerRank needs group=")
        rank = str(self._group.rank if self._group else 0)
        item = self._visit(tree, f"{path}/{rank}", own, rank, depth + 1, roles | marks.PER_RANK)
        self.per_rank[path] = ["list", description.DESCRIBED_GAP if item is GAP else item]
        return self.per_rank[path]

    def _link(self, link: Link, optimizer: Any, path: str, roles: int) -> None:
        """Store a slot as TensorFlow does, under the path of the variable that it belongs to."""
        self._path = path
        variable = self._shared.get((id(link.variable), 0))
        if variable is None:
            if not self._skip:
                raise errors.InvalidArgumentError(
                    f"its slot {link.slot.name!r} belongs to a variable that is not in the tree"
                )
            self._skipped = True
            return
        optimizer.slot_variables.add(
            original_variable_node_id=variable.number,
            slot_name=link.name,
            slot_variable_node_id=len(self._nodes),
        )
        kind = kind_of(type(link.slot))
        assert isinstance(kind, Array)
        key = keys.value_key(keys.slot_path(variable.path, path, link.name))
        self._store(kind, link.slot, key, self._nodes.add(), roles | marks.SLOT)


def _with_named_slots(tree: Any) -> Any:
    """Mark the slots of a flat dict that has TensorFlow 1's names."""
    if type(tree) is not dict:
        return tree
    arrays = {name: x for name, x in tree.items() if isinstance(x, np.ndarray | np.generic)}
    found = slots.named_slots({name: array.shape for name, array in arrays.items()})
    return tree | {name: marks.Slots(tree[name]) for name in found} if found else tree
