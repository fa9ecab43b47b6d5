"""Writes a SavedModel's folder so that nobody takes a part of one, or a mix of two, for a model.

The shards go first, under unused names, so an export that fails there leaves the old model whole.
Then the old graph is removed, everything else is replaced, and the new graph is committed last.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensorquay.bundle import names
from tensorquay.bundle.commit import Save
from tensorquay.bundle.shard_files import write_shards
from tensorquay.bundle.shards import Piece, gather_entries
from tensorquay.bundle.sources import array_source
from tensorquay.bundle.stored import Bundle
from tensorquay.saved_model.folder import ASSETS, graph_files, variables_prefix
from tensorquay.saving import Plan
from tensorquay_fs import ABSENT, Ability, Location, Stat, errors
from tensorquay_fs.location import delete_files
from tensorquay_fs.transfer import listing, trees
from tensorquay_fs.transfer.copying import Copy, copy_files
from tensorquay_fs.transfer.retry import best_effort

FINGERPRINT = "fingerprint.pb"
"""Hashes of the graph and the index. TensorFlow loads a model without it."""
_OF_THE_OLD_GRAPH = (FINGERPRINT, "keras_metadata.pb")
_RACES = 10


class Contents(NamedTuple):
    graph_name: str
    graph: bytes | bytearray
    variables: Plan | None
    files: Mapping[Location, tuple[Location, Stat]]
    """Where each other file goes, and what it is copied from."""
    marks: Sequence[str] = ()
    """Keys for empty tensors that tie the variables to the graph."""


def check_vacant(directory: Location) -> None:
    if graph_files(directory):
        raise errors.AlreadyExistsError(
            f"{directory.url!r} already holds a SavedModel. Choose another directory, or overwrite"
        )


def publish(directory: Location, contents: Contents, overwrite: bool) -> None:
    """Durable when it returns. The caller has done `check_vacant`, unless it may overwrite."""
    directory.make_directories()

    def withdraw() -> None:
        if not overwrite:
            check_vacant(directory)
        elif old := graph_files(directory):
            delete_files([directory.at(stat.path) for stat in old])
            delete_files([directory / name for name in _OF_THE_OLD_GRAPH])

    if plan := contents.variables:
        marks = [Piece(key, array_source(np.zeros(0, np.uint8))) for key in contents.marks]
        shards = [*plan.shards[:-1], [*plan.shards[-1], *marks]]
        save = Save(plan.prefix)
        chosen = save.shard_names(len(shards))
        numbers = range(chosen.first, chosen.first + len(shards))
        entries = write_shards(plan.prefix, shards, chosen, gather_entries)
        try:
            withdraw()
        except errors.OpError:
            with best_effort():
                delete_files([names.shard_file(plan.prefix, at, chosen.total) for at in numbers])
            raise
        save.prepare(entries, chosen.total, plan.description)
        save.commit(numbers)
    else:
        withdraw()
    _replace_files(directory, contents.files, overwrite)
    _commit_graph(directory, contents)


def _replace_files(
    directory: Location, files: Mapping[Location, tuple[Location, Stat]], overwrite: bool
) -> None:
    trees.prepare_directories(set(), {target.parent for target in files}, directory)
    for target, (source, stat) in files.items():  # Each may come from another store.
        copy_files([Copy(source, stat, target, None)])
    if overwrite:
        with best_effort():
            old = [x for x in listing.list_tree(directory / ASSETS) if not x.is_directory]
            delete_files([*{directory.at(stat.path) for stat in old} - files.keys()])


def _commit_graph(directory: Location, contents: Contents) -> None:
    """Of exports that race, the one whose variables stand also gets its graph in."""
    file = directory / contents.graph_name
    for _ in range(_RACES):
        expect = ABSENT if file.can(Ability.CREATE_IF_ABSENT) else None
        if found := file.find():
            expect = found.version if file.can(Ability.REPLACE_IF_UNCHANGED) else None
        if contents.marks:
            with Bundle(variables_prefix(directory)) as bundle:
                if contents.marks[0] not in bundle.entries:
                    break
        try:
            return file.write(contents.graph, expect=expect)
        except (errors.AlreadyExistsError, errors.AbortedError):
            continue
    raise errors.AbortedError(f"another writer exported to {directory.url!r}, and its model stands")
