"""Finds and opens the checkpoint that a user means, however they name it."""

import re
from collections.abc import Callable, Iterator
from typing import TypeVar

from tensorquay.bundle import foreign, names, state_file
from tensorquay.bundle.stored import Bundle, Replaced, Stored
from tensorquay.bundle.v1 import V1Checkpoint
from tensorquay_fs import Ability, Location, errors, locate
from tensorquay_fs.registry import PathLike

T = TypeVar("T")

_V1_SHARD = re.compile(r"-\d{5}-of-(\d{5})\Z")
_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_RESTARTS = 20


def open_stored(url: PathLike) -> Stored:
    """Open a prefix, one of its files, a run's directory or a SavedModel's."""
    given = locate(url)
    if found := foreign.open_file(given):
        return found
    prefix = names.without_suffix(given)
    if prefix.name and (found := _open_bundle(prefix)):
        return found
    stat = given.find()
    if stat and stat.is_directory:
        return open_directory(given)
    if prefix != given:
        raise errors.NotFoundError(f"the index {(prefix + names.INDEX_SUFFIX).url!r} is missing")
    if stat and given.name in (state_file.NAME, *_SAVED_MODEL_FILES):
        return open_directory(given.parent)
    # TensorFlow 1 writes a graph beside each checkpoint.
    if found := _open_prefix(given.at(given.path.removesuffix(".meta"))):
        return found
    raise errors.NotFoundError(
        f"there is no checkpoint at {given.url!r}: {(given + names.INDEX_SUFFIX).url!r} is missing"
    )


def reading(url: PathLike, read: Callable[[Stored], T]) -> T:
    """Open a checkpoint and call `read`, starting again if it is overwritten meanwhile."""
    overtaken = ""
    for _ in range(_RESTARTS):
        try:
            with open_stored(url) as stored:
                return read(stored)
        except Replaced as error:
            overtaken = str(error)
        except errors.InvalidArgumentError as error:
            if not overtaken:
                raise
            # This kind would promise that the caller's arrays are as they were.
            raise errors.AbortedError(f"{overtaken}, and the new one does not fit") from error
    raise Replaced(overtaken)


def prefix_to_write(url: PathLike) -> Location:
    prefix = names.without_suffix(locate(url))
    # Files beside a directory, such as a mounted volume, are rarely what was meant. On an object
    # store they are as safe as inside it, so only a trailing slash is worth a request.
    doubtful = prefix.can(Ability.DIRECTORIES) or str(url).endswith("/")
    if prefix.name in ("", ".", "..") or (
        doubtful and (stat := prefix.find()) and stat.is_directory
    ):
        raise errors.InvalidArgumentError(
            f"{prefix.url!r} is a directory. Give a prefix in it, like {(prefix / 'ckpt').url!r}"
        )
    if foreign.suffix_of(prefix.name):
        raise errors.InvalidArgumentError(
            f"{prefix.url!r} is named like another format. Save to a plain prefix, and make that "
            "file with `tensorquay convert`"
        )
    return prefix


def _open_bundle(prefix: Location) -> Stored | None:
    try:
        return Bundle(prefix)
    except errors.NotFoundError:
        return None
    except errors.FailedPreconditionError:  # A bucket, or a directory that is named like an index.
        if (stat := prefix.find()) and stat.is_directory:
            return None
        raise


def _open_prefix(prefix: Location) -> Stored | None:
    return _open_bundle(prefix) or _open_v1(prefix)


def _open_v1(given: Location) -> Stored | None:
    prefix = given.at(_V1_SHARD.sub("", given.path.replace("-?????-of-", "-00000-of-")))
    files = [given.at(s.path) for s in given.parent.children(prefix.name) if not s.is_directory]
    if any(file.name == prefix.name for file in files) and prefix == given:
        return V1Checkpoint(prefix, [prefix])
    for file in files:
        if match := _V1_SHARD.fullmatch(file.name.removeprefix(prefix.name)):
            shards = [prefix + f"-{shard:05d}-of-{match[1]}" for shard in range(int(match[1]))]
            return V1Checkpoint(prefix, shards)
    return None


def open_directory(directory: Location) -> Stored:
    for prefix in _prefixes_in(directory):
        if found := foreign.open_file(prefix) or _open_prefix(prefix):
            return found
    raise errors.NotFoundError(f"the directory {directory.url!r} holds no checkpoint")


def _prefixes_in(directory: Location) -> Iterator[Location]:
    try:
        latest = state_file.read(directory).model_checkpoint_path
    except (errors.NotFoundError, errors.FailedPreconditionError):
        latest = ""
    if latest:
        places = state_file.candidates(directory, latest.removesuffix(names.INDEX_SUFFIX))
        yield from filter(lambda prefix: prefix.name, places)
        raise errors.NotFoundError(
            f"{(directory / state_file.NAME).url!r} names {latest!r} as the latest checkpoint, "
            "and its index is missing"
        )
    listed = {directory.at(stat.path).name: stat for stat in directory.children()}
    if "variables" in listed and not listed.keys().isdisjoint(_SAVED_MODEL_FILES):
        yield directory / "variables" / "variables"
    indexes = sorted(name for name in listed if name.endswith(names.INDEX_SUFFIX))
    if len(indexes) > 1:
        raise errors.InvalidArgumentError(
            f"{directory.url!r} holds {len(indexes)} checkpoints, and no {state_file.NAME!r} file "
            f"says which. Name one, such as {names.without_suffix(directory / indexes[-1]).url!r}"
        )
    yield from (names.without_suffix(directory / name) for name in indexes)
    if model := foreign.model_in(directory, listed):
        yield model
