"""What TensorFlow, Keras and `tq.core` have in common: variables, in objects that track them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from tensorquay.bundle.boxes import Shape
from tensorquay.bundle.stored import Want
from tensorquay.frameworks.staging import Arrival
from tensorquay.trees import keys
from tensorquay.trees.description import Ref
from tensorquay.trees.kinds import Branch, Target
from tensorquay.trees.marks import Slots
from tensorquay.trees.surroundings import SavedOptimizer, Surroundings
from tensorquay_core import nest
from tensorquay_core.dtypes import DType
from tensorquay_fs.errors import InvalidArgumentError


class Assigning(Target):
    """Loads a variable by assigning it a new array, of which it may take ownership."""

    __slots__ = ("_arrival", "_assign", "_variable")

    def __init__(
        self, variable: Any, dtype: DType, shape: Shape, assign: Callable[[NDArray[Any]], Any]
    ) -> None:
        self._variable, self.dtype, self.shape, self._assign = variable, dtype, shape, assign

    def wants(self, ref: Ref) -> Sequence[Want]:
        self._arrival = Arrival(self.shape, self.dtype, self._assign, early=True)
        return (Want(ref.key, self._arrival.destination),)

    def finish(self) -> Any:
        self._arrival.result()
        return self._variable

    def identity(self) -> Hashable:
        return id(self._variable)


def tracked(value: Any, keep: Callable[[Any], Any], depth: int = 0) -> Any:
    """Copy lists and dicts, with only what `keep` gives something for. `None` if that is nothing.

    `keep` is asked first, so an object that is also a list or a dict is kept as it is.
    """
    if (kept := keep(value)) is not None:
        return kept
    if depth >= keys.MAX_DEPTH:
        raise InvalidArgumentError("an attribute contains itself or is nested too deeply")
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    if not isinstance(value, (Mapping, *nest.SEQUENCES)):
        return None
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    found = {key: x for key, item in items if (x := tracked(item, keep, depth + 1)) is not None}
    if isinstance(value, Mapping) or len(found) < len(value):
        return found or None
    return list(found.values()) or None


def in_place(node: Any, children: Mapping[Any, Any] | None, built: bool = True) -> Branch:
    """Return the branch of an object that holds nothing but variables, which keep their places."""
    return Branch("dict", children or {}, lambda _: node, built)


def keras_optimizer(
    optimizer: Any,
    around: Surroundings,
    saved: SavedOptimizer | None,
    built: bool,
    attributes: Callable[[], Mapping[str, Any]],
    keep: Callable[[Any], Any],
) -> Branch:
    """Open an optimizer of Keras 3 or of tf_keras, whose slots lie in a list with all else."""
    if saved and not built and not saved.skip_slots and saved.has_slots():
        optimizer.build(_variables_to_train(optimizer, around))
    own = {name: value for name, value in attributes().items() if name != "_trainable_variables"}
    averages = own.get("_model_variables_moving_average") or ()
    slots = set(map(id, own["_variables"])).difference(map(id, [*own.values(), *averages]))
    # Lists come last, so that a step count or an average is stored under its own name.
    ordered = sorted(own, key=lambda name: (isinstance(own[name], list), "average" not in name))
    children = tracked(
        {name: own[name] for name in ordered}, lambda x: Slots(x) if id(x) in slots else keep(x)
    )
    return in_place(optimizer, children)


def _variables_to_train(optimizer: Any, around: Surroundings) -> list[Any]:
    models = {path: node for path, node in around.objects() if hasattr(node, "trainable_variables")}
    chosen = [node for node in models.values() if getattr(node, "optimizer", None) is optimizer]
    chosen = chosen or [
        node
        for path, node in models.items()
        if not any(path[:depth] in models for depth in range(len(path)))
    ]
    if len(chosen) != 1 or not chosen[0].trainable_variables:
        raise InvalidArgumentError(
            "it has no slots yet, and the tree does not show which variables it trains. "
            "Call its build(variables) first"
        )
    return list(chosen[0].trainable_variables)
