"""Keras 3, on any backend. Objects are walked by attribute, as TensorFlow's checkpoints do."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any

import keras

from tensorquay.bundle.sources import Source
from tensorquay.bundle.stored import Want
from tensorquay.frameworks.tracking import keras_optimizer, tracked
from tensorquay.trees.classifying import kind_of
from tensorquay.trees.description import Ref
from tensorquay.trees.kinds import Array, Branch, Container, Kind, Optimizer, Scattered, Target
from tensorquay.trees.marks import Unlisted
from tensorquay.trees.surroundings import SavedOptimizer, Surroundings

# Keras lists again what the other attributes hold. Only what they do not is taken from here.
_REGISTERS = (
    "_trainable_variables",
    "_non_trainable_variables",
    "_variables",
    "_layers",
    "_seed_generators",
)
_BOOKKEEPING = {
    *("_operations_by_depth", "_torch_params", "_modules", "_parameters"),
    *("_self_unconditional_checkpoint_dependencies", "_self_unconditional_dependency_names"),
    *("_self_unconditional_deferred_dependencies", "_self_name_based_restores"),
}


def classify(cls: type) -> Kind | None:
    if issubclass(cls, keras.Variable):
        return Array(_source, _ByBackend, shared=True)
    if issubclass(cls, keras.optimizers.Optimizer):
        return Optimizer(_open_optimizer, shared=True)
    if issubclass(cls, keras.layers.Layer | keras.metrics.Metric | keras.random.SeedGenerator):
        return Container(_open_object, shared=True)
    return None


def _array_kind(value: Any) -> Array:
    kind = kind_of(type(value))
    assert isinstance(kind, Array)
    return kind


def _source(variable: Any) -> Source | Scattered:
    return _array_kind(variable.value).source(variable.value)


class _ByBackend(Target):
    """Loads as for the backend's own array, which keeps its device and its sharding."""

    def __init__(self, variable: Any) -> None:
        self._variable, self._inner = variable, _array_kind(variable.value).target(variable.value)
        self.dtype, self.shape = self._inner.dtype, self._inner.shape

    def wants(self, ref: Ref) -> Sequence[Want]:
        return self._inner.wants(ref)

    def finish(self) -> Any:
        if (new := self._inner.finish()) is not self._variable.value:
            self._variable.assign(new)
        return self._variable

    def identity(self) -> Hashable:
        return id(self._variable)


def _keep(value: Any) -> Any:
    """Metrics start again with each epoch, so they are saved only where the tree names them."""
    if isinstance(value, keras.random.SeedGenerator):
        return Unlisted(value)
    if isinstance(value, keras.Variable | keras.layers.Layer | keras.optimizers.Optimizer):
        return value
    torch = sys.modules.get("torch")
    return value if torch and isinstance(value, torch.nn.Module) else None


def _attributes(node: Any) -> dict[str, Any]:
    own = vars(node) | vars(node).get("_modules", {})  # Where PyTorch keeps sublayers.
    return {name: value for name, value in own.items() if name not in _BOOKKEEPING}


def _open_object(node: Any) -> Branch:
    own, held = _attributes(node), set[int]()

    def keep_and_note(value: Any) -> Any:
        if (kept := _keep(value)) is not None:
            held.add(id(value))
        return kept

    # Optimizers come last, so that whatever they refer to is stored under its own name.
    names = sorted(own.keys() - set(_REGISTERS), key=lambda x: (x == "optimizer", x))
    children = tracked({name: own[name] for name in names}, keep_and_note) or {}
    registers = {name: own.get(name) for name in _REGISTERS}
    children |= tracked(registers, lambda x: None if id(x) in held else _keep(x)) or {}

    def update(_: dict[Any, Any]) -> Any:
        if isinstance(node, keras.layers.Normalization):
            node.finalize_state()  # It computes with copies of its variables.
        return node

    return Branch("dict", children, update, getattr(node, "built", True))


def _open_optimizer(optimizer: Any, around: Surroundings, saved: SavedOptimizer | None) -> Branch:
    return keras_optimizer(
        optimizer, around, saved, optimizer.built, lambda: _attributes(optimizer), _keep
    )
