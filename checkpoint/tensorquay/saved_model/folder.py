"""A SavedModel's directory, beyond which nothing that the model names may be read."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeAlias
from urllib.parse import unquote

from google.protobuf.message import DecodeError

from tensorquay.bundle import names, state_file
from tensorquay.bundle.stored import Bundle
from tensorquay_core.schemas.saved_model_pb2 import AssetFile, MetaGraph, SavedModel
from tensorquay_fs import Location, Stat, errors, locate
from tensorquay_fs.registry import PathLike

BINARY, TEXT = "saved_model.pb", "saved_model.pbtxt"
ASSETS = "assets"
SERVING = "serve"
EXPORT_MARK = "_TENSORQUAY_EXPORT/"
"""Begins a key that only one export's checkpoint has, and that its graph restores. So in every
reader, that graph fails with any other export's weights."""

Tags: TypeAlias = str | Iterable[str] | None

MAX_GRAPH_SIZE = 2**31 - 1  # Protobuf's own limit.
_MAX_TEXT_SIZE = 1 << 28
_UNPACKED_ASSET = re.compile(r"\[type\.googleapis\.com/tensorflow\.AssetFileDef\]")
_ASSET_COLLECTION = "saved_model_assets"


def variables_prefix(directory: Location) -> Location:
    return directory / "variables" / "variables"


def directory_of(url: PathLike) -> Location:
    given = locate(url)
    return given.parent if given.name in (BINARY, TEXT) else given


def graph_files(directory: Location) -> list[Stat]:
    """Return whichever of the files that make a directory a SavedModel are there."""
    return [stat for name in (BINARY, TEXT) if (stat := (directory / name).find())]


def is_saved_model(url: PathLike) -> bool:
    try:
        return bool(graph_files(directory_of(url)))
    except (errors.FailedPreconditionError, errors.PermissionDeniedError):
        return False  # It is a file, or a prefix on a store that denies what is absent.


class Folder:
    """Opening one reads only its graphs."""

    def __init__(self, url: PathLike) -> None:
        self.directory = directory_of(url)
        self.check_links([self.directory / BINARY, self.directory / TEXT])
        self.file = self.directory / BINARY
        try:
            self.data, self._stat = self.file.read(MAX_GRAPH_SIZE)
        except errors.NotFoundError:
            self.file = self.directory / TEXT
            try:
                self.data, self._stat = self.file.read(_MAX_TEXT_SIZE)
            except errors.NotFoundError:
                raise errors.NotFoundError(self._describe_absence()) from None
        self.proto = _parse(self.data, self.file)

    def meta_graph(self, tags: Tags) -> MetaGraph:
        """Return the graph with exactly these tags. By default, the only one or that to serve."""
        graphs = self.proto.meta_graphs
        if tags is None and len(graphs) == 1:
            return graphs[0]
        listed = [SERVING] if tags is None else tags.split(",") if isinstance(tags, str) else tags
        wanted = {tag.strip() for tag in listed}
        for graph in graphs:
            if set(graph.meta_info_def.tags) == wanted:
                return graph
        present = " and ".join(str(sorted(graph.meta_info_def.tags)) for graph in graphs)
        raise errors.NotFoundError(
            f"{self.directory.url!r} has no graph tagged {sorted(wanted)}, only {present}"
        )

    def is_at(self, directory: Location) -> bool:
        if directory.backend.on_disk and self.directory.backend.on_disk:
            return directory.resolved().path == self.directory.resolved().path
        return directory == self.directory

    def was_replaced(self) -> bool:
        """Tell whether the graphs are no longer those that were read."""
        now, then = self.file.find(), self._stat
        if now is None or now.version != then.version:
            return True
        return now.version is None and now.mtime_ns != then.mtime_ns

    def open_variables(self) -> Bundle | None:
        prefix = variables_prefix(self.directory)
        self.check_links([prefix + names.INDEX_SUFFIX])
        try:
            bundle = Bundle(prefix)
        except errors.NotFoundError:
            return None
        shards = {piece.shard for entry in bundle.entries.values() for _, piece in entry.parts()}
        self.check_links([bundle.file_of(shard) for shard in shards])
        return bundle

    def asset_path(self, filename: str) -> bytes:
        """Return what a graph is given to read an asset by."""
        path = os.fsencode(f"{self.directory.url}/{ASSETS}/{filename}")
        self.resolve(path)
        return path

    def resolve(self, path: bytes) -> Location:
        """Return the file that a graph means by `path`, if that lies inside the folder."""
        spelled, root = os.fsdecode(path), f"{self.directory.url}/"
        parts = spelled.removeprefix(root).split("/")
        if not spelled.startswith(root) or not all(map(is_plain_name, parts)):
            raise errors.PermissionDeniedError(
                f"a model may read only its own folder, and {spelled!r} is not a file in it"
            )
        file = self.directory
        for part in parts:
            file /= part
        self.check_links([file])
        return file

    def check_links(self, files: Sequence[Location]) -> None:
        """Refuse symbolic links that lead out of the folder, which an archive may have held."""
        if not (real_directory := self.directory.real_path()):
            return
        homes = [Path(real_directory)]
        # In a Hugging Face cache every file is a link into the repository's own `blobs`.
        homes += [x.with_name("blobs") for x in homes[0].parents if x.name == "snapshots"]
        inside = tuple(os.path.join(home, "") for home in homes)
        for file in files:
            if not (file.real_path() or "").startswith(inside):
                raise errors.PermissionDeniedError(
                    f"a model may read only its own folder, and {file.url!r} is a link out of it"
                )

    def _describe_absence(self) -> str:
        message = f"there is no SavedModel at {self.directory.url!r}: it has no {BINARY}"
        try:
            listed = self.directory.names()
        except errors.OpError:
            return message
        # TensorFlow Serving and Estimators keep one model in each numbered directory.
        versions = [name for name, is_directory in listed if is_directory and name.isdecimal()]
        if not versions:
            return message
        return (
            f"{message}. Name a version, such as {(self.directory / max(versions, key=int)).url!r}"
        )


def assets_of(meta_graph: MetaGraph) -> list[AssetFile]:
    if meta_graph.asset_file_def or _ASSET_COLLECTION not in meta_graph.collection_def:
        return list(meta_graph.asset_file_def)
    try:
        packed = meta_graph.collection_def[_ASSET_COLLECTION].any_list.value
        return [AssetFile.FromString(entry.value) for entry in packed]
    except DecodeError as error:
        raise errors.DataLossError(f"the model's list of assets is damaged: {error}") from error


def is_plain_name(name: str) -> bool:
    # A store that is reached over HTTP may decode escapes, and Windows has drives and backslashes.
    decoded = unquote(name)
    forbidden = "/\\\0:" if os.name == "nt" else "/\\\0"
    return bool(decoded.strip(". ")) and not any(mark in decoded for mark in forbidden)


def _parse(data: bytearray, file: Location) -> SavedModel:
    proto = SavedModel()
    try:
        if file.name == BINARY:
            proto.ParseFromString(memoryview(data))  # type: ignore[arg-type]
        else:
            _parse_text(state_file.edited_text(data), proto)
    except (DecodeError, ValueError, RecursionError) as error:
        pointer = data.startswith(b"version https://git-lfs")
        reason = "it is a Git LFS pointer; run `git lfs pull`" if pointer else str(error)[:200]
        raise errors.DataLossError(f"{file.url!r} is not a SavedModel: {reason}") from None
    if not proto.meta_graphs:
        raise errors.DataLossError(f"{file.url!r} holds no graph")
    return proto


def _parse_text(text: str, proto: SavedModel) -> None:
    from google.protobuf import text_format

    try:
        text_format.Merge(_UNPACKED_ASSET.sub("asset", text), proto, allow_unknown_field=True)
    except text_format.ParseError as error:
        raise ValueError(error) from None
    for graph in proto.meta_graphs:
        for collection in graph.collection_def.values():
            for entry in collection.any_list.value:
                if entry.HasField("asset"):
                    entry.type_url = "type.googleapis.com/tensorflow.AssetFileDef"
                    entry.value = entry.asset.SerializeToString()
                    entry.ClearField("asset")
