"""One graph of a SavedModel, and the parts of it that its signatures and its start-up name."""

from collections.abc import Sequence

from tensorquay.saved_model.folder import assets_of
from tensorquay_core.graph import importer
from tensorquay_core.graph.attr_protos import decode_dtype
from tensorquay_core.graph.graph import Body, Operation, SymbolicTensor
from tensorquay_core.ops import table
from tensorquay_core.ops.call import Call
from tensorquay_core.schemas.saved_model_pb2 import MetaGraph, SignatureDef, TensorInfo
from tensorquay_core.schemas.tensor_pb2 import DT_INT64
from tensorquay_fs import errors

DEFAULT_SIGNATURE = "serving_default"
INIT_SIGNATURE = "__saved_model_init_op"
_NOT_CALLABLE = (INIT_SIGNATURE, "__saved_model_train_op")
MAIN_OP = "saved_model_main_op"
_INIT_COLLECTIONS = (MAIN_OP, "legacy_init_op")


def components(info: TensorInfo) -> list[TensorInfo]:
    """Return the plain tensors that a signature's input or output consists of."""
    if info.HasField("coo_sparse"):
        sparse = info.coo_sparse
        return [
            TensorInfo(name=name, dtype=dtype, tensor_shape={"dim": [{"size": -1}] * rank})
            for name, dtype, rank in [
                (sparse.indices_tensor_name, DT_INT64, 2),
                (sparse.values_tensor_name, info.dtype, 1),
                (sparse.dense_shape_tensor_name, DT_INT64, 1),
            ]
        ]
    if info.HasField("composite_tensor"):
        return [part for inner in info.composite_tensor.components for part in components(inner)]
    return [info]


class ModelGraph:
    """Making one is quick: a node is decoded only when it is used."""

    def __init__(self, meta_graph: MetaGraph) -> None:
        self.meta_graph = meta_graph
        self.graph = importer.load_graph(meta_graph.graph_def)
        self.signatures: dict[str, SignatureDef] = {
            name: meta_graph.signature_def[name]
            for name in sorted(meta_graph.signature_def)
            if name not in _NOT_CALLABLE
        }
        self.assets = [(self.tensor(x.tensor_info.name), x.filename) for x in assets_of(meta_graph)]
        self._stand_ins: dict[str, SymbolicTensor] = {}

    def operation(self, name: str) -> Operation:
        """Return an op by its name or by that of one of its outputs."""
        return self.graph.get_operation_by_name(name.partition(":")[0])

    def tensor(self, name: str) -> SymbolicTensor:
        """Unlike the graph's own method, this also finds the outputs of unsupported ops."""
        index = name.partition(":")[2] or "0"
        if not index.isdecimal():
            raise errors.InvalidArgumentError(f"{name!r} is not the name of a tensor")
        return self.operation(name).output(int(index))

    def body(self, signature: str) -> Body:
        """Return what a signature runs. Its inputs and outputs are in the order of their names."""
        definition = self.signatures[signature]
        inputs, outputs = (
            [part for name in sorted(infos) for part in components(infos[name])]
            for infos in (definition.inputs, definition.outputs)
        )
        return Body(list(map(self._feed, inputs)), [self.tensor(info.name) for info in outputs])

    def init_steps(self) -> list[Operation]:
        """Return the independent parts of the op that runs once after the variables are read."""
        meta = self.meta_graph
        if INIT_SIGNATURE in meta.signature_def:
            names = [info.name for info in meta.signature_def[INIT_SIGNATURE].outputs.values()]
        else:
            present = [
                meta.collection_def[x] for x in _INIT_COLLECTIONS if x in meta.collection_def
            ]
            names = list(present[0].node_list.value) if present else []
        return _ungrouped(list(map(self.operation, names)))

    def operations(self, body: Body) -> list[Operation]:
        """Return the top-level ops that `body` runs, given that assets are fed."""
        return body._replace(inputs=[*body.inputs, *(x for x, _ in self.assets)]).operations()

    def needed_ops(self, signature: str) -> list[Operation]:
        """Return the top-level ops that run a signature or fill its tables."""
        ops = self.operations(self.body(signature))
        own = {op for op in ops if op.type != "Const"}
        for step in self.init_steps():
            needed = self.operations(Body([], [], [step]))
            if not own.isdisjoint(needed):
                ops += needed
        return ops

    def _feed(self, info: TensorInfo) -> SymbolicTensor:
        """Return the tensor to feed. The op that it comes from never runs, so it may be unknown."""
        x = self.tensor(info.name)
        if x.op.type in x.op.library or table.find(x.op.type):
            return x
        if x.name not in self._stand_ins:
            stand_in = Operation(self.graph, x.op.name, "Placeholder")
            stand_in.define(
                Call(table.lookup("Placeholder"), {"dtype": decode_dtype(info.dtype)}), []
            )
            self._stand_ins[x.name] = stand_in.output(0)
            for op in self.graph.operations.values():
                op.inputs = [stand_in.output(0) if y is x else y for y in op.inputs]
        return self._stand_ins[x.name]


def _ungrouped(ops: Sequence[Operation]) -> list[Operation]:
    """Replace each NoOp by what it waits for."""
    pending, seen, found = list(reversed(ops)), set(), []
    while pending:
        if (op := pending.pop()) not in seen:
            seen.add(op)
            if op.type == "NoOp":
                pending += reversed(op.control_inputs)
            else:
                found.append(op)
    return found
