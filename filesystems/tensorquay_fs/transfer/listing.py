"""Listing directories and whole trees."""

import itertools
import operator
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from tensorquay_fs import errors
from tensorquay_fs.backend import Ability, Stat
from tensorquay_fs.location import Location
from tensorquay_fs.transfer.parallel import parallel_map

T = TypeVar("T")
R = TypeVar("R")


def map_requests(request: Callable[[T], R], items: Sequence[T], store: Location) -> list[R]:
    """Make a small request for each item, in parallel if the store is remote."""
    limits = store.backend.limits
    return parallel_map(request, items, limits.small_workers if limits.remote else 1)


def outcome(request: Callable[[T], R], item: T) -> R | errors.OpError:
    """For a request that is made before it is known to matter."""
    try:
        return request(item)
    except errors.OpError as error:
        return error


def list_tree(root: Location, *, follow_links: bool = False) -> list[Stat]:
    """Describe what is below a directory. Directories that only their files imply may be absent."""
    if root.can(Ability.RECURSIVE_LIST) and root.parent != root and (found := root.descendants()):
        return found

    def children(directory: Stat) -> list[Stat]:
        if directory.is_link and (link := root.backend.disk_path(directory.path)):
            _refuse_cycle(link)
        try:
            return root.at(directory.path).children()
        except errors.NotFoundError:  # Deleted since its parent was listed.
            return []

    found, level = [], root.children()
    while level:
        found += level
        inner = [stat for stat in level if stat.is_directory and (follow_links or not stat.is_link)]
        level = list(itertools.chain.from_iterable(map_requests(children, inner, root)))
    return found


def list_or_describe(location: Location, listing: Callable[[Location], list[Stat]]) -> list[Stat]:
    """List a directory, or describe a file itself, as `ls` does."""
    try:
        return listing(location)
    except (errors.NotFoundError, errors.FailedPreconditionError):
        if (found := location.stat()).is_directory:
            raise
        return [found]


def survey(root: Location, listing: Callable[[Location], list[Stat]] = list_tree) -> list[Stat]:
    """Describe a file, or a directory and then all below it, asking about both at once."""
    requests: list[Callable[[], Any]] = [root.find_file, lambda: outcome(listing, root)]
    found, below = map_requests(operator.call, requests, root)
    if found and not found.is_directory:
        return [found]
    if isinstance(below, errors.OpError):
        raise below
    return [found or Stat(root.path, is_directory=True), *below]


def _refuse_cycle(link: str) -> None:
    if any(os.path.samefile(link, parent) for parent in Path(link).absolute().parents):
        raise errors.FailedPreconditionError(
            f"the link {link!r} leads to a directory that holds it"
        )
