"""What `inspect` reports of a SavedModel."""

from typing import Any

from tensorquay.cli import output
from tensorquay.saved_model.folder import Folder, assets_of


def describe(folder: Folder) -> dict[str, Any]:
    """Return what `inspect` reports beyond the variables. It fetches none of them."""
    from tensorquay.saved_model.graphs import ModelGraph
    from tensorquay.saved_model.signatures import specs
    from tensorquay_core.graph.importer import unsupported_ops

    def tensors(infos: Any) -> dict[str, Any]:
        return {k: {"dtype": x.dtype.name, "shape": x.shape} for k, x in specs(infos).items()}

    graphs, assets = [], {}
    for meta in folder.proto.meta_graphs:
        graph = ModelGraph(meta)
        signatures = {
            name: {
                "inputs": tensors(definition.inputs),
                "outputs": tensors(definition.outputs),
                "unsupported_ops": unsupported_ops(graph.needed_ops(name)),
            }
            for name, definition in graph.signatures.items()
        }
        info = meta.meta_info_def
        graphs.append(
            {
                "tags": list(info.tags),
                "tensorflow": info.tensorflow_version,
                "signatures": signatures,
            }
        )
        for asset in assets_of(meta):
            stat = folder.resolve(folder.asset_path(asset.filename)).find()
            assets[asset.filename] = stat and stat.size
    return {"graphs": graphs, "graph_bytes": len(folder.data), "assets": assets}


def print_description(report: dict[str, Any]) -> None:
    for graph in report["graphs"]:
        writer = graph["tensorflow"] and f" (TensorFlow {graph['tensorflow']})"
        output.print_line(f"tags: {', '.join(graph['tags'])}{writer}")
        for name, signature in graph["signatures"].items():
            output.print_line(f"  signature {name}")
            for side in ("input", "output"):
                for key, x in signature[f"{side}s"].items():
                    shape = "of any shape" if x["shape"] is None else list(x["shape"])
                    output.print_line(f"    {side} {key}: {x['dtype']} {shape}")
            if signature["unsupported_ops"]:
                output.print_line(f"    unsupported ops: {', '.join(signature['unsupported_ops'])}")
    output.print_line(f"graph: {output.human_size(report['graph_bytes'])}")
    for name, size in report["assets"].items():
        output.print_line(f"asset {name}: {'missing' if size is None else output.human_size(size)}")
