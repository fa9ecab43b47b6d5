"""Reading one file."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from tensorquay_fs import errors
from tensorquay_fs.backend import MIB, Reader
from tensorquay_fs.remote.per_process import PerProcess
from tensorquay_hdfs import failures
from tensorquay_hdfs.client import Client, Cluster, describe, version


def _open(api: Any, file: str) -> tuple[Any, Any]:
    if (status := api.get_file_info(file)).isdir:
        raise errors.FailedPreconditionError("it is a directory")
    return status, api.read(file)


class HdfsReader(Reader):
    """Holds the file's list of blocks, so it cannot stray into another version."""

    def __init__(self, client: Client, path: str) -> None:
        cluster, file = client.resolve(path)
        status, blocks = cluster.call(_open, cluster.api, file)
        self._client = client
        self._opened: PerProcess[tuple[Cluster, Any]] = PerProcess()
        self._opened.get(lambda: (cluster, blocks))
        # The lengths differ if the file is being appended to, and reading past the end panics.
        super().__init__(describe(path, status)._replace(size=blocks.file_length()))

    def stream(self, offset: int, size: int) -> "_Range":
        cluster, blocks = opened = self._opened.get(self._reopen)
        if size <= MIB:  # One piece spares the client a task of its own.
            packets = map(blocks.read_range, [offset], [size])
        else:
            packets = blocks.read_range_stream(offset, size)
        # A failure has the list fetched again: blocks move, and the right to read them expires.
        return _Range(cluster, packets, lambda: self._opened.discard(opened))

    def _reopen(self) -> tuple[Cluster, Any]:
        cluster, file = self._client.resolve(self.stat.path)
        blocks = cluster.call(cluster.api.read, file)
        if version(cluster.call(cluster.api.get_file_info, file)) != self.stat.version:
            raise errors.AbortedError("another writer changed it while it was being read")
        return cluster, blocks


def _forked() -> NoReturn:
    raise errors.UnavailableError("the request was made before the process forked")


class _Range:
    def __init__(
        self, cluster: Cluster, packets: Iterator[bytes], on_failure: Callable[[], None]
    ) -> None:
        self._cluster, self._on_failure = cluster, on_failure
        self._packets: PerProcess[Iterator[bytes]] = PerProcess()
        self._packets.get(lambda: packets)
        self._unread: memoryview | None = None

    def readinto(self, out: memoryview) -> int:
        packets, filled = self._packets.get(_forked), 0
        try:
            # Only the first packet can involve the NameNode. DataNodes have a timeout of their own.
            if (unread := self._unread) is None:
                unread = memoryview(self._cluster.transfer(lambda: next(packets, b"")))
            while filled < len(out) and (unread := unread or memoryview(next(packets, b""))):
                count = min(len(out) - filled, len(unread))
                out[filled : filled + count] = unread[:count]
                filled, unread = filled + count, unread[count:]
        except (OSError, RuntimeError) as error:
            self._on_failure()
            raise failures.from_exception(error, self._cluster.url) from None
        self._unread = unread
        return filled

    def close(self) -> None:
        self._packets = PerProcess()
