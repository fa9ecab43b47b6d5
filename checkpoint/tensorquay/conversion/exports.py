"""Writes named tensors as safetensors or as .npz. A file appears whole or not at all."""

import bisect
import itertools
import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import PureWindowsPath
from typing import IO, cast

import numpy as np
from numpy.lib import format as npy

from tensorquay.bundle import foreign, safetensors
from tensorquay.bundle.shard_files import removed_on_failure
from tensorquay.bundle.sources import ArraySource, Source
from tensorquay.trees.keys import OBJECT_GRAPH_KEY
from tensorquay_core import dtypes
from tensorquay_fs import Location, errors
from tensorquay_fs.backend import Chunk
from tensorquay_fs.transfer import progress
from tensorquay_fs.transfer.upload import FileWrite, write_files
from tensorquay_fs.transfer.writer import Writer

_SAFETENSORS_TYPES = {ours: theirs for theirs, ours in safetensors.DTYPES.items()}
_LONGEST_NAME = 8192
_SURROGATE = re.compile("[\ud800-\udfff]")


def check_names(form: str, names: Iterable[str], allowed: Callable[[str], bool]) -> None:
    for name in names:
        if len(name) > _LONGEST_NAME or _SURROGATE.search(name) or not allowed(name):
            raise errors.InvalidArgumentError(
                f"{form} cannot hold a tensor named {name[:200]!r}. Rename it or drop it"
            )


def is_member_name(name: str) -> bool:
    """A zip file's names end at a NUL, and must not lead out of where it is unpacked."""
    path = PureWindowsPath(f"{name}.npy")
    return not ("\0" in name or path.anchor or ".." in path.parts or name == OBJECT_GRAPH_KEY)


def write_safetensors(
    target: Location,
    tensors: Mapping[str, Source],
    metadata: Mapping[str, str],
    max_shard_size: int | None = None,
) -> Location:
    """Write one file or, past `max_shard_size`, several and an index. Returns the one to open."""
    check_names("safetensors", tensors, lambda name: name != safetensors.METADATA_KEY)
    for name, source in tensors.items():
        if source.dtype.name not in _SAFETENSORS_TYPES:
            raise _unsupported("safetensors", name, source)
    shards, index = _whole_tensors(tensors, max_shard_size), foreign.index_of(target)
    # Several files cannot be replaced in one step, and a mix of two models would look whole.
    if old := index if index.find() else len(shards) > 1 and target.find() and target:
        raise errors.FailedPreconditionError(
            f"{old.url!r} exists, and sharded safetensors cannot be replaced safely. "
            "Write to a new directory"
        )
    target.parent.make_directories()
    if len(shards) == 1:
        write_files([_safetensors_file(target, shards[0], metadata)])
        return target
    stem = target.name[: -len(foreign.SAFETENSORS)]
    files = {
        f"{stem}-{number:05d}-of-{len(shards):05d}{foreign.SAFETENSORS}": shard
        for number, shard in enumerate(shards, 1)
    }
    writes = [_safetensors_file(target.parent / name, files[name], metadata) for name in files]
    with removed_on_failure(writes):
        write_files(writes)
    contents = {
        "metadata": {"total_size": sum(source.size for source in tensors.values())},
        "weight_map": {name: file for file, shard in files.items() for name in shard},
    }
    with progress.watch(None):
        index.write(json.dumps(contents, indent=2).encode())
    return index


def _whole_tensors(tensors: Mapping[str, Source], limit: int | None) -> list[dict[str, Source]]:
    """Fill shards in order. The format has no slices, so a larger tensor gets its own."""
    shards, size = [dict[str, Source]()], 0
    for name, source in tensors.items():
        if limit is not None and shards[-1] and size + source.size > limit:
            shards.append({})
            size = 0
        shards[-1][name], size = source, size + source.size
    return shards


def _safetensors_file(
    target: Location, tensors: Mapping[str, Source], metadata: Mapping[str, str]
) -> FileWrite:
    header: dict[str, object] = {safetensors.METADATA_KEY: metadata}
    sources, offset = [], 0
    # Widest first, so that each tensor is aligned for readers that map the file.
    for name, source in sorted(tensors.items(), key=lambda item: -item[1].dtype.size):
        header[name] = {
            "dtype": _SAFETENSORS_TYPES[source.dtype.name],
            "shape": source.shape,
            "data_offsets": (offset, offset := offset + source.size),
        }
        sources.append(source)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > safetensors.MAX_HEADER_SIZE:
        raise errors.ResourceExhaustedError("one safetensors file cannot list so many tensors")
    start = np.frombuffer(len(text).to_bytes(safetensors.LENGTH_SIZE, "little") + text, np.uint8)
    sources.insert(0, ArraySource(start, dtypes.uint8))
    edges = [0, *itertools.accumulate(source.size for source in sources)]

    def chunks(start: int, stop: int) -> Iterator[Chunk]:
        for at in range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop)):
            offset = edges[at]
            yield from sources[at].chunks(max(start - offset, 0), min(stop, edges[at + 1]) - offset)

    return FileWrite(target, edges[-1], chunks)


class _Sink:
    """What `zipfile` needs of a file, without the `flush` that would publish half of one."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    def write(self, data: Chunk) -> int:
        self._writer.write(data)
        return len(data)

    def flush(self) -> None:
        pass


def write_npz(target: Location, tensors: Mapping[str, Source]) -> Location:
    check_names(".npz", tensors, is_member_name)
    for name, source in tensors.items():
        held = source.dtype.numpy
        if held.hasobject or held.type.__module__ != "numpy":
            raise _unsupported(".npz", name, source)
    target.parent.make_directories()
    progress.report(planned=sum(source.size for source in tensors.values()))
    writer = Writer(target)
    try:
        with zipfile.ZipFile(cast(IO[bytes], _Sink(writer)), "w") as archive:
            for name, source in tensors.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    _write_npy(member, source)
        writer.close()
    finally:
        writer.abort()
    return target


def _write_npy(file: IO[bytes], source: Source) -> None:
    descr = npy.dtype_to_descr(source.dtype.numpy)
    npy.write_array_header_1_0(
        file, {"descr": descr, "fortran_order": False, "shape": source.shape}
    )
    for chunk in source.chunks(0, source.size):
        file.write(chunk)
        progress.report(done=len(chunk))


def _unsupported(form: str, name: str, source: Source) -> errors.InvalidArgumentError:
    remedy = "Cast it or drop it" if source.dtype.is_floating else "Drop it"
    return errors.InvalidArgumentError(f"{form} cannot hold {name!r}, of {source.dtype}. {remedy}")
