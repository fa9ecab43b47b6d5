"""Spares TensorFlow's `walk` its requests, which it makes one at a time.

It lists a directory, asks of each entry whether that is a directory, and asks again before it lists
one. Calls that follow this pattern, without a pause or a change, are answered from the listings.
"""

import threading
import time

from tensorquay_fs import Location, errors
from tensorquay_fs.gfile.walking import Entries, ListingsAhead, entries
from tensorquay_fs.transfer import retry

# A file rarely turns into a directory, whereas other processes do delete directories.
_PAUSE_FOR_FILES, _PAUSE_FOR_DIRECTORIES = 1.0, 0.1


class Walk(threading.local):
    _unasked: set[Location]
    """The directories of the last listing."""
    _due: dict[Location, dict[Location, None]]
    """Those that were asked about once, in order, by their parent."""
    _entering: Location | None
    """The one that was just asked about again."""

    def __init__(self) -> None:
        self._changes, self._answered_at = retry.changes, time.monotonic()
        self._files: set[str] = set()
        self._forget_directories()

    def children(self, directory: Location) -> Entries:
        self._forget_stale()
        if directory == self._entering:
            found = self._listings.take(directory, self._due[directory.parent])
        else:
            self._forget_directories()
            found = entries(directory)
        if isinstance(found, errors.OpError):
            raise found
        self._files = {(directory / name).url for name, is_directory in found if not is_directory}
        self._unasked = {directory / name for name, is_directory in found if is_directory}
        self._entering, self._answered_at = None, time.monotonic()
        return found

    def is_directory(self, place: Location) -> bool | None:
        """Answer once for a listed file, twice for a listed directory, and otherwise `None`."""
        self._forget_stale()
        self._entering = None
        if (url := place.url) in self._files:
            self._files.remove(url)
            self._answered_at = time.monotonic()
            return False
        if place in self._unasked:
            self._unasked.remove(place)
            self._due.setdefault(place.parent, {})[place] = None
        elif place in self._due.get(place.parent, ()):
            del self._due[place.parent][place]
            self._entering = place
        else:
            return None
        self._answered_at = time.monotonic()
        return True

    def _forget_stale(self) -> None:
        now, changed = time.monotonic(), retry.changes != self._changes
        if changed or now > self._answered_at + _PAUSE_FOR_FILES:
            self._files = set()
        if changed or now > self._answered_at + _PAUSE_FOR_DIRECTORIES:
            self._forget_directories()
        self._changes = retry.changes

    def _forget_directories(self) -> None:
        self._listings = ListingsAhead()
        self._unasked, self._due, self._entering = set(), {}, None
