"""`function`: traces Python code once for each kind of arguments, and runs the graph after that."""

from __future__ import annotations

import inspect
import re
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial, update_wrapper
from types import MethodType
from typing import Any

import numpy as np

from tensorquay_core import devices, dtypes, nest
from tensorquay_core.eager import scope, tape
from tensorquay_core.eager.dispatch import convert
from tensorquay_core.eager.tensor import EagerTensor, Operand, Tensor, TensorShape
from tensorquay_core.graph.control_flow import switch_case
from tensorquay_core.graph.graph import Body, Graph, SymbolicTensor
from tensorquay_core.graph.tracing import TracedGraph, refill, replay, tensors_in
from tensorquay_core.lazy import lazy
from tensorquay_core.ops import shapes
from tensorquay_core.runtime.plan import Plan
from tensorquay_core.runtime.resources import Resources
from tensorquay_fs.errors import InvalidArgumentError, UnimplementedError

_MAX_SHORTCUTS = 1024

traces_resources: weakref.WeakSet[Resources] = weakref.WeakSet()
"""What the ops of each live trace keep between calls."""


class TensorSpec:
    """A tensor's shape, in which None is an unknown dimension or rank, and its dtype."""

    def __init__(self, shape: Any, dtype: Any = dtypes.float32, name: str | None = None) -> None:
        self.dims, self.dtype, self.name = shapes.parse(shape), dtypes.as_dtype(dtype), name

    @property
    def shape(self) -> TensorShape:
        return TensorShape(self.dims)

    @classmethod
    def from_tensor(cls, tensor: Operand, name: str | None = None) -> TensorSpec:
        return cls(tensor.dims, tensor.dtype, name)

    def is_compatible_with(self, other: Operand | TensorSpec) -> bool:
        return other.dtype is self.dtype and shapes.compatible(other.dims, self.dims)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorSpec) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.dims, self.dtype))

    def __repr__(self) -> str:
        return f"TensorSpec(shape={self.shape}, dtype={self.dtype}, name={self.name!r})"


def _is_array(value: Any) -> bool:
    """Those of pandas, PyTorch and JAX count too. A variable is passed as itself."""
    if isinstance(value, Operand):
        return isinstance(value, Tensor)
    return hasattr(type(value), "__array__")


class ConcreteFunction:
    """One trace. `arguments` has a `TensorSpec` for each tensor, and other values as they are.

    `actual` has the arguments of the call, if any, for variables' initial values to depend on.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: inspect.BoundArguments,
        jit: bool,
        actual: Mapping[str, Any],
    ) -> None:
        self._signature, self._specs = arguments.signature, dict(arguments.arguments)
        self.structured_input_signature = arguments.args, arguments.kwargs
        self.graph = TracedGraph()
        self.inputs: list[SymbolicTensor] = []

        def placeholder(name: str, spec: Any) -> Any:
            if not isinstance(spec, TensorSpec):
                return spec
            name = re.sub(r"[^A-Za-z0-9_./-]", "_", spec.name or name).lstrip("_/-") or "input"
            self.inputs.append(self.graph.placeholder(spec.dtype, spec.dims, name))
            return self.inputs[-1]

        traced = self._signature.bind_partial()
        for name, specs in self._specs.items():
            traced.arguments[name] = nest.map_structure(partial(placeholder, name), specs)
            if name in actual:
                self.graph.arguments += [
                    (value, x)
                    for x, value in _pairs(name, traced.arguments[name], actual[name])
                    if isinstance(x, SymbolicTensor) and not isinstance(value, TensorSpec)
                ]
        self.structured_outputs = self.graph.trace(lambda: function(*traced.args, **traced.kwargs))
        self.graph.arguments = []
        self.outputs = tensors_in(self.structured_outputs)
        self.body = Body(self.inputs, self.outputs, self.graph.effects)
        self._jit = jit or self.graph.wants_jit
        self._output_dtypes = [x.dtype for x in self.outputs]
        self._plans: dict[devices.Device, Plan] = {}
        self._resources = Resources(self.graph.resources)
        traces_resources.add(self._resources)

    @property
    def trainable_variables(self) -> Sequence[Any]:
        return self.graph.variables

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call with the traced arguments, of which those without tensors may be left out."""
        given = self._signature.bind_partial(*args, **kwargs)
        omitted = self._specs.keys() - given.arguments
        given.apply_defaults()
        tensors: list[Tensor] = []
        for name, specs in self._specs.items():
            if name in omitted and not any(isinstance(x, TensorSpec) for x in nest.flatten(specs)):
                continue
            if name not in given.arguments:
                raise TypeError(f"missing a required argument: {name!r}")
            for spec, value in _pairs(name, specs, given.arguments[name]):
                if isinstance(spec, TensorSpec):
                    tensors.append(_checked(name, spec, value))
                elif _key(value) != _key(spec):
                    raise InvalidArgumentError(f"argument {name!r} was traced as {spec!r}")
        return self.call_flat(tensors)

    def call_flat(self, inputs: Sequence[Tensor]) -> Any:
        """Call with one tensor, of the right type and shape, for each of `inputs`."""
        state = scope.thread.scope
        if state.graph is not None or (state.tapes and self._is_watched(inputs)):
            outputs = self._replay(inputs)
        else:
            device = state.device or devices.CPU
            values = [x.value for x in inputs]
            if devices.gpus:
                held = [*inputs, *(x for x, _ in self.graph.captures.values())]
                device = scope.placement([x.value for x in held])
                if device is devices.CPU:  # Its plan may be older than the first use of a GPU.
                    values = [
                        x.value if x.dtype.numpy.hasobject else device.put(x.value) for x in inputs
                    ]
            if (plan := self._plans.get(device)) is None:
                plan = Plan(self.body, self._resources, device=device, jit=self._jit)
                self._plans[device] = plan
            outputs = list(map(EagerTensor, plan.run(values), self._output_dtypes))
        if isinstance(self.structured_outputs, Tensor):
            return outputs[0]
        return refill(self.structured_outputs, outputs)

    def _is_watched(self, inputs: Sequence[Tensor]) -> bool:
        tape.notice(self.graph.variables)
        used = [*inputs, *(outside for outside, _ in self.graph.captures.values())]
        return any(each.is_watching(used) for each in scope.thread.scope.tapes)

    def _replay(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        tape.notice(self.graph.variables)
        if self._jit and isinstance(caller := scope.thread.scope.graph, TracedGraph):
            vars(caller.root)["wants_jit"] = True
        captures = self.graph.captures.values()
        body = self.body._replace(inputs=[*self.inputs, *(inside for _, inside in captures)])
        run = partial(
            replay, body, [*inputs, *(outside for outside, _ in captures)], self._operations
        )
        if self.graph.effects and type(scope.thread.scope.graph) is Graph:
            # Such a graph runs only what is fetched, in any order, so the call must be one op.
            return list(switch_case(0, [run]))
        return run()

    @lazy
    def _operations(self) -> list[Any]:
        return self.body.operations()


def _pairs(name: str, specs: Any, value: Any) -> list[tuple[Any, Any]]:
    """Match the leaves of `specs` with parts of `value`; a list may stand for one tensor."""
    if not nest.is_nested(specs):
        return [(specs, value)]
    if isinstance(specs, nest.MAPPINGS):
        if isinstance(value, nest.MAPPINGS) and specs.keys() == value.keys():
            return [pair for key in sorted(specs) for pair in _pairs(name, specs[key], value[key])]
    elif isinstance(value, nest.SEQUENCES) and len(specs) == len(value):
        return [pair for both in zip(specs, value, strict=True) for pair in _pairs(name, *both)]
    raise InvalidArgumentError(f"argument {name!r} must have the structure {specs}")


def _checked(name: str, spec: TensorSpec, value: Any) -> Tensor:
    tensor = convert(value, hint=spec.dtype)
    if not spec.is_compatible_with(tensor):
        raise InvalidArgumentError(
            f"argument {name!r} must be {spec.dtype} of shape {spec.shape},"
            f" not {tensor.dtype} of shape {tensor.shape}"
        )
    return tensor


def _key(value: Any) -> object:
    """Return what a trace may have learned from a leaf of the arguments."""
    if isinstance(value, Tensor | TensorSpec):
        return value.dtype, value.dims
    if isinstance(value, float):
        return value.hex()  # Tells -0.0 from 0.0, and makes NaN equal itself.
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, Operand):
        return id(value)  # The trace keeps the variable alive.
    if type(value).__hash__ is None:
        raise InvalidArgumentError(
            f"a traced function cannot take a {type(value).__name__}, as it would not notice a"
            " change in it. Pass tensors, lists, dicts or hashable values"
        )
    return type(value), value


class TracedFunction:
    """What `function` returns. It is thread-safe."""

    runs_eagerly = False

    def __init__(
        self, function: Callable[..., Any], signature: Sequence[Any] | None, jit: bool
    ) -> None:
        update_wrapper(self, function, updated=())
        self.python_function, self.input_signature, self._jit = function, signature, jit
        self._signature = inspect.signature(function)
        self._traces: dict[Hashable, ConcreteFunction] = {}
        self._shortcuts: dict[Hashable, ConcreteFunction] = {}
        self._declared: ConcreteFunction | None = None
        self._lock = threading.RLock()

    def __get__(self, instance: Any, owner: type | None = None) -> TracedFunction:
        if instance is None:
            return self
        slot = f"_traced_{id(self)}"  # Each object has its own variables, and so its own traces.
        bound: TracedFunction | None = vars(instance).get(slot)
        if bound is None or getattr(bound.python_function, "__self__", None) is not instance:
            method = MethodType(self.python_function, instance)
            bound = vars(instance)[slot] = TracedFunction(method, self.input_signature, self._jit)
        return bound

    def __reduce__(self) -> tuple[Any, ...]:
        return TracedFunction, (self.python_function, self.input_signature, self._jit)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if TracedFunction.runs_eagerly and scope.executing_eagerly():
            args, kwargs = nest.map_structure(
                lambda x: convert(x) if _is_array(x) else x, (args, kwargs)
            )
            return self.python_function(*args, **kwargs)
        key: list[Any] = []
        for x in args:  # The usual call, with as few steps as can be.
            if type(x) is not EagerTensor:
                break
            key += x.dtype, x.dims
        else:
            if not kwargs and (concrete := self._shortcuts.get(tuple(key))):
                return concrete.call_flat(args)
        concrete = self._declared or self.get_concrete_function(*args, **kwargs)
        result = concrete(*args, **kwargs)
        only_tensors = not kwargs and len(key) == 2 * len(args) == 2 * len(concrete.inputs)
        if only_tensors and len(self._shortcuts) < _MAX_SHORTCUTS:
            self._shortcuts[tuple(key)] = concrete
        return result

    def experimental_get_tracing_count(self) -> int:
        return len(self._traces)

    def get_concrete_function(self, *args: Any, **kwargs: Any) -> ConcreteFunction:
        """Return the trace for these arguments, in which a `TensorSpec` may stand for a tensor."""
        actual = self._signature.bind_partial(*args, **kwargs).arguments
        if self.input_signature is not None:
            args, kwargs = tuple(self.input_signature), {}
        arguments = self._signature.bind(*args, **kwargs)
        arguments.apply_defaults()
        for name, value in arguments.arguments.items():
            arguments.arguments[name] = nest.map_structure(_describe, value)
        values = list(arguments.arguments.values())
        key = nest.outline(values), *map(_key, nest.flatten(values))
        with self._lock:
            if key not in self._traces:
                self._traces[key] = self._trace(arguments, actual)
            if self.input_signature is not None:
                self._declared = self._traces[key]
            return self._traces[key]

    def _trace(
        self, arguments: inspect.BoundArguments, actual: Mapping[str, Any]
    ) -> ConcreteFunction:
        for _ in range(2):  # Code that makes its variables on first use takes another path then.
            with scope.using(device=None):
                concrete = ConcreteFunction(self.python_function, arguments, self._jit, actual)
            if not concrete.graph.created_variables:
                return concrete
        raise InvalidArgumentError(
            "a traced function may create variables only the first time that it runs"
        )


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        return TensorSpec.from_tensor(value)
    if not _is_array(value):
        return value
    array = np.asarray(value)
    return TensorSpec(array.shape, array.dtype)


def function(
    func: Callable[..., Any] | None = None,
    input_signature: Sequence[Any] | None = None,
    *,
    jit_compile: bool | None = None,
    autograph: bool = False,
    reduce_retracing: bool = False,
) -> Any:
    """Decorate a function so that it runs as a graph, compiled by XLA with `jit_compile`.

    It is traced again for each new combination of tensors' dtypes and shapes and of other
    arguments' values, unless `input_signature` gives a `TensorSpec` for each argument.
    `reduce_retracing` is a hint that changes nothing here, as a trace is cheap.
    """
    if autograph:
        raise UnimplementedError(
            "Python control flow is not converted; use `cond` and `while_loop`"
        )
    if func is None:
        return partial(function, input_signature=input_signature, jit_compile=jit_compile)
    return TracedFunction(func, input_signature, bool(jit_compile))


def run_functions_eagerly(run_eagerly: bool) -> None:
    """Make all traced functions run their Python code at each call instead, for debugging."""
    TracedFunction.runs_eagerly = run_eagerly
