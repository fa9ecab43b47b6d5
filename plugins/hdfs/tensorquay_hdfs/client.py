"""Makes single HDFS calls through hdfs-native, adding a time limit and safety across forks."""

import importlib.util
import os
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from typing import Any, TypeVar

from hdfs_native import _internal

from tensorquay_fs import errors, system
from tensorquay_fs.backend import Stat
from tensorquay_fs.remote.per_process import PerProcess
from tensorquay_hdfs import failures
from tensorquay_hdfs.deputy import Deputies
from tensorquay_hdfs.settings import Settings

T = TypeVar("T")

# Leaves the client time to give up on a DataNode or two by itself, and turn to another.
_DATA_PATIENCE = 4

_libraries: PerProcess[Any] = PerProcess()
_first_user: int | None = None


def _load_library() -> Any:
    """Return hdfs-native's compiled module, or a copy of it if a parent process has used it.

    It pools DataNode connections in a global that no call can empty. A child that took one would
    wait for threads it does not have, and leave its answer for the parent to read.
    """
    global _first_user
    _first_user = _first_user or os.getpid()
    if _first_user == os.getpid():
        return _internal
    try:
        with system.library_copy(_internal.__file__) as path:
            loader = ExtensionFileLoader(_internal.__name__, path)
            spec = importlib.util.spec_from_loader(_internal.__name__, loader, origin=path)
            assert spec is not None
            library = importlib.util.module_from_spec(spec)
            loader.exec_module(library)
    except (OSError, ImportError) as error:
        raise errors.FailedPreconditionError(
            f"hdfs-native cannot be loaded again in this forked process ({error}). Start workers "
            'with the "spawn" method'
        ) from error
    return library


class Cluster:
    """The connection from one process to one name service. Thread-safe."""

    def __init__(
        self, url: str, settings: Settings, shuffle: bool, on_silence: Callable[["Cluster"], None]
    ) -> None:
        self.url, self._settings, self._on_silence = url, settings, on_silence
        self._deputies = Deputies()
        self._library = _libraries.get(_load_library)
        try:
            # The raw client, as the wrapper's files make blocking calls from their finalizers.
            self.api: _internal.RawClient = self._library.RawClient(
                url,
                settings.client_properties(url, shuffle),
                settings.config_dir,
                settings.kerberos_principal,
                settings.kerberos_keytab,
                settings.kerberos_cache,
            )
        except (OSError, RuntimeError) as error:
            failure = failures.from_exception(error, url)
            where = f", configured from {settings.config_dir!r}" if settings.config_dir else ""
            raise type(failure)(f"{failure}{where}") from None

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        """Make a call to the NameNode."""
        return self._within(self._settings.call_timeout, function, arguments)

    def transfer(self, function: Callable[..., T], *arguments: object) -> T:
        """Make a call that involves DataNodes."""
        return self._within(self._settings.call_timeout * _DATA_PATIENCE, function, arguments)

    def create(self, file: str, mode: int) -> "_internal.RawFileWriter":
        """Begin a file that does not exist, in a directory that does."""
        layout = self._settings.block_size, self._settings.replication
        return self.call(
            self.api.create, file, self._library.WriteOptions(*layout, mode, False, False)
        )

    def find(self, file: str) -> "_internal.FileStatus | None":
        try:
            return self.call(self.api.get_file_info, file)
        except errors.NotFoundError:
            return None

    def children(self, directory: str) -> "list[_internal.FileStatus]":
        entries, found = self.api.list_status(directory, False), []
        # A page at a time, so that the time limit does not bound the directory's size.
        while page := self.call(lambda: [e for _, e in zip(range(1000), entries, strict=False)]):
            found += page
            if len(page) < 1000:
                break
        return found

    def _within(self, seconds: float, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        if (outcome := self._deputies.run(lambda: function(*arguments), seconds)) is None:
            self._on_silence(self)
            raise errors.DeadlineExceededError(f"no answer from {self.url} in {seconds:g} seconds")
        result: T
        result, error = outcome
        if error is not None:
            raise failures.from_exception(error, self.url)
        return result


class Client:
    """Finds the cluster for a path. Thread-safe, and usable in a forked child."""

    def __init__(self, scheme: str, settings: Settings) -> None:
        self.settings, self._scheme = settings, scheme
        self._clusters: PerProcess[Cluster] = PerProcess()
        self._met_silence = False

    def resolve(self, path: str) -> tuple[Cluster, str]:
        """Return the cluster that `path` names, and the absolute path there."""
        authority, _, file = path.partition("/")

        def connect() -> Cluster:
            url = self.settings.cluster_url(self._scheme, authority)
            return Cluster(url, self.settings, self._met_silence, self._give_up)

        return self._clusters.get(connect, authority), f"/{file}"

    def _give_up(self, cluster: Cluster) -> None:
        # The next try gets a new connection, and a chance to start with another NameNode.
        self._met_silence = True
        self._clusters.discard(cluster)


def version(status: "_internal.FileStatus") -> str:
    # The client does not pass on the file's id. The time is the NameNode's, in milliseconds.
    return f"{status.modification_time}-{status.length}"


def describe(path: str, status: "_internal.FileStatus") -> Stat:
    modified = status.modification_time * 1_000_000
    if status.isdir:
        return Stat(path, 0, modified, True)
    return Stat(path, status.length, modified, False, version(status))
