"""Runs a graph with feeds, fetches and targets."""

import operator
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Self

import numpy as np

from tensorquay_core import nest
from tensorquay_core.collector import collecting_rarely
from tensorquay_core.eager import dispatch, scope
from tensorquay_core.eager.tensor import Operand
from tensorquay_core.graph import importer
from tensorquay_core.graph.graph import Body, Graph, Operation, SymbolicTensor
from tensorquay_core.ops import shapes
from tensorquay_core.runtime.plan import Plan
from tensorquay_core.runtime.program import OpStats
from tensorquay_core.runtime.resources import Resources
from tensorquay_fs.errors import FailedPreconditionError, InvalidArgumentError


class RunMetadata:
    """Pass one to `Session.run`, and `step_stats` gets the time and device of each op that ran."""

    def __init__(self) -> None:
        self.step_stats: list[OpStats] = []


class Session:
    """Holds a graph's variables, and a plan for each set of feeds and fetches. Thread-safe.

    Without `graph`, it takes the current graph or else starts an empty one. The graph may grow
    between runs. Inside `with session:`, it and its graph are the current ones.
    """

    def __init__(self, target: str = "", graph: Graph | None = None) -> None:
        if target:
            raise InvalidArgumentError("sessions are local; pass a graph as `graph=`")
        self.graph: Graph = graph or scope.thread.scope.graph or Graph()
        self.resources = Resources(self.graph.resources)
        self._runners: dict[tuple[Any, ...], tuple[Any, Callable[..., list[Any]]]] = {}
        self._lock = threading.Lock()
        self._closed = False
        self._blocks = ExitStack()

    def run(
        self,
        fetches: Any,
        feed_dict: Mapping[Any, Any] | None = None,
        *,
        targets: Any = (),
        run_metadata: RunMetadata | None = None,
    ) -> Any:
        """Compute `fetches`, nested tensors, ops or their names, and return NumPy values alike.

        An op yields None. `targets` are further ops to run. Any tensor may be fed.
        """
        feeds = feed_dict or {}
        single = not nest.is_nested(fetches)
        wanted = [fetches] if single else nest.flatten(fetches)
        named = [*wanted, *nest.flatten(targets)] if targets != () else wanted
        # Tensors compare elementwise, so the key holds ids, and the entry keeps the objects alive.
        key = (len(named), *[x if type(x) is str else id(x) for x in (*named, *feeds)])
        entry = self._runners.get(key)
        if entry is None:
            with self._lock:
                entry = self._runners[key] = (named, [*feeds]), self._prepare(named, [*feeds])
        results = entry[1](feeds.values(), run_metadata.step_stats if run_metadata else None)
        return results[0] if single else nest.pack_sequence_as(fetches, results[: len(wanted)])

    @collecting_rarely()
    def _prepare(self, fetches: list[Any], feeds: list[Any]) -> Callable[..., list[Any]]:
        self._require_open()
        if not self.graph.operations:
            raise FailedPreconditionError("Session was not created with a graph before Run()!")
        elements = [self._element(x) for x in fetches]
        fed = [self._element(x, default_output=True) for x in feeds]
        if len(set(map(id, fed))) < len(fed) or any(isinstance(x, Operation) for x in fed):
            raise InvalidArgumentError("only tensors can be fed, and each only once")
        tensors = [x for x in elements if not isinstance(x, Operation)]
        ops = [x for x in elements if isinstance(x, Operation)]
        plan = Plan(Body(fed, tensors, ops), self.resources)
        converters = [_feed_converter(x) for x in fed]
        gaps = [at for at, x in enumerate(elements) if isinstance(x, Operation)]

        def run(values: Any, stats: list[OpStats] | None) -> list[Any]:
            results = plan(*map(operator.call, converters, values), stats=stats)
            results = [x[()] if type(x) is np.ndarray and not x.ndim else x for x in results]
            for at in gaps:
                results.insert(at, None)
            return results

        return run

    def _element(self, value: Any, default_output: bool = False) -> Any:
        if isinstance(value, str):
            if ":" in value or default_output:
                return self.graph.get_tensor_by_name(value)
            return self.graph.get_operation_by_name(value)
        if isinstance(value, Operand):
            with self.graph.as_default():
                return self.graph.capture(value.as_tensor())
        if isinstance(value, Operation) and value.graph is self.graph:
            return value
        raise InvalidArgumentError(f"{value!r} is not a tensor, op or name of this session's graph")

    def extend(self, graph_def: Any) -> None:
        """Add the nodes of a GraphDef, which may use those already in the graph."""
        self._require_open()
        importer.extend(self.graph, graph_def)

    def _require_open(self) -> None:
        if self._closed:
            raise FailedPreconditionError("Session has been closed.")

    def close(self) -> None:
        """Release the variables and plans. Runs in progress finish."""
        with self._lock:
            self._closed = True
            self._runners = {}
            self.resources = Resources()

    def as_default(self) -> AbstractContextManager[None]:
        """Make this the session of the block's `tensor.eval()` and `op.run()`."""
        return scope.using(session=self)

    def __enter__(self) -> Self:
        self._blocks.enter_context(self.graph.as_default())
        self._blocks.enter_context(self.as_default())
        return self

    def __exit__(self, *_: object) -> None:
        self._blocks.close()
        self.close()


def _feed_converter(tensor: SymbolicTensor) -> Callable[[Any], Any]:
    dtype, shape = tensor.dtype, tensor.dims
    ready = None if dtype.numpy.hasobject else dtype.numpy
    accepted = [shape]  # The last shape that passed, which spares most checks.

    def convert(value: Any) -> Any:
        if type(value) is not np.ndarray or value.dtype is not ready:
            try:
                value = dispatch.to_array_exactly(value, dtype)
            except ValueError as error:
                raise InvalidArgumentError(f"cannot feed {tensor.name!r}: {error}") from error
        if value.shape != accepted[0]:
            if not shapes.compatible(value.shape, shape):
                raise InvalidArgumentError(
                    f"cannot feed shape {value.shape} to {tensor.name!r}, of shape {tensor.shape}"
                )
            accepted[0] = value.shape
        return value

    return convert
