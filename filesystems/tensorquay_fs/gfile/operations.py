"""`tf.io.gfile`'s functions. Their parameters keep TensorFlow's names."""

import os
import posixpath
from stat import S_ISDIR
from typing import NamedTuple

from tensorquay_fs import errors
from tensorquay_fs.backend import ABSENT, Ability, Stat
from tensorquay_fs.location import Location
from tensorquay_fs.registry import PathLike, is_plain_path, locate, schemes, spell
from tensorquay_fs.transfer import listing, retry, trees
from tensorquay_fs.transfer.copying import Copy, copy_files


class FileStatistics(NamedTuple):
    length: int
    mtime_nsec: int
    is_directory: bool


def exists(path: PathLike) -> bool:
    """Say whether anything is there. A store that does not answer is an error, never `False`."""
    if is_plain_path(path):  # Resolving it would take longer than the system call.
        try:
            os.stat(path)
        except FileNotFoundError:
            return False
        except (OSError, ValueError):
            pass
        else:
            return True
    return _find(path) is not None


def stat(path: PathLike) -> FileStatistics:
    if is_plain_path(path):
        try:
            raw = os.stat(path)
        except (OSError, ValueError):
            pass
        else:
            is_directory = S_ISDIR(raw.st_mode)
            fields = (0 if is_directory else raw.st_size, raw.st_mtime_ns, is_directory)
            return tuple.__new__(FileStatistics, fields)
    found = _stat(locate(path))
    return FileStatistics(found.size, found.mtime_ns, found.is_directory)


def isdir(path: PathLike) -> bool:
    found = _find(path)
    return found is not None and found.is_directory


def mkdir(path: PathLike) -> None:
    """Make a directory whose parent exists, unless it is there already."""
    directory = locate(path)
    if directory.can(Ability.DIRECTORIES):
        _stat(directory.parent)
    trees.make_directory(directory)


def makedirs(path: PathLike) -> None:
    """Make a directory and its parents, unless they are there already."""
    if spell(path):  # The parent of a bare name is empty.
        trees.make_directory(locate(path))


def remove(path: PathLike) -> None:
    """Delete a file or a link."""
    file = locate(path)
    if _is_real_directory(_stat_entry(file)):
        raise errors.FailedPreconditionError(f"cannot delete {file.url!r}: it is a directory")
    file.delete()


def rmtree(path: PathLike) -> None:
    """Delete a directory with everything in it, or a file. Links are deleted, not followed."""
    root = locate(path)
    trees.check_may_empty(root)
    if root.can(Ability.RECURSIVE_LIST) and not root.can(Ability.DELETE_TREE):
        trees.delete_listed(root, listing.survey(root))
    elif not _is_real_directory(found := root.find() or _stat_link(root)):
        root.delete()
    elif root.can(Ability.DELETE_TREE):
        retry.persistently("delete", root.url, root.backend.delete_tree, root.path)
    else:
        trees.delete_listed(root, [found, *listing.list_tree(root)])


def copy(src: PathLike, dst: PathLike, overwrite: bool = False) -> None:
    """Copy a file, between any two stores."""
    copy_files([plan_copy(locate(src), locate(dst), overwrite)])


def plan_copy(
    source: Location, target: Location, overwrite: bool, found: Stat | None = None
) -> Copy:
    """Check that a file may be copied. `found` describes the source, if that is known."""
    existing = _check_free(target, overwrite)
    found = found or _stat(source)
    if existing and existing.is_directory:
        raise errors.FailedPreconditionError(f"cannot copy to {target.url!r}: it is a directory")
    if found.is_directory:
        raise errors.InvalidArgumentError(f"cannot copy {source.url!r}: it is a directory")
    expect = ABSENT if not overwrite and target.can(Ability.CREATE_IF_ABSENT) else None
    return Copy(source, found, target, expect)


def copytree(src: PathLike, dst: PathLike, overwrite: bool = False) -> None:
    """Copy what is in the directory `src` into `dst`, in parallel. TensorFlow has no such call."""
    trees.copy_tree(locate(src), locate(dst), overwrite=overwrite)


def rename(src: PathLike, dst: PathLike, overwrite: bool = False) -> None:
    """Move a file or a directory within a store. Object stores copy it, then delete it."""
    source, target = locate(src), locate(dst)
    existing = _check_free(target, overwrite)
    action = f"rename {source.url!r} to"
    if source.backend is not target.backend:
        raise errors.UnimplementedError(
            f"cannot {action} {target.url!r}, on another store: copy it"
        )
    for parent in (source.parent, target.parent) if source.can(Ability.DIRECTORIES) else ():
        if not _stat(parent).is_directory:
            raise errors.FailedPreconditionError(f"{parent.url!r} is not a directory")
    found = _stat_entry(source)
    old, new = (end.parent.resolved() / end.name for end in (source, target))
    if old == new:
        return
    # A rename replaces a link at the target, whereas a copy would write through it.
    through_link = (
        not source.can(Ability.RENAME) if existing and existing.is_link else found.is_link
    )
    if through_link and source.resolved() == target.resolved():
        raise errors.InvalidArgumentError(f"cannot {action} {target.url!r}: they are the same file")
    if _is_real_directory(found) and new.path.startswith(source.backend.join(old.path, "")):
        raise errors.InvalidArgumentError(f"cannot {action} {target.url!r}, which is inside it")
    if existing and not existing.is_link:
        if existing.is_directory != _is_real_directory(found):
            raise errors.FailedPreconditionError(
                f"cannot {action} {target.url!r}: one is a file and the other a directory"
            )
        if existing.is_directory:
            trees.delete_empty_directory(target)
    if source.can(Ability.RENAME):
        retry.persistently(action, target.url, source.backend.rename, source.path, target.path)
    elif found.is_directory:
        trees.delete_listed(source, [found, *trees.copy_tree(source, target)])
    else:
        copy_files([Copy(source, found, target)])
        source.delete()


def join(path: PathLike, *paths: PathLike) -> str:
    """Join with slashes for a URL, and as `os.path.join` does for a local path."""
    first, rest = spell(path), map(spell, paths)
    return posixpath.join(first, *rest) if "://" in first else os.path.join(first, *rest)


def get_registered_schemes() -> list[str]:
    """List the schemes that can be used. The empty one stands for plain paths."""
    return ["", *schemes()]


def _find(path: PathLike) -> Stat | None:
    return locate(path).find() if spell(path) else None


def _stat(location: Location) -> Stat:
    """Like `Location.stat`, but on a disk a file in the way is an error of its own."""
    try:
        return location.stat()
    except errors.NotFoundError:
        if location.backend.limits.remote or not location.can(Ability.DIRECTORIES):
            raise
        parent = location.parent
        while not (found := parent.find()) and parent != parent.parent:
            parent = parent.parent
        if found and not found.is_directory:
            raise errors.FailedPreconditionError(f"{parent.url!r} is not a directory") from None
        raise


def _stat_entry(location: Location) -> Stat:
    """Like `_stat`, but also finds a link that leads nowhere."""
    try:
        return _stat(location)
    except errors.NotFoundError:
        return _stat_link(location)


def _stat_link(location: Location) -> Stat:
    if not location.backend.limits.remote and isdir(location.parent):
        for found in location.parent.children(location.name):
            if location.at(found.path).name == location.name:
                return found
    raise errors.NotFoundError(f"cannot find {location.url!r}: no such file or directory")


def _is_real_directory(found: Stat) -> bool:
    return found.is_directory and not found.is_link


def _check_free(target: Location, overwrite: bool) -> Stat | None:
    if (existing := target.find()) and not overwrite:
        raise errors.AlreadyExistsError(f"{target.url!r} already exists")
    return existing
