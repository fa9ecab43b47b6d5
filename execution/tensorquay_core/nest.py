"""Nested lists, tuples, named tuples and dicts. Dicts are walked in the order of their keys."""

import copy
from collections import UserDict, UserList, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from tensorquay_fs.errors import InvalidArgumentError

# Not every `Mapping`: walking one such as an open checkpoint would read it all.
MAPPINGS = (dict, UserDict)
SEQUENCES = (list, tuple, deque, UserList)


def is_nested(structure: Any) -> bool:
    return isinstance(structure, SEQUENCES + MAPPINGS)


def _keys(mapping: Iterable[Any]) -> list[Any]:
    try:
        return sorted(mapping)
    except TypeError:
        raise InvalidArgumentError(
            f"the keys of a dict must be sortable, unlike {list(mapping)[:10]}"
        ) from None


def flatten(structure: Any) -> list[Any]:
    if isinstance(structure, MAPPINGS):
        structure = [structure[key] for key in _keys(structure)]
    elif not isinstance(structure, SEQUENCES):
        return [structure]
    return [leaf for child in structure for leaf in flatten(child)]


def pack_sequence_as(structure: Any, flat_sequence: Iterable[Any]) -> Any:
    """Return `structure` with its leaves replaced."""
    return _pack(structure, iter(flat_sequence))


def _pack(structure: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(structure, MAPPINGS):
        packed = copy.copy(structure)
        for key in _keys(structure):
            packed[key] = _pack(structure[key], leaves)
        return packed
    if isinstance(structure, SEQUENCES):
        children = [_pack(child, leaves) for child in structure]
        return getattr(structure, "_make", type(structure))(children)
    return next(leaves)


def assert_same_structure(first: Any, *others: Any) -> None:
    for other in others:
        if outline(other) != outline(first):
            raise InvalidArgumentError(f"the structures {first} and {other} differ")


def map_structure(function: Callable[..., Any], *structures: Any) -> Any:
    assert_same_structure(*structures)
    columns = zip(*map(flatten, structures), strict=True)
    return pack_sequence_as(structures[0], [function(*leaves) for leaves in columns])


def outline(structure: Any) -> Hashable:
    """Return a value that is equal for structures that differ only in their leaves."""
    if isinstance(structure, MAPPINGS):
        return dict, *[(key, outline(structure[key])) for key in _keys(structure)]
    if isinstance(structure, SEQUENCES):
        return type(structure), *map(outline, structure)
    return None
