"""The text file named `checkpoint`, which lists the checkpoints of a directory."""

import io
import json
import re

from google.protobuf import text_format

from tensorquay_core.schemas.bundle_pb2 import CheckpointState
from tensorquay_fs import Location, errors

NAME = "checkpoint"
MAX_SIZE = 64 << 20


def edited_text(data: bytes | bytearray) -> str:
    """Decode a file as an editor may have saved it: in UTF-8 or UTF-16, with any line ends."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()


def parse(data: bytes | bytearray, url: str) -> CheckpointState:
    try:
        return text_format.Merge(edited_text(data), CheckpointState())
    except (UnicodeError, text_format.ParseError) as error:
        raise errors.DataLossError(
            f"{url!r} is not a list of checkpoints: {str(error)[:200]!r}"
        ) from error


def read(directory: Location) -> CheckpointState:
    file = directory / NAME
    return parse(file.read(MAX_SIZE)[0], file.url)


def candidates(directory: Location, recorded: str) -> list[Location]:
    """Return where a recorded path may lead, best first.

    Runs get moved and copied, so a checkpoint of that name beside the file wins over an absolute
    path. A file never sends its reader to another store.
    """
    beside = directory / re.split(r"[/\\]", recorded.rstrip("/\\"))[-1]
    scheme, separator, path = recorded.rpartition("://")
    if not separator and not re.match(r"[/\\]|[A-Za-z]:[/\\]", recorded):
        return [directory / recorded, beside]
    if (scheme.lower() or "file") == (directory.scheme or "file"):
        return [beside, directory.at(path)]
    return [beside]
