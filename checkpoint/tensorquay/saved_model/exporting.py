"""`tq.saved_model.save`.

An export is a TensorFlow 1 graph with a saver, which both of TensorFlow's loaders run. Its
variables are a checkpoint of the module, as `tq.save` writes it.
"""

import itertools
import os
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorquay.saved_model import publishing
from tensorquay.saved_model.assets import Asset, AssetPath
from tensorquay.saved_model.folder import (
    ASSETS,
    BINARY,
    EXPORT_MARK,
    MAX_GRAPH_SIZE,
    SERVING,
    directory_of,
    is_plain_name,
    variables_prefix,
)
from tensorquay.saved_model.graphs import DEFAULT_SIGNATURE, MAIN_OP
from tensorquay.saving import Plan
from tensorquay.sharding.planning import Sharding
from tensorquay.trees.flatten import Flat, Walk
from tensorquay.trees.kinds import Array
from tensorquay_core import dtypes, nest
from tensorquay_core.api.variables import Module, Variable
from tensorquay_core.eager import scope
from tensorquay_core.eager.dispatch import apply
from tensorquay_core.graph.attr_protos import encode_shape
from tensorquay_core.graph.functions import ConcreteFunction, TracedFunction
from tensorquay_core.graph.graph import Function, Graph, SymbolicTensor
from tensorquay_core.ops.shapes import Shape
from tensorquay_core.runtime.resources import Storage
from tensorquay_core.schemas.saved_model_pb2 import (
    MetaGraph,
    SavedModel,
    Saver,
    TensorInfo,
    VariableDef,
)
from tensorquay_core.schemas.tensor_pb2 import DT_STRING
from tensorquay_fs import Location, Stat, errors
from tensorquay_fs.registry import PathLike
from tensorquay_fs.transfer import trees

_PREDICT = "tensorflow/serving/predict"


@dataclass(frozen=True, kw_only=True)
class SaveOptions:
    experimental_sharding_callback: Sharding | None = None
    """Arranges the variables' files, as `sharding` does for `tq.save`."""
    experimental_skip_slot_variables: bool = False
    """Leave out optimizer slots."""
    experimental_debug_stripper: bool = False
    """Leave out `Assert` ops."""
    extra_tags: str | Sequence[str] | None = None
    """Tags besides "serve"."""


def save(
    module: Any,
    directory: PathLike,
    signatures: Any = None,
    options: SaveOptions | None = None,
    overwrite: bool = False,
) -> str:
    """Export a `tq.core` module for TensorFlow, or us, to load. Returns the directory.

    When this returns, the model is durable. If it fails or the process dies, the directory holds
    the old model, whole, or none.

    Args:
        module: Holds every variable that the signatures use, and any `Asset`s.
        directory: A path or URL.
        signatures: A `tq.core.function` with an `input_signature`, a concrete function, or a dict
            of them by name. By default the module's only such function.
        options: Sharding, slots, assertions and tags.
        overwrite: Replace a model that is there, rather than raise `AlreadyExistsError`.
    """
    options, target = options or SaveOptions(), directory_of(directory)
    if not overwrite:
        publishing.check_vacant(target)
    functions = _concrete_functions(module, signatures)  # First, as tracing may create variables.
    walk = _KeyedWalk(module, options.experimental_skip_slot_variables)
    flat = Flat([*walk.weights, walk.graph_piece(), *walk.slots], walk.description())
    plan = Plan.of(variables_prefix(target), flat, options.experimental_sharding_callback)

    mark, builder = EXPORT_MARK + secrets.token_hex(16), _Builder(target)
    with builder.graph.as_default(), scope.using(device=None):
        builder.add_variables(walk.variables, mark)
        for name, function in functions.items():
            builder.add_signature(name, function)
        builder.add_assets(_assets_in(module))
    proto = builder.finish(options)
    if (size := proto.ByteSize()) > MAX_GRAPH_SIZE:
        raise errors.ResourceExhaustedError(
            f"the graph would take {size} bytes, and the limit is {MAX_GRAPH_SIZE}. "
            "Keep large constants in variables"
        )
    contents = publishing.Contents(BINARY, proto.SerializeToString(), plan, builder.files, [mark])
    publishing.publish(target, contents, overwrite)
    return target.url


class _KeyedWalk(Walk):
    """Also notes the key that each variable is stored under."""

    def __init__(self, module: Any, skip_slots: bool) -> None:
        self.variables: dict[str, Variable] = {}
        super().__init__(module, skip_slots)

    def _store(self, kind: Array, array: Any, key: str, own: Any, roles: int) -> bool:
        is_stored = super()._store(kind, array, key, own, roles)
        if is_stored and isinstance(array, Variable):
            self.variables[key] = array
        return is_stored


def _concrete_functions(module: Any, signatures: Any) -> dict[str, ConcreteFunction]:
    if signatures is None:
        signatures = _only_function(module)
    if not isinstance(signatures, Mapping):
        signatures = {DEFAULT_SIGNATURE: signatures}
    found = {}
    for name, function in signatures.items():
        if not isinstance(name, str) or not name or name.startswith("__saved_model"):
            raise errors.InvalidArgumentError(f"{name!r} cannot be the name of a signature")
        if isinstance(function, TracedFunction) and function.input_signature is not None:
            function = function.get_concrete_function()
        if not isinstance(function, ConcreteFunction):
            raise errors.InvalidArgumentError(
                f"signature {name!r} must be a tq.core.function with an input_signature, "
                "or the result of get_concrete_function"
            )
        found[name] = function
    return found


def _only_function(module: Any) -> Any:
    homes = [*reversed(type(module).__mro__), module]
    attributes = {name: x for home in homes for name, x in getattr(home, "__dict__", {}).items()}
    names = [
        name
        for name, x in attributes.items()
        if isinstance(x, TracedFunction) and x.input_signature is not None
        if not name.startswith("_traced_")  # A method again, bound to this object.
    ]
    if len(names) != 1:
        raise errors.InvalidArgumentError(
            f"give `signatures`: the module has {len(names)} functions with an input_signature"
        )
    return getattr(module, names[0])


def _assets_in(module: Any) -> list[Asset]:
    leaves = nest.flatten(module)
    owners = [each for x in leaves if isinstance(x, Module) for each in (x, *x.submodules)]
    return [x for x in leaves + nest.flatten(list(map(vars, owners))) if isinstance(x, Asset)]


def _named_outputs(signature: str, outputs: Any) -> dict[str, SymbolicTensor]:
    if hasattr(outputs, "_asdict"):  # TensorFlow, too, calls a named tuple's parts by its fields.
        outputs = outputs._asdict()
    if not isinstance(outputs, Mapping):
        outputs = {f"output_{at}": x for at, x in enumerate(nest.flatten(outputs))}
    if outputs and all(
        isinstance(k, str) and isinstance(x, SymbolicTensor) for k, x in outputs.items()
    ):
        return dict(outputs)
    raise errors.InvalidArgumentError(
        f"signature {signature!r} must return a tensor, a list of them, or a flat dict by name"
    )


def _info(x: SymbolicTensor, shape: Shape) -> TensorInfo:
    dtype: Any = x.dtype.as_datatype_enum
    return TensorInfo(name=x.name, dtype=dtype, tensor_shape=encode_shape(shape))


class _Builder:
    """Its `add_*` methods are called inside `graph.as_default()`."""

    def __init__(self, directory: Location) -> None:
        self.graph, self._meta, self._directory = Graph(), MetaGraph(), directory
        self.files: dict[Location, tuple[Location, Stat]] = {}
        self._handles: dict[Storage, SymbolicTensor] = {}
        self._save_inputs: list[SymbolicTensor] = []

    def add_variables(self, variables: Mapping[str, Variable], mark: str) -> None:
        keys = np.array([key.encode() for key in (*variables, mark)], object)
        lists = [self.graph.constant(x, dtypes.string) for x in (keys, np.full_like(keys, b""))]
        path = apply("PlaceholderWithDefault", "model", shape=(), name="save/filename")
        types = [*(variable.dtype for variable in variables.values()), dtypes.uint8]
        restored = apply("RestoreV2", path, *lists, dtypes=types, name="save/RestoreV2")
        collections, assignments, values = self._meta.collection_def, [], []
        for variable, value in zip(variables.values(), restored, strict=False):
            handle = self._handle(variable.handle)
            assignments.append(apply("AssignVariableOp", handle, value, name="save/Assign"))
            values.append(apply("ReadVariableOp", handle, dtype=variable.dtype))
            definition = VariableDef(
                variable_name=handle.name,
                initializer_name=assignments[-1].name,
                snapshot_name=values[-1].name,
                is_resource=True,
                trainable=variable.trainable,
            )
            for name in ["variables", "trainable_variables"][: 1 + variable.trainable]:
                collections[name].bytes_list.value.append(definition.SerializeToString())
        collections[EXPORT_MARK].bytes_list.value.append(mark.encode())
        empty = self.graph.constant(np.zeros(0, np.uint8), dtypes.uint8)
        self._save_inputs = [path, *lists, *values, empty]
        with self.graph.control_dependencies(assignments):
            restore = apply("NoOp", name="save/restore_all")
        saver = self._meta.saver_def
        saver.filename_tensor_name, saver.restore_op_name = path.name, restore.name

    def add_signature(self, name: str, function: ConcreteFunction) -> None:
        outputs = _named_outputs(name, function.structured_outputs)
        captures = [
            pair for pair in function.graph.captures.values() if pair[0].dtype is dtypes.resource
        ]
        for outside, _ in captures:
            if outside.value not in self._handles and not isinstance(outside.value, AssetPath):
                raise errors.InvalidArgumentError(
                    f"signature {name!r} uses the variable {outside.value.name!r}, which is not "
                    "saved: it is no attribute of the module, or is a slot that is being skipped"
                )
        # TensorFlow 2 runs only what a signature's outputs wait for.
        with (
            function.graph.as_default(),
            function.graph.control_dependencies(function.body.targets),
        ):
            finished = [apply("Identity", x) for x in outputs.values()]
        body = function.body._replace(
            inputs=[*function.inputs, *(inside for _, inside in captures)], outputs=finished
        )
        definition, label = self._meta.signature_def[name], re.sub(r"[^A-Za-z0-9_]", "_", name)
        definition.method_name, arguments = _PREDICT, []
        for x in function.inputs:
            node = f"{label.lstrip('_') or 'input'}_{x.op.name}"
            arguments.append(apply("Placeholder", dtype=x.dtype, shape=x.dims, name=node))
            definition.inputs[x.op.name].CopyFrom(_info(arguments[-1], x.dims))
        results = apply(
            "StatefulPartitionedCall",
            [*arguments, *(self._handle(outside) for outside, _ in captures)],
            f=Function(f"signature_{label}", lambda: body),
            Tout=[x.dtype for x in body.outputs],
        )
        for (key, x), result in zip(outputs.items(), results, strict=True):
            definition.outputs[key].CopyFrom(_info(result, x.dims))

    def add_assets(self, assets: Iterable[Asset]) -> None:
        """Add these, and those that signatures use. The init op gives each its path."""
        for asset in assets:
            self._handle(asset.handle)
        assignments = []
        sources = {x.source.resolved() for x in self._handles if isinstance(x, AssetPath)}
        for storage, handle in self._handles.items():
            if isinstance(storage, AssetPath):
                filename = self._place(storage.source, sources - {storage.source.resolved()})
                path = apply("PlaceholderWithDefault", filename, shape=(), name="asset")
                self._meta.asset_file_def.add(filename=filename, tensor_info=_info(path, ()))
                assignments.append(apply("AssignVariableOp", handle, path))
        with self.graph.control_dependencies(assignments):
            init = apply("NoOp", name="init")
        # As a signature, TensorFlow 2 would offer it among the model's own, and fail to save that.
        self._meta.collection_def[MAIN_OP].node_list.value.append(init.name)

    def finish(self, options: SaveOptions) -> SavedModel:
        meta, extra = self._meta, options.extra_tags or ()
        meta.graph_def.CopyFrom(self.graph.as_graph_def())
        meta.meta_info_def.tags.extend(
            dict.fromkeys([SERVING, *([extra] if isinstance(extra, str) else extra)])
        )
        self._add_save_op()
        functions = [function.node_def for function in meta.graph_def.library.function]
        for node in itertools.chain(meta.graph_def.node, *functions):
            node.ClearField("device")
            if node.op == "Assert" and options.experimental_debug_stripper:
                node.op, node.input[:] = "NoOp", [x for x in node.input if x.startswith("^")]
                node.ClearField("attr")
        return SavedModel(saved_model_schema_version=1, meta_graphs=[meta])

    def _handle(self, outside: Any) -> SymbolicTensor:
        if outside.value not in self._handles:
            self._handles[outside.value] = self.graph.capture(outside)
        return self._handles[outside.value]

    def _place(self, source: Location, others: set[Location]) -> str:
        """Name an asset's copy so that it loads, and replaces none of the `others` to be copied."""
        if (stat := source.stat()).is_directory:
            raise errors.InvalidArgumentError(f"the asset {source.url!r} is a directory")
        is_usable = is_plain_name(source.name) and source.name.isprintable()
        stem, suffix = os.path.splitext(source.name if is_usable else "asset")
        for number in itertools.count():
            name = f"{stem}_{number}{suffix}" if number else stem + suffix
            copy = trees.child(self._directory / ASSETS, name)
            if copy.resolved() in others:
                continue
            if self.files.setdefault(copy, (source, stat))[0] == source:
                break
        return name

    def _add_save_op(self) -> None:
        """TensorFlow's loaders insist on one. The core has no such op, so it is spelled out."""
        nodes, (path, _, _, *values) = self._meta.graph_def.node, self._save_inputs
        name, done = map(self.graph.unique_name, ("save/SaveV2", "save/done"))
        types: list[Any] = [x.dtype.as_datatype_enum for x in values]
        inputs = [x.name for x in self._save_inputs]
        nodes.add(name=name, op="SaveV2", input=inputs).attr["dtypes"].list.type.extend(types)
        finish = nodes.add(name=done, op="Identity", input=[path.name, f"^{name}"])
        finish.attr["T"].type = DT_STRING
        self._meta.saver_def.save_tensor_name, self._meta.saver_def.version = f"{done}:0", Saver.V2
