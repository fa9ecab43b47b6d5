"""JAX: arrays however they are sharded, PRNG keys, registered pytrees, Flax and optax."""

import functools
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import MutableMapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core.primitives import convert_element_type_p
from numpy.typing import NDArray

from tensorquay.bundle import boxes
from tensorquay.bundle.boxes import Box, Shape
from tensorquay.bundle.sources import ArraySource, Source
from tensorquay.bundle.stored import Want
from tensorquay.frameworks.staging import Arrival, FetchedSource, stitched
from tensorquay.trees.description import WEAK_FORM, Ref
from tensorquay.trees.kinds import Array, Branch, Container, Kind, Scattered, Target, Wrapper
from tensorquay.trees.marks import Slots
from tensorquay.trees.python_kinds import open_named_tuple
from tensorquay_core import dtypes
from tensorquay_fs.errors import InvalidArgumentError

# The fields of optax's states that are weights, settings or the states of other transformations.
_NOT_SLOTS = re.compile(r"ema|z|hyperparams|ns_coeffs|measurements?|(\w+_)?key|\w+_states?")
_BIAS_CORRECTIONS = ("count", "count_m2", "t")


def classify(cls: type) -> Kind | None:
    if issubclass(cls, jax.Array | jax.ShapeDtypeStruct | jax.core.Tracer):
        return Array(_source, _Placing, _form, immutable=True)
    if issubclass(cls, tuple):
        is_optax = cls.__module__.startswith("optax.") and cls.__name__.endswith("State")
        return Container(_open_optax_state) if is_optax else None
    if nnx := sys.modules.get("flax.nnx"):
        if issubclass(cls, nnx.Variable):
            return Wrapper(lambda v: v.get_raw_value(), lambda v, new: v.set_raw_value(new))
        if issubclass(cls, nnx.Pytree):
            return Container(_open_nnx_object)
    if jax.tree_util.is_tree_node(cls) and not issubclass(cls, MutableMapping):
        return Container(_open_pytree)
    return None


def _is_key(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def _form(array: Any) -> str:
    """A weak type promotes as a Python number does. Training often makes it an ordinary one."""
    return WEAK_FORM if getattr(array, "weak_type", False) else ""


def _as_box(index: Sequence[slice], shape: Shape) -> Box:
    return tuple(range(size)[part] for part, size in zip(index, shape, strict=True))


def _source(array: Any) -> Source | Scattered:
    if isinstance(array, jax.core.Tracer | jax.ShapeDtypeStruct):
        raise InvalidArgumentError("it has no values: it is abstract, or is being traced")
    if array.is_deleted():
        raise InvalidArgumentError("it was deleted or donated")
    if _is_key(array):
        array = jax.random.key_data(array)
    if len(array.sharding.device_set) == 1 and array.is_fully_addressable:
        return _local_source(array)
    shards = {_as_box(shard.index, array.shape): shard for shard in array.addressable_shards}
    parts = [(box, _local_source(shard.data)) for box, shard in shards.items()]
    if not parts or sum(map(boxes.volume, shards)) < array.size:
        return Scattered(array.shape, parts)
    return parts[0][1] if len(parts) == 1 else stitched(parts, array.shape)


def _local_source(array: Any) -> Source:
    (device,) = array.devices()
    if device.platform == "cpu":
        return ArraySource(np.asarray(array), dtypes.as_dtype(array.dtype))
    return device_source(array)


def device_source(array: Any) -> Source:
    """Stream an array from one device. `np.asarray` would keep a host copy for as long as it."""

    def fetch(box: Box) -> NDArray[Any]:
        starts = [axis.start for axis in box]
        return np.asarray(jax.lax.dynamic_slice(array, starts, boxes.shape_of(box)))

    return FetchedSource(fetch, dtypes.as_dtype(array.dtype), boxes.whole(array.shape), id(array))


class _Placing(Target):
    """Makes a new array like the old, reading only the parts that this process's devices hold."""

    def __init__(self, old: Any) -> None:
        if isinstance(old, jax.core.Tracer):
            raise InvalidArgumentError("it is being traced")
        self._old = old
        data = jax.eval_shape(jax.random.key_data, old) if _is_key(old) else old
        self.dtype, self.shape = dtypes.as_dtype(data.dtype), tuple(data.shape)
        if jax.dtypes.canonicalize_dtype(data.dtype) != data.dtype:
            raise InvalidArgumentError(f"JAX holds {data.dtype} only with jax_enable_x64")
        # An array that is not committed to its device must stay so, or it could not meet others.
        self._sharding = old.sharding if getattr(old, "committed", True) else None
        if isinstance(getattr(self._sharding, "mesh", None), jax.sharding.AbstractMesh):
            raise InvalidArgumentError("its sharding has an abstract mesh, which names no devices")

    def wants(self, ref: Ref) -> Sequence[Want]:
        self._weak = ref.form == WEAK_FORM
        homes = defaultdict[Box, list[Any]](list)
        if self._sharding is None:
            homes[boxes.whole(self.shape)] = [None]
        else:
            for device, index in self._sharding.addressable_devices_indices_map(self.shape).items():
                homes[_as_box(index, self.shape)].append(device)
        self._arrivals = {
            box: Arrival(
                boxes.shape_of(box),
                self.dtype,
                functools.partial(self._put, devices),
                early=(devices[0].platform if devices[0] else jax.default_backend()) != "cpu",
            )
            for box, devices in homes.items()
        }
        return [
            Want(ref.key, arrival.destination, None if box == boxes.whole(self.shape) else box)
            for box, arrival in self._arrivals.items()
        ]

    def _put(self, devices: list[Any], values: NDArray[Any]) -> list[Any]:
        if self._sharding is None:
            return [jax.device_put(values)]
        kind = self._sharding.memory_kind
        places = [jax.sharding.SingleDeviceSharding(d, memory_kind=kind) for d in devices]
        return [jax.device_put(values, place) for place in places]

    def finish(self) -> Any:
        parts = [part for arrival in self._arrivals.values() for part in arrival.result()]
        if self._weak:
            parts = list(map(_weakened, parts))
        if self._sharding is None:
            (new,) = parts
        else:
            new = jax.make_array_from_single_device_arrays(
                self.shape, self._sharding, parts, dtype=self.dtype.numpy
            )
        return jax.random.wrap_key_data(new, dtype=self._old.dtype) if _is_key(self._old) else new


def _weakened(array: Any) -> Any:
    return convert_element_type_p.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)


def _one_level(node: Any) -> tuple[dict[Any, Any], Any]:
    """Return a pytree's own children by their keys, and the definition that rebuilds it."""
    pairs, definition = jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda x: x is not node)
    if any(not path for path, _ in pairs):
        raise InvalidArgumentError(f"a {type(node).__qualname__} is not a pytree")
    return {_key(entry): child for (entry,), child in pairs}, definition


def _key(entry: Any) -> Any:
    for field in ("name", "key", "idx"):
        if hasattr(entry, field):
            return getattr(entry, field)
    return str(entry)


def _is_code(leaf: Any) -> bool:
    """Some libraries leave functions, such as activations, among a model's leaves."""
    is_function = inspect.isroutine(leaf) or type(leaf) is functools.partial
    return is_function or (callable(leaf) and _is_jax_function(type(leaf)))


def _is_jax_function(cls: type) -> bool:
    return cls.__module__.startswith(("jax.", "jaxlib.")) and not jax.tree_util.is_tree_node(cls)


def _open_pytree(node: Any) -> Branch:
    children, definition = _one_level(node)
    return Branch(
        "dict",
        {key: child for key, child in children.items() if not _is_code(child)},
        lambda changes: definition.unflatten((children | changes).values()) if changes else node,
    )


def _open_nnx_object(node: Any) -> Branch:
    from flax import nnx

    def update(changes: dict[Any, Any]) -> Any:
        for key, value in changes.items():
            setattr(node, str(key), nnx.data(value) if key in traced else value)
        return node

    children = _one_level(node)[0]
    state = {key: x for key, x in children.items() if not str(key).startswith("_pytree__")}
    # Flax takes a bare array for a static attribute if it was made under `nnx.eval_shape`.
    static = vars(node).keys() - set(map(str, children))
    traced = {
        name: jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.aval.weak_type)
        for name, x in vars(node).items()
        if name in static and isinstance(x, jax.core.Tracer)
    }
    return Branch("dict", state | traced, update)


def _open_optax_state(state: Any) -> Branch:
    fields = open_named_tuple(state)
    slots = {
        name
        for name, value in fields.children.items()
        if not _NOT_SLOTS.fullmatch(name) and any(map(np.ndim, jax.tree.leaves(value)))
    }
    if slots:  # Fresh moments need a fresh count to correct their bias.
        slots.update(_BIAS_CORRECTIONS)
    children = {name: Slots(x) if name in slots else x for name, x in fields.children.items()}

    def update(changes: dict[Any, Any]) -> Any:
        marked = {name: x.tree for name, x in children.items() if name in slots}
        return fields.update(changes | marked)

    return Branch("dict", children, update)
