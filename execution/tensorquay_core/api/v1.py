"""`tf.compat.v1`: the default graph, and the names whose meaning differs from today's.

Every other name is that of `tq.core`.
"""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import tensorquay_core
from tensorquay_core import nest
from tensorquay_core.api import array, optimizers, random
from tensorquay_core.api import image as image_v2
from tensorquay_core.api import math as math_v2
from tensorquay_core.api import nn as nn_v2
from tensorquay_core.api.array import Name
from tensorquay_core.api.initializers import Constant, Ones, Zeros
from tensorquay_core.api.variables import Variable
from tensorquay_core.eager import scope, tape
from tensorquay_core.eager.dispatch import compute
from tensorquay_core.eager.tensor import Tensor
from tensorquay_core.graph import control_flow
from tensorquay_core.graph.graph import Graph
from tensorquay_fs.errors import FailedPreconditionError, UnimplementedError


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(tensorquay_core, name)


def disable_eager_execution() -> None:
    """Add this thread's ops to a default graph from now on."""
    scope.thread.scope.graph = scope.thread.scope.graph or Graph()


def enable_eager_execution() -> None:
    scope.thread.scope.graph = None


disable_v2_behavior = disable_eager_execution


def reset_default_graph() -> None:
    if not scope.executing_eagerly():
        scope.thread.scope.graph = Graph()


def get_default_graph() -> Any:
    if scope.executing_eagerly():
        raise FailedPreconditionError(
            "there is no graph: use `Graph().as_default()` or `compat.v1.disable_eager_execution()`"
        )
    return scope.thread.scope.graph


def get_default_session() -> Any:
    return scope.thread.scope.session


def global_variables() -> list[Variable]:
    return list(get_default_graph().global_variables)


def trainable_variables() -> list[Variable]:
    return [variable for variable in global_variables() if variable.trainable]


assign, assign_add, assign_sub = Variable.assign, Variable.assign_add, Variable.assign_sub
log, set_random_seed = math_v2.log, random.set_seed
random_normal, random_uniform = random.normal, random.uniform
truncated_normal = random.truncated_normal


def where(condition: Any, x: Any = None, y: Any = None, name: Name = None) -> Tensor:
    """Nothing is broadcast, but a vector of conditions chooses rows."""
    if x is None and y is None:
        return array.where(condition, name=name)
    return compute("Select", condition, x, y, name=name)


def while_loop(cond: Any, body: Any, loop_vars: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    """A lone loop variable is returned without a list around it."""
    final = control_flow.while_loop(cond, body, loop_vars, *args, **kwargs)
    return final[0] if len(nest.flatten(final)) == 1 else final


def _dropout(x: Any, keep_prob: Any = None, *args: Any, rate: Any = None, **kwargs: Any) -> Tensor:
    return nn_v2.dropout(x, 1 - keep_prob if rate is None else rate, *args, **kwargs)


def _in_top_k(predictions: Any, targets: Any, k: Any, name: Name = None) -> Tensor:
    return math_v2.in_top_k(targets, predictions, k, name)


def _embedding_lookup(params: Any, ids: Any, *, name: Name = None) -> Tensor:
    if isinstance(params, list | tuple) and len(params) > 1:
        raise UnimplementedError("interleaved shards are not supported; pass one tensor")
    return nn_v2.embedding_lookup(params, ids, name=name)


def _cross_entropy(*, labels: Any, logits: Any, name: Name = None) -> Tensor:
    return nn_v2.softmax_cross_entropy_with_logits(array.stop_gradient(labels), logits, name=name)


def _amended(module: Any, **changes: Any) -> SimpleNamespace:
    return SimpleNamespace(**vars(module) | changes)


math = _amended(math_v2, in_top_k=_in_top_k)
nn = _amended(
    nn_v2,
    dropout=_dropout,
    embedding_lookup=_embedding_lookup,
    softmax_cross_entropy_with_logits=_cross_entropy,
    in_top_k=_in_top_k,
    softmax_cross_entropy_with_logits_v2=nn_v2.softmax_cross_entropy_with_logits,
)
# The random ones are left out: they had other defaults, and gave new values at each call.
initializers = SimpleNamespace(zeros=Zeros, ones=Ones, constant=Constant)
image = _amended(image_v2, resize=partial(image_v2.resize, half_pixel_centers=False))


class _Minimizing(optimizers.Optimizer):
    def minimize(
        self,
        loss: Any,
        global_step: Variable | None = None,
        var_list: Sequence[Variable] | None = None,
    ) -> Any:
        """Return the op that takes one step, for the graph's trainable variables by default."""
        variables = trainable_variables() if var_list is None else var_list
        step = self.apply_gradients(zip(tape.gradients(loss, variables), variables, strict=True))
        if global_step is None:
            return step
        with array.control_dependencies([step]):
            return array.group(global_step.assign_add(1))


class _GradientDescentOptimizer(_Minimizing, optimizers.SGD):
    def __init__(self, learning_rate: Any) -> None:
        optimizers.SGD.__init__(self, learning_rate)


class _AdamOptimizer(_Minimizing, optimizers.Adam):
    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
    ) -> None:
        optimizers.Adam.__init__(self, learning_rate, beta1, beta2, epsilon)


train = SimpleNamespace(
    GradientDescentOptimizer=_GradientDescentOptimizer, AdamOptimizer=_AdamOptimizer
)
