"""`listdir` and `walk`, and the listings that a remote walk makes ahead of itself."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator

from tensorquay_fs import errors
from tensorquay_fs.gfile.operations import join
from tensorquay_fs.location import UNREACHABLE_NAMES, Location
from tensorquay_fs.registry import PathLike, locate, spell
from tensorquay_fs.transfer import retry
from tensorquay_fs.transfer.listing import map_requests, outcome

Entries = list[tuple[str, bool]]
"""Sorted names, each with whether it is a directory."""
_Visit = tuple[str, list[str], list[str]]
_FRESH_SECONDS = 1.0


def entries(directory: Location) -> Entries:
    try:
        found = directory.names()
    except errors.FailedPreconditionError:
        if directory.stat().is_directory:
            raise
        raise errors.NotFoundError(f"{directory.url!r} is a file, not a directory") from None
    return _in_order(found)


def _in_order(found: Iterable[tuple[str, bool]]) -> Entries:
    return sorted([entry for entry in found if entry[0] not in UNREACHABLE_NAMES])


def listdir(path: PathLike) -> list[str]:
    """List the names in a directory, sorted."""
    return list(dict(entries(locate(path))))


class ListingsAhead:
    """Lists a walk's next remote directories together, unless its caller may be changing them."""

    def __init__(self) -> None:
        self._ready: dict[Location, Entries | errors.OpError] = {}
        self._changes, self._listed_at = retry.changes, time.monotonic()
        self._is_quiet = True

    def start_at(self, top: Location) -> None:
        """List the whole tree now, if one request does that."""
        stats = outcome(Location.descendants_if_few, top)
        if isinstance(stats, errors.OpError):
            # A policy can allow listings only by directory.
            self._ready = {} if isinstance(stats, errors.PermissionDeniedError) else {top: stats}
        elif stats is not None:
            found: dict[str, set[tuple[str, bool]]] = {top.path: set()}
            for stat in stats:
                path, is_directory = stat.path, stat.is_directory
                if is_directory:
                    found.setdefault(path, set())
                while len(path) > len(top.path):
                    path, name = top.backend.split(path)
                    found.setdefault(path, set()).add((name, is_directory))
                    is_directory = True
            self._ready = {top.at(path): _in_order(names) for path, names in found.items()}
        self._listed_at = time.monotonic()

    def take(self, directory: Location, upcoming: Iterable[Location]) -> Entries | errors.OpError:
        if retry.changes != self._changes or time.monotonic() > self._listed_at + _FRESH_SECONDS:
            self._ready, self._is_quiet = {}, False
        if directory not in self._ready:
            limits = directory.backend.limits
            more = limits.concurrency - 1 if limits.remote and self._is_quiet else 0
            batch = [directory, *itertools.islice(upcoming, more)]
            batch = [each for each in batch if each not in self._ready]
            listings = map_requests(lambda each: outcome(entries, each), batch, directory)
            self._ready |= zip(batch, listings, strict=True)
            self._listed_at = time.monotonic()
        return self._ready.pop(directory)


def walk(
    top: PathLike, topdown: bool = True, onerror: Callable[[errors.OpError], object] | None = None
) -> Iterator[_Visit]:
    """Yield each directory with the names of its directories and files, following links.

    A missing directory is skipped, and other errors are raised; `onerror` gets both instead.
    """
    stack: list[tuple[str, Location] | _Visit] = [(spell(top), root := locate(top))]
    listings = ListingsAhead()
    listings.start_at(root)
    while stack:
        item = stack.pop()
        if len(item) == 3:  # A visit that was waiting for its directories.
            yield item
            continue
        spelled, directory = item
        found = listings.take(directory, (x[1] for x in reversed(stack) if len(x) == 2))
        if isinstance(found, errors.OpError):
            if onerror:
                onerror(found)
            elif not isinstance(found, errors.NotFoundError):
                raise found
            continue
        inner = [name for name, is_directory in found if is_directory]
        visit = (spelled, inner, [name for name, is_directory in found if not is_directory])
        if topdown:
            yield visit
        else:
            stack.append(visit)
        stack += [(join(spelled, name), directory / name) for name in reversed(inner)]
