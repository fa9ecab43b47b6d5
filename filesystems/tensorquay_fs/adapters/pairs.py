"""Checks and carries out the copies and moves that fsspec has worked out."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tensorquay_fs import errors
from tensorquay_fs.backend import Stat
from tensorquay_fs.location import Location
from tensorquay_fs.transfer import progress, trees
from tensorquay_fs.transfer.copying import Copy, Watcher, copy_files
from tensorquay_fs.transfer.listing import map_requests

Pair = tuple[Location, Location]
"""A source and its target."""


def real_moves(pairs: list[Pair]) -> list[Pair]:
    """Leave out what is in its place already, and refuse moves that would undo each other."""
    resolved = {pair: (pair[0].resolved(), pair[1].resolved()) for pair in pairs}
    sources = {source for source, _ in resolved.values()}
    moves = {
        pair: target for pair, (source, target) in resolved.items() if not _same(source, target)
    }
    taken = set()
    for (source, target), place in moves.items():
        problem = f"cannot move {source.url!r} to {target.url!r}"
        if place in taken:
            raise errors.InvalidArgumentError(f"{problem}: another source goes there too")
        taken.add(place)
        while place not in sources and place != place.parent:
            place = place.parent
        if place in sources:
            raise errors.InvalidArgumentError(f"{problem}, which is a source or inside one")
    return list(moves)


def _same(source: Location, target: Location) -> bool:
    if source.backend.on_disk:  # A disk may ignore the case of names.
        with contextlib.suppress(OSError):
            return os.path.samefile(source.path, target.path)
    return source == target


def copy_pairs(
    pairs: list[Pair], describe: Callable[[Location], Stat], callback: Any = None
) -> list[Stat]:
    """Returns what the sources were. `callback` counts the pairs, and its branches their bytes."""
    if not pairs:
        return []
    sources, store = [source for source, _ in pairs], pairs[0][1]
    stats = map_requests(describe, sources, sources[0])
    copies = [Copy(pair[0], stat, pair[1]) for pair, stat in zip(pairs, stats, strict=True)]
    files = [copy for copy in copies if not copy.stat.is_directory]
    directories = {copy.target for copy in copies if copy.stat.is_directory}
    trees.prepare_directories(directories, {copy.target.parent for copy in files}, store)
    if callback:
        callback.set_size(len(copies))
        callback.relative_update(len(copies) - len(files))
    copy_files(files, _watcher(callback) if callback else contextlib.nullcontext)
    return stats


def _watcher(callback: Any) -> Watcher:
    lock = threading.Lock()  # fsspec's own filesystems call from one thread.

    @contextlib.contextmanager
    def around(copy: Copy) -> Iterator[None]:
        def update(done: int, _: int) -> None:
            with lock:
                branch.absolute_update(done)

        with lock:
            branch = callback.branched(copy.source.path, copy.target.path)
            branch.set_size(copy.stat.size)
        try:
            with progress.watch(update):
                yield
        finally:
            with lock:
                branch.close()
        with lock:
            callback.relative_update()

    return around
