"""The JSON that keeps a tree's structure and Python values. docs/format.md gives the grammar.

Decoding gives a skeleton: the tree in dicts, lists and tuples, with a `Ref` for each array.
"""

import base64
import json
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorquay.bundle.table import MAX_KEY_SIZE
from tensorquay.trees import keys
from tensorquay_fs import errors

VERSION = 1
VALUE_TYPES = (type(None), bool, int, float, complex, str, bytes)

GAP = object()
"""Keeps the place of a list's item that was left out or not selected. It is loaded as `None`."""
DESCRIBED_GAP = ("gap",)
TORCH_FORM = "torch"
WEAK_FORM = "weak"


def _text(array: NDArray[Any]) -> NDArray[Any]:
    return np.fromiter(map(bytes.decode, array.flat), object, array.size).reshape(array.shape)


# How a stored tensor is turned back into what was saved.
_FORMS: dict[str, Callable[[NDArray[Any]], Any]] = {
    "": lambda array: array,
    TORCH_FORM: lambda array: array,  # A tensor again only where it joins a tree of the user's.
    WEAK_FORM: lambda array: array,
    "scalar": lambda array: array[()],
    "str": _text,
    "S": lambda array: array.astype("S"),
    "U": lambda array: _text(array).astype("U"),
    "T": lambda array: _text(array).astype("T"),
}


@dataclass(slots=True)
class Ref:
    """Stands for a stored tensor."""

    key: str
    form: str = ""
    slot: bool = False

    def present(self, array: Any) -> Any:
        try:
            return _FORMS[self.form](array)
        except (TypeError, ValueError, AttributeError) as error:
            raise errors.InvalidArgumentError(
                f"{self.key!r} cannot be given as text: {error}"
            ) from error


def form_of(array: NDArray[Any]) -> str:
    if (kind := array.dtype.kind) == "O":
        return "str" if array.size and all(isinstance(item, str) for item in array.flat) else ""
    return kind if kind in "STU" else ""


def describe_array(form: str, slot: int) -> Any:
    """Describe an array whose key follows from its place."""
    return ["slot" if slot else "array", form] if form or slot else ()


def describe_ref(ref: Ref, path: str) -> Any:
    if ref.key == keys.value_key(path):
        return describe_array(ref.form, ref.slot)
    return ["slot" if ref.slot else "array", ref.form, ref.key]


def describe_skeleton(node: Any, path: str = "") -> Any:
    """Undo `decode`, for `encode`. The tensors keep their keys, wherever they now lie."""
    if type(node) is Ref:
        return describe_ref(node, path)
    if type(node) not in (dict, list, tuple):
        return GAP if node is GAP else describe_value(node)
    children = node if type(node) is dict else dict(enumerate(node))
    described = [
        describe_skeleton(child, f"{path}/{keys.escape(str(key))}")
        for key, child in children.items()
    ]
    result = describe_container(type(node).__name__, list(children), described)
    return {} if result is GAP and not path else result


def describe_value(value: Any) -> Any:
    """Describe a Python value, or a dict's key."""
    if isinstance(value, bytes):
        return ["bytes", base64.b64encode(value).decode()]
    if isinstance(value, complex):
        return ["complex", value.real, value.imag]
    if isinstance(value, tuple):
        return ["tuple", *map(describe_value, value)]
    if isinstance(value, VALUE_TYPES):
        return value
    if isinstance(value, np.integer):
        return int(value)
    raise errors.InvalidArgumentError(f"a {type(value).__qualname__} cannot be a key")


def describe_container(tag: str, child_keys: Sequence[Any], children: Sequence[Any]) -> Any:
    """A child that is `GAP` is left out, and so is a container that has no others."""
    if children and all(child is GAP for child in children):
        return GAP
    if tag != "dict":
        return [tag, *(DESCRIBED_GAP if child is GAP else child for child in children)]
    pairs = (pair for pair in zip(child_keys, children, strict=True) if pair[1] is not GAP)
    if set(map(type, child_keys)) <= {str}:
        return dict(pairs)
    return [tag, *(item for key, child in pairs for item in (describe_value(key), child))]


def local_name(key: Any) -> str:
    """Return the name of a child in paths. It is the same for a key as saved and as loaded."""
    if type(key) is str:
        return key
    return str(
        key if type(key) is int else _decode(json.loads(json.dumps(describe_value(key))), "", (), 0)
    )


def encode(described: Any) -> bytes:
    try:
        return json.dumps({"version": VERSION, "tree": described}, separators=(",", ":")).encode()
    except ValueError as error:  # An integer of thousands of digits.
        raise errors.InvalidArgumentError(f"a Python value cannot be saved: {error}") from error


def decode(data: bytes, stored_keys: Container[str], url: str) -> Any:
    try:
        document = json.loads(data)
        if document["version"] != VERSION:
            raise errors.UnimplementedError(
                f"{url!r} describes its tree in version {document['version']!r}, and this "
                f"Tensorquay reads version {VERSION}: upgrade it"
            )
        return _decode(document["tree"], "", stored_keys, 0)
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise errors.DataLossError(
            f"the tree description in {url!r} is damaged: {error!r}"
        ) from error


def _decode(node: Any, path: str, stored_keys: Container[str], depth: int) -> Any:
    """Turn parsed JSON into a skeleton. Its dicts are changed in place, as they may be large."""
    if type(node) is dict:
        tag, children = "dict", node
    elif type(node) is not list:
        return node
    elif not node or (tag := node[0]) in ("array", "slot"):
        ref = Ref(keys.value_key(path))
        if node:
            ref = Ref(node[2] if len(node) > 2 else ref.key, node[1], node[0] == "slot")
        if ref.key not in stored_keys or ref.form not in _FORMS:
            raise ValueError(f"the tensor {ref.key!r} is missing or has an unknown form")
        return ref
    elif tag == "gap":
        return GAP
    elif tag == "bytes":
        return base64.b64decode(node[1], validate=True)
    elif tag == "complex":
        return complex(*node[1:])
    elif tag == "dict":
        child_keys = [_decode(key, "", (), depth + 1) for key in node[1::2]]
        children = dict(zip(child_keys, node[2::2], strict=True))
    else:
        children = dict(enumerate(node[1:]))
    if depth >= keys.MAX_DEPTH or len(path) > MAX_KEY_SIZE:
        raise ValueError("it is nested too deeply")
    for key, child in children.items():
        children[key] = _decode(child, f"{path}/{keys.escape(str(key))}", stored_keys, depth + 1)
    return children if tag == "dict" else {"list": list, "tuple": tuple}[tag](children.values())
