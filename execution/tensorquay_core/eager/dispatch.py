"""Applies an op: runs it at once or adds it to the current graph, and tells the tapes."""

from collections import UserList, deque
from collections.abc import Callable, Sequence, Set
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorquay_core import devices, dtypes
from tensorquay_core.dtypes import DType
from tensorquay_core.eager.scope import QUIET, placement, thread
from tensorquay_core.eager.tensor import EagerTensor, Operand, Tensor, TensorShape
from tensorquay_core.ops import table
from tensorquay_core.ops.call import KERNEL_ERRORS, Call, converting, explain, to_python
from tensorquay_core.runtime.resources import Resources
from tensorquay_fs.errors import InvalidArgumentError

resources = Resources()
"""What eager ops keep between calls."""


class Record:
    """An eager op as a tape remembers it. It offers gradients what a graph's `Operation` does.

    Tensors point to their records and records to their inputs, never the other way, so history
    that no live tensor descends from is freed at once.
    """

    __slots__ = ("__weakref__", "call", "custom_gradient", "inputs", "tapes", "values")

    def __init__(self, call: Call, inputs: Sequence[Tensor], values: Sequence[Any]) -> None:
        self.call, self.inputs, self.values = call, inputs, values
        self.custom_gradient: Any = None
        self.tapes = 0

    @property
    def attrs(self) -> dict[str, Any]:
        return self.call.attrs

    @property
    def outputs(self) -> list[EagerTensor]:
        outputs = list(map(EagerTensor, self.values, self.call.output_dtypes))
        for index, output in enumerate(outputs):
            output.op, output.value_index = self, index
        return outputs


class _Bound(NamedTuple):
    call: Call
    kernel: Callable[..., Any]
    only_dtype: DType | None


_bound: dict[Any, _Bound] = {}
_MAX_BOUND = 4096
_MAX_LITERAL = 8


def apply(op_name: str, /, *inputs: Any, name: str | None = None, **attrs: Any) -> Any:
    """Apply an op to one value for each declared input.

    Returns the only output, a flat list of several, or (for none) the graph's op or None.
    """
    scope = thread.scope
    if scope.graph is not None:
        op = table.lookup(op_name)
        tensors, inferred = _convert_inputs(op, inputs, attrs)
        outputs = execute(Call(op, inferred | attrs), tensors, name)
        return outputs[0] if op.has_one_output else outputs
    # A call like an earlier one goes straight to that one's kernel, in as few steps as can be.
    key: Any = (op_name, *attrs.items()) if attrs else (op_name,)
    values = []
    for x in inputs:
        if type(x) is EagerTensor:
            key += (x.dtype,)
            values.append(x.value)
        elif scope.tapes or (kind := _literal_kind(x)) is None:
            return _apply_eagerly(table.lookup(op_name), inputs, attrs, None)
        else:
            key += (kind,)
            values.append(kind if type(kind) is tuple else x)
    try:
        bound = _bound[key]
    except (KeyError, TypeError):  # The latter if an attribute is a list or an array.
        bound = None
    if bound is None or devices.gpus:
        return _apply_eagerly(table.lookup(op_name), inputs, attrs, key)
    return _run(bound, inputs, values, scope.tapes)


def _literal_kind(x: Any) -> Any:
    """Return what a shortcut must know of a Python number or a list of integers, else None."""
    if type(x) is float or (type(x) is int and -(2**31) <= x < 2**31):
        return type(x)
    is_short = (type(x) is tuple or type(x) is list) and len(x) <= _MAX_LITERAL
    return tuple(x) if is_short and set(map(type, x)) <= {int} else None


def _apply_eagerly(op: table.OpDef, inputs: Any, attrs: dict[str, Any], shortcut: Any) -> Any:
    tensors, inferred = _convert_inputs(op, inputs, attrs)
    values = [x.value for x in tensors]
    device = placement(values)
    key = op, device, len(devices.gpus), *(inferred | attrs).items(), *[x.dtype for x in tensors]
    try:
        bound = _bound.get(key)
    except TypeError:
        bound = _bind(Call(op, inferred | attrs), tensors, device)
        return _run(bound, tensors, values, thread.scope.tapes)
    if len(_bound) >= _MAX_BOUND:
        _bound.clear()
    if bound is None:
        bound = _bound[key] = _bind(Call(op, inferred | attrs), tensors, device)
    if shortcut and not devices.gpus and not any(arg.is_list for arg in op.inputs):
        literals = {at for at, x in enumerate(inputs) if x is not tensors[at]}
        _bound[shortcut] = _bind(bound.call, tensors, device, literals) if literals else bound
    return _run(bound, tensors, values, thread.scope.tapes)


compute: Callable[..., Tensor] = apply
"""`apply`, for an op with one output."""


def execute(call: Call, inputs: Sequence[Tensor], name: str | None = None) -> Any:
    """Apply `call` to flat inputs. Returns a list of outputs or, for none, as `apply` does."""
    scope = thread.scope
    if scope.graph is None:
        bound = _bind(call, inputs, placement([x.value for x in inputs]))
        outputs = _run(bound, inputs, [x.value for x in inputs], scope.tapes)
        return [outputs] if bound.only_dtype else outputs
    operation = scope.graph.add(call, inputs, name)
    for tape in scope.tapes:
        if tape.is_watching(operation.inputs):
            tape.record(operation)
    return operation.outputs if call.op.outputs else operation


def _bind(
    call: Call, inputs: Sequence[Tensor], device: devices.Device, literals: Set[int] = frozenset()
) -> _Bound:
    """Prepare `call` for arrays, but for Python values at the positions `literals`."""
    call.check_inputs([x.dtype for x in inputs])
    try:
        kernel = call.kernel(device, resources=resources, node_name=call.op.name)
    except KERNEL_ERRORS as error:
        raise explain(error, call.op.name) from error
    for at, (arg, dtype) in enumerate(zip(call.input_args, call.input_dtypes, strict=True)):
        if arg.is_static and not (at in literals and dtype.is_integer):
            kernel = converting(kernel, [at], to_python)
        if at in literals and not (arg.is_static and dtype.is_integer):
            kernel = converting(kernel, [at], partial(np.array, dtype=dtype.numpy))
    return _Bound(call, kernel, call.output_dtypes[0] if call.op.has_one_output else None)


def _run(bound: _Bound, inputs: Sequence[Tensor], values: list[Any], tapes: Sequence[Any]) -> Any:
    call, kernel, only_dtype = bound
    try:
        result = QUIET.copy().run(kernel, *values)
    except KERNEL_ERRORS as error:
        raise explain(error, call.op.name) from error
    if (
        tapes
        and call.op.outputs
        and (watching := [tape for tape in tapes if tape.is_watching(inputs)])
    ):
        record = Record(call, inputs, [result] if only_dtype else result or ())
        for tape in watching:
            tape.record(record)
        return record.outputs[0] if only_dtype else record.outputs
    if only_dtype:
        return EagerTensor(result, only_dtype)
    return list(map(EagerTensor, result, call.output_dtypes)) if call.op.outputs else None


def _convert_inputs(
    op: table.OpDef, inputs: Sequence[Any], attrs: dict[str, Any]
) -> tuple[list[Tensor], dict[str, Any]]:
    """Return flat tensors, and the attributes that follow from them."""
    if len(inputs) != len(op.inputs):
        names = ", ".join(arg.name for arg in op.inputs)
        raise InvalidArgumentError(f"{op.name} takes the inputs ({names}), not {len(inputs)}")
    groups = [list(x) if arg.is_list else [x] for arg, x in zip(op.inputs, inputs, strict=True)]
    inferred: dict[Any, Any] = {}
    for arg, group in zip(op.inputs, groups, strict=True):  # Tensors decide what Python values are.
        for x in group:
            if isinstance(x, Operand) and isinstance(arg.type, str):
                inferred.setdefault(arg.type, x.dtype)
    tensors: list[Tensor] = []
    for arg, group in zip(op.inputs, groups, strict=True):
        if arg.length:
            inferred[arg.length] = len(group)
        if isinstance(arg.type, DType):
            tensors += [convert(x, hint=arg.type) for x in group]
        elif arg.is_list and not arg.length:
            tensors += (converted := [convert(x) for x in group])
            inferred[arg.type] = tuple(x.dtype for x in converted)
        else:
            hint = inferred.get(arg.type) or attrs.get(arg.type)
            for x in group:
                if hint is None and arg.is_static and isinstance(x, list | tuple) and not x:
                    hint = dtypes.int32
                tensors.append(convert(x, hint=hint and dtypes.as_dtype(hint)))
                hint = inferred.setdefault(arg.type, tensors[-1].dtype)
    return tensors, inferred


def convert(value: Any, dtype: DType | None = None, hint: DType | None = None) -> Tensor:
    """Return `value` as a tensor of `dtype`, or else of type `hint` if it fits that."""
    if isinstance(value, Operand):
        tensor = value.as_tensor()
        if type(tensor) is not EagerTensor:
            tensor = thread.scope.stand_ins.get(id(tensor), tensor)
    elif isinstance(value, deque | UserList):
        return convert(list(value), dtype, hint)
    elif isinstance(value, list | tuple) and _holds_tensors(value):
        wanted = dtype or next((x.dtype for x in value if isinstance(x, Operand)), hint)
        tensor = apply("Pack", [convert(x, hint=wanted) for x in value])
    else:
        array = to_array(value, dtype, hint)
        found, graph = dtypes.as_dtype(array.dtype), thread.scope.graph
        tensor = graph.constant(array, found) if graph else EagerTensor(array, found)
    if dtype is not None and tensor.dtype is not dtype:
        raise InvalidArgumentError(f"expected a {dtype} tensor, not {tensor.dtype}; use `cast`")
    return tensor


def convert_pair(x: Any, y: Any) -> tuple[Tensor, Tensor]:
    """Return two operands as tensors. One that is a tensor already decides the other's type."""
    first = convert(x, hint=y.dtype if isinstance(y, Operand) else None)
    return first, convert(y, hint=first.dtype)


def _holds_tensors(values: Sequence[Any]) -> bool:
    kinds = set(map(type, values))
    if any(issubclass(kind, Operand) for kind in kinds):
        return True
    return bool(kinds & {list, tuple}) and any(
        _holds_tensors(x) for x in values if isinstance(x, list | tuple)
    )


_PYTHON_DEFAULTS = {"f": np.float32, "i": np.int32}
# The kinds of value that convert to a kind of type without losing their meaning.
_FITS = {"b": "b", "i": "biu", "u": "biu", "f": "biuf", "V": "biuf", "c": "biufc", "O": ""}


def to_array(value: Any, dtype: DType | None = None, hint: DType | None = None) -> Any:
    """Return a NumPy copy of `value`, with TensorFlow's choice of type."""
    wanted = dtype or hint
    if type(value) is float and wanted is dtypes.float32 and abs(value) < 1e38:
        return np.array(value, np.float32)
    if dtype is dtypes.string and isinstance(value, list | tuple):
        return _to_strings(value)  # NumPy would decode bytes that stand among text, as ASCII.
    if isinstance(value, TensorShape):
        value = value.as_list()
    is_python = isinstance(value, int | float | list | tuple | range) and not isinstance(
        value, np.generic
    )
    array = np.asarray(value) if is_python or not isinstance(value, bytes) else np.array(value, "O")
    kind = "f" if array.dtype.type.__name__ == "bfloat16" else array.dtype.kind
    if is_python and wanted and (kind == "O" or (kind == "f" and wanted.is_integer)):
        objects = np.array(value, object)  # NumPy takes very large integers for floats or objects.
        if set(map(type, objects.flat)) == {int}:
            array, kind = objects, "i"
    if kind in "OSUT":
        array = _to_strings(value)
    elif wanted and (kind in _FITS[wanted.numpy.kind] or not array.size):
        if (converted := _cast(array, wanted)) is None:
            raise InvalidArgumentError(f"{value!r} is out of range for {wanted}")
        return converted
    elif is_python and kind in _PYTHON_DEFAULTS:
        narrow = QUIET.copy().run(array.astype, _list_type(value, kind))
        array = narrow if kind == "f" or (narrow == array).all() else array
    else:
        array = array.astype(dtypes.as_dtype(array.dtype).numpy)
    if dtype is not None and array.dtype != dtype.numpy:
        raise InvalidArgumentError(f"cannot convert {dtypes.as_dtype(array.dtype)} to {dtype}")
    return array


def to_array_exactly(value: Any, dtype: DType) -> Any:
    """Like `to_array`, but numbers of any kind will do if `dtype` holds just those values."""
    if dtype.is_integer or dtype.is_bool:
        array = np.asarray(value)
        if array.dtype.kind in "iuf":
            if array.dtype.kind == "f" and isinstance(value, list | tuple):
                array = np.array(value, object)  # Floats would round large integers among them.
            if (converted := _cast(array, dtype)) is not None:
                return converted
    return to_array(value, dtype)


def _cast(array: Any, dtype: DType) -> Any:
    """Return None if the values do not fit. Only floating-point ones may be rounded."""
    try:
        converted = QUIET.copy().run(array.astype, dtype.numpy)
    except (OverflowError, ValueError):
        return None
    is_exact = dtype.is_integer or dtype.is_bool
    return None if is_exact and not np.array_equal(converted, array) else converted


def _list_type(value: Any, kind: str) -> Any:
    """Return the type for nested lists of one kind of number: their first, if it is NumPy's."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    is_typed = isinstance(value, np.ndarray | np.floating) and value.dtype.kind == kind
    return value.dtype if is_typed else _PYTHON_DEFAULTS[kind]


def _to_strings(value: Any) -> Any:
    array = np.array(value, object)  # A fixed-width array would drop trailing NUL bytes.
    for at, item in enumerate(array.flat):
        if not isinstance(item, str | bytes):
            kinds = sorted({type(x).__name__ for x in array.flat})
            what = f"a mix of {' and '.join(kinds)}" if len(kinds) > 1 else repr(item)
            raise InvalidArgumentError(f"cannot convert {what} to a tensor")
        array.flat[at] = item.encode() if isinstance(item, str) else bytes(item)
    return array


class _Raw:
    """`raw.AddV2(x, y)` is `apply("AddV2", x, y)`."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = vars(self)[name] = partial(apply, name)
        return function


raw = _Raw()
