"""Making, copying and deleting whole directories."""

import contextlib
import functools
import os
from collections.abc import Sequence
from pathlib import Path

from tensorquay_fs import errors
from tensorquay_fs.backend import Ability, Stat
from tensorquay_fs.location import Location, delete_files, not_a_directory
from tensorquay_fs.transfer.copying import Copy, copy_files
from tensorquay_fs.transfer.listing import list_or_describe, list_tree, map_requests, survey
from tensorquay_fs.transfer.retry import persistently


def make_directory(directory: Location) -> None:
    """Make a directory and its parents, so that it is found even while empty if the store can."""
    if directory.can(Ability.DIRECTORIES):
        directory.make_directories()
    elif (found := directory.find()) is None:
        _mkdir(directory)
    elif not found.is_directory:
        raise not_a_directory(directory.url)


def copy_tree(source: Location, target: Location, *, overwrite: bool = True) -> list[Stat]:
    """Copy what is in one directory into another, which is made if need be. Follows links.

    Returns what was copied. Names and clashes are checked before anything is written.
    """
    everything = functools.partial(list_tree, follow_links=True)
    entries = list_or_describe(source, everything)
    if entries and entries[0].path == source.path:
        raise not_a_directory(source.url)
    copies, directories = [], set()
    for stat in entries:
        copy = functools.reduce(child, check_inside(source, stat), target)
        if stat.is_directory:
            directories.add(copy)
        else:
            copies.append(Copy(source.at(stat.path), stat, copy))
    with contextlib.suppress(errors.NotFoundError):
        found, *inside = [target.find_file()] if overwrite else survey(target, everything)
        if found and not found.is_directory:
            raise not_a_directory(target.url)
        taken = {stat.path for stat in inside if stat}
        if clash := next((copy.target for copy in copies if copy.target.path in taken), None):
            raise errors.AlreadyExistsError(f"{clash.url!r} already exists")
    prepare_directories({target, *directories}, {copy.target.parent for copy in copies}, target)
    copy_files(copies)
    return entries


def prepare_directories(wanted: set[Location], with_files: set[Location], store: Location) -> None:
    """Make the `wanted` directories, and those that are about to get files, as the store needs."""
    if store.can(Ability.DIRECTORIES):
        needed = sorted(wanted | with_files, key=lambda directory: directory.path)
        map_requests(Location.make_directories, needed, store)
    else:  # Only those that would be empty need a mark.
        implied = with_files | {directory.parent for directory in wanted}
        map_requests(_mkdir, list(wanted - implied), store)


def check_may_empty(root: Location) -> None:
    """Refuse the directories that a slip is far more likely to name than a plan."""
    is_home = root.backend.on_disk and Path(root.path) == Path(os.path.expanduser("~"))
    if is_home or root.parent == root or root.name in (os.curdir, os.pardir):
        what = "the home directory " * is_home + repr(root.url)
        raise errors.InvalidArgumentError(f"refusing to delete {what}: name a directory in it")


def delete_empty_directory(directory: Location) -> None:
    if directory.names():
        raise errors.FailedPreconditionError(f"the directory {directory.url!r} is not empty")
    _remove_directory(directory)


def _remove_directory(directory: Location) -> None:
    """Remove an empty directory, and the unfinished uploads that listings hide in it."""
    if not directory.can(Ability.MKDIR):
        return
    with contextlib.suppress(errors.NotFoundError):
        try:
            persistently("delete", directory.url, directory.backend.rmdir, directory.path)
        except errors.FailedPreconditionError:
            if not (uploads := directory.open_uploads()) or directory.names():
                raise
            for upload in uploads:
                directory.abort_upload(upload)
            persistently("delete", directory.url, directory.backend.rmdir, directory.path)


def delete_listed(store: Location, entries: Sequence[Stat], *, keep_occupied: bool = False) -> None:
    """Delete files, links and then directories, but nothing that one of the links leads to."""
    entries = not_behind_links(store, entries)
    files = [x.path for x in entries if x.is_link or x.version or not x.is_directory]
    by_depth: dict[int, list[Location]] = {}
    for path in (stat.path for stat in entries if stat.is_directory and not stat.is_link):
        if marker := store.backend.marker(path):
            files.append(marker)
        else:
            by_depth.setdefault(len(Path(path).parts), []).append(store.at(path))
    delete_files([store.at(path) for path in files])

    def remove(directory: Location) -> None:
        if not (keep_occupied and directory.can(Ability.DIRECTORIES) and directory.names()):
            _remove_directory(directory)

    for depth in sorted(by_depth, reverse=True):
        map_requests(remove, by_depth[depth], store)


def not_behind_links(store: Location, entries: Sequence[Stat]) -> list[Stat]:
    links = tuple(store.backend.join(s.path, "") for s in entries if s.is_link and s.is_directory)
    return [stat for stat in entries if not stat.path.startswith(links)]


def _mkdir(directory: Location) -> None:
    if directory.can(Ability.MKDIR):
        with contextlib.suppress(errors.AlreadyExistsError):
            persistently("make", directory.url, directory.backend.mkdir, directory.path)


def check_inside(directory: Location, stat: Stat) -> list[str]:
    """Return the names that lead from a directory to an entry. Anyone may have chosen them."""
    names, path = [], stat.path
    while path != directory.path:
        path, name = directory.backend.split(path)
        if name in ("", os.curdir, os.pardir) or "\0" in name:
            raise _unsafe(directory.at(stat.path), name)
        names.append(name)
    return names[::-1]


def child(directory: Location, name: str) -> Location:
    """Join a name from another store, where other characters may be separators or drives."""
    if (inside := directory / name).name != name:
        raise _unsafe(inside, name)
    return inside


def _unsafe(entry: Location, name: str) -> errors.OpError:
    return errors.InvalidArgumentError(f"{entry.url!r} cannot be used: {name!r} is not a safe name")
