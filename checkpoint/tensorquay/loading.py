"""`tq.load`."""

from collections.abc import Iterator
from typing import Any

from tensorquay.bundle.opening import reading
from tensorquay.bundle.stored import Stored
from tensorquay.hosts.group import as_group
from tensorquay.trees import restore
from tensorquay.trees.saved import Saved
from tensorquay.trees.selection import Patterns, Renaming
from tensorquay_core.collector import collecting_rarely
from tensorquay_fs import errors
from tensorquay_fs.registry import PathLike


def load(
    prefix: PathLike,
    into: Any = None,
    *,
    select: Patterns | None = None,
    rename: Renaming | None = None,
    allow_missing: Patterns | bool = (),
    cast: bool = False,
    skip_slot_variables: bool = False,
    group: Any = None,
) -> Any:
    """Read a checkpoint, checking every byte, and return its tree.

    Args:
        prefix: The prefix, one of its files, a run's directory or a SavedModel's.
        into: A tree to fill. Arrays are written in place and Python values are replaced. Use the
            result, since tuples and the like are rebuilt. A mismatch is raised before anything
            changes; after a failure in reading, the arrays hold nothing that can be trusted.
        select: Names, subtrees or wildcards, or a test on names. Only these are fetched.
        rename: Maps stored names or subtrees to new ones, or to `None` to drop them.
        allow_missing: Which leaves of `into` the checkpoint need not have.
        cast: Convert to the dtypes in `into`.
        skip_slot_variables: Do not fetch optimizer slots. Those in `into` stay as they are.
        group: The processes that `PerRank` refers to, if not the whole job. A load never waits
            for another process.
    """
    if into is None and (allow_missing or cast):
        raise errors.InvalidArgumentError("allow_missing and cast need a tree to load into")
    if isinstance(select, Iterator):
        select = list(select)
    if isinstance(allow_missing, Iterator):
        allow_missing = list(allow_missing)

    def read(stored: Stored) -> Any:
        saved = Saved(stored, select, rename, skip_slot_variables)
        if into is None:
            return restore.load_new(saved)
        return restore.load_into(saved, into, select, allow_missing, cast, as_group(group))

    with collecting_rarely():
        return reading(prefix, read)
