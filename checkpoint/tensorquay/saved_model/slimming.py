"""Copies a SavedModel without its optimizer slots, or with its variables in other shards."""

import contextlib
from typing import NamedTuple

from tensorquay.bundle import names
from tensorquay.bundle.shards import Piece
from tensorquay.bundle.sources import StringSource
from tensorquay.bundle.stored import Stored
from tensorquay.conversion.rewriting import Changes, Rewrite
from tensorquay.saved_model import publishing, surgery
from tensorquay.saved_model.folder import BINARY, EXPORT_MARK, TEXT, Folder, variables_prefix
from tensorquay.saving import Plan
from tensorquay.sharding.policies import MaxShardSizePolicy
from tensorquay.trees import object_graph, slots
from tensorquay.trees.keys import OBJECT_GRAPH_KEY
from tensorquay_core.schemas.bundle_pb2 import ObjectGraph
from tensorquay_fs import Location, Stat, errors
from tensorquay_fs.transfer import listing, trees


class Report(NamedTuple):
    tensors: int = 0
    dropped: int = 0
    slots_in_use: int = 0
    """Slots that stay, because a signature or a function of the model uses them."""


def copy_model(
    source: Folder, target: Location, drop_slots: bool, max_shard_size: int | None, overwrite: bool
) -> Report:
    if source.is_at(target):
        raise errors.InvalidArgumentError(
            "a SavedModel is not rewritten in place: name a new directory"
        )
    if not overwrite:
        publishing.check_vacant(target)
    contents = publishing.Contents(
        source.file.name, source.data, None, _other_files(source, target)
    )
    report = Report()
    with source.open_variables() or contextlib.nullcontext() as stored:
        if stored is not None:
            found = slots.slot_keys(stored) if drop_slots else set()
            graph = object_graph.read(stored)
            dropped = set(found)
            for meta in source.proto.meta_graphs if found else ():
                dropped -= surgery.keys_in_use(meta, graph)
            marks = [key for key in stored.entries if key.startswith(EXPORT_MARK)]
            plan = _plan_variables(source, stored, dropped, target, max_shard_size)
            contents = contents._replace(variables=plan, marks=marks)
            if dropped:
                contents = contents._replace(
                    graph_name=BINARY, graph=_without(source, dropped, graph)
                )
            kept = stored.entries.keys() - dropped - {OBJECT_GRAPH_KEY, *marks}
            report = Report(len(kept), len(dropped), len(found - dropped))
        if source.was_replaced():  # The variables that are open may be another model's.
            raise errors.AbortedError(f"{source.directory.url!r} was overwritten while it was read")
        publishing.publish(target, contents, overwrite)
    return report


def _other_files(source: Folder, target: Location) -> dict[Location, tuple[Location, Stat]]:
    directory, files = source.directory, {}
    replaced = {directory / name for name in (BINARY, TEXT, publishing.FINGERPRINT)}
    for stat in listing.list_tree(directory, follow_links=True):
        file, copy = directory.at(stat.path), target
        if (
            stat.is_directory
            or file in replaced
            or names.without_suffix(file) == variables_prefix(directory)
        ):
            continue
        source.check_links([file])
        for name in trees.check_inside(directory, stat):
            copy = trees.child(copy, name)
        files[copy] = file, stat
    return files


def _plan_variables(
    source: Folder, stored: Stored, dropped: set[str], target: Location, max_shard_size: int | None
) -> Plan:
    prefix = variables_prefix(target)
    flat = Rewrite(stored, Changes(drop=sorted(dropped))).flat(prefix)
    if dropped and any(meta.HasField("object_graph_def") for meta in source.proto.meta_graphs):
        # TensorFlow walks both graphs of objects together, so their edges must stay alike.
        at = [piece.key for piece in flat.pieces].index(OBJECT_GRAPH_KEY)
        graph: ObjectGraph = object_graph.read(stored)
        surgery.unlink(graph, surgery.node_ids(graph, dropped))
        encoded = object_graph.without(graph.SerializeToString(), dropped)
        flat.pieces[at] = Piece(OBJECT_GRAPH_KEY, StringSource([encoded], ()))
    return Plan.of(
        prefix, flat, None if max_shard_size is None else MaxShardSizePolicy(max_shard_size)
    )


def _without(source: Folder, dropped: set[str], graph: ObjectGraph) -> bytes:
    for meta in source.proto.meta_graphs:
        if source.file.name == TEXT and meta.HasField("object_graph_def"):
            # Unlike the binary format, text does not keep the fields that we have no name for.
            raise errors.UnimplementedError(f"a TensorFlow 2 model in {TEXT} cannot be stripped")
        surgery.forget(meta, dropped, graph)
    return source.proto.SerializeToString()
