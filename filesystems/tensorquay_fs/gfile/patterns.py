"""Finding files by shell patterns."""

import fnmatch
import os
import re
from collections.abc import Iterable
from functools import partial

from tensorquay_fs import errors
from tensorquay_fs.location import UNREACHABLE_NAMES, Location
from tensorquay_fs.registry import PathLike, locate, spell
from tensorquay_fs.transfer.listing import map_requests

_SPECIAL = re.compile(r"[*?\[\\]")
_ESCAPE_OR_SET = re.compile(r"\\(.)|\[([!^]?+)(\]?+(?:\\.|\[:\w+:\]|[^\]\\])*+)\]|\[", re.DOTALL)
_CLASSES = {
    "[:alnum:]": "A-Za-z0-9",
    "[:alpha:]": "A-Za-z",
    "[:digit:]": "0-9",
    "[:lower:]": "a-z",
    "[:space:]": " \t-\r",
    "[:upper:]": "A-Z",
    "[:xdigit:]": "A-Fa-f0-9",
}
_Match = tuple[str, Location]


def glob(pattern: PathLike | Iterable[PathLike]) -> list[str]:
    """List the paths that match a pattern, sorted, or those of several patterns in turn.

    `*`, `?`, `[a-z]`, `[^a]` and `[!a]` match within one name, and a backslash escapes.
    """
    if not isinstance(pattern, str | bytes | os.PathLike | Location):
        return [path for each in pattern for path in glob(each)]
    text = spell(pattern)
    if os.sep != "/" and "://" not in text:
        text = text.replace(os.sep, "/")
    special = _SPECIAL.search(text)
    if special is None:
        return [text] if text and locate(text).find() else []
    top = text[: text.rfind("/", 0, special.start()) + 1]
    *inner, last = filter(None, text[len(top) :].split("/"))
    top = top or "./"
    root = locate(top)
    directories: list[_Match] = [(top, root)]
    for part in inner:
        found = map_requests(partial(_matches, part, True), directories, root)
        directories = [
            (f"{spelled}{name}/", directory / name)
            for (spelled, directory), names in zip(directories, found, strict=True)
            for name in names
        ]
    found = map_requests(partial(_matches, last, False), directories, root)
    pairs = zip(directories, found, strict=True)
    return sorted(spelled + name for (spelled, _), names in pairs for name in names)


def _matches(part: str, directories_only: bool, within: _Match) -> list[str]:
    directory, special = within[1], _SPECIAL.search(part)
    if special is None:  # A directory that is not there will show when it is listed.
        return [part] if directories_only or (directory / part).find() else []
    try:
        # MinIO takes a prefix of dots for a relative path, and refuses it.
        entries = directory.names(part[: special.start()].rstrip("."))
    except errors.NotFoundError:
        return []
    except errors.FailedPreconditionError:
        if (found := directory.find()) and found.is_directory:
            raise
        return []
    names = dict.fromkeys([name for name, is_dir in entries if is_dir or not directories_only])
    for name in UNREACHABLE_NAMES:
        names.pop(name, None)
    return list(filter(_compile(part).match, names))


def _compile(part: str) -> re.Pattern[str]:
    return re.compile(fnmatch.translate(_ESCAPE_OR_SET.sub(_in_pythons_dialect, part)))


def _in_pythons_dialect(match: re.Match[str]) -> str:
    escaped, negation, members = match.groups()
    if members is None:
        literal = escaped or "["
        return f"[{literal}]" if literal in "*?[" else literal
    # Python has no escapes in a set: `]` is plain only when first, `!` when not, `-` when last.
    tokens = re.findall(r"\\.|\[:\w+:\]|.", members, re.DOTALL)
    rank = {"]": 0, "\\]": 0, "\\!": 2, "\\-": 3}
    tokens.sort(key=lambda token: rank.get(token, 1))
    members = "".join(_CLASSES.get(token, token[-1]) for token in tokens)
    return "!" if members == "!" and not negation else f"[{'!' if negation else ''}{members}]"
