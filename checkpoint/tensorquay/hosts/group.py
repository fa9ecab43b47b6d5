"""`tq.Group`, and the meetings in which its processes agree on something."""

import contextlib
import datetime
import json
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from tensorquay.arguments import seconds
from tensorquay.hosts.mailboxes import Mailbox, job_mailbox, mailbox_of
from tensorquay_fs import errors

_LARGEST_VALUE = 2 << 20  # torch's store refuses values over 8 MiB.
_LONGEST_SLEEP = 0.1
_LINGER_SECONDS = 2.0


class Group:
    """The processes that save one checkpoint together.

    Args:
        processes: "torch" or "jax" for the whole job, or a `torch.distributed.ProcessGroup`.
        timeout: For how many seconds rank 0 waits for another rank: to arrive, or to finish
            writing. The others wait twice as long for rank 0.
    """

    def __init__(self, processes: Any, timeout: float | datetime.timedelta = 1800.0) -> None:
        self.timeout = seconds(timeout, "timeout")
        if not self.timeout:
            raise errors.InvalidArgumentError("timeout must be above 0 seconds")
        self._mailbox = mailbox_of(processes)
        self.rank, self.size = self._mailbox.rank, self._mailbox.size

    def meet(self) -> "Meeting":
        """Open a channel, with no I/O. Every rank must open its channels in the same order."""
        return Meeting(self, self._mailbox)

    def any(self, flag: bool) -> bool:
        """Tell every rank whether `flag` is set on any. Takes one round trip."""
        with self.meet() as meeting:
            return bool(meeting.ask(flag, lambda flags: [any(flags)] * self.size))

    def __repr__(self) -> str:
        return f"<Group rank {self.rank} of {self.size}>"


def as_group(group: Any) -> Group | None:
    """Understand a `group=` argument."""
    return group if group is None or isinstance(group, Group) else Group(group)


def current_rank() -> tuple[int, int]:
    """Return this process's rank in its job, and the job's size."""
    mailbox = job_mailbox()
    return (mailbox.rank, mailbox.size) if mailbox else (0, 1)


class Meeting:
    """Rounds in which each rank sends rank 0 a JSON value and gets one back.

    One thread at a time may use it, inside `with`, which may be entered again and again. An
    exception in that block ends the meeting, and is raised on the other ranks in their next round.
    """

    def __init__(self, group: Group, mailbox: Mailbox) -> None:
        self.group, self._mailbox = group, mailbox
        self._stem = f"tensorquay/{next(mailbox.meetings)}"
        self._round = 0
        self._ended = False
        self._unread: list[str] = []

    def ask(self, message: Any, decide: Callable[[list[Any]], Sequence[Any]]) -> Any:
        """Rank 0 calls `decide` with each rank's message, for each rank's answer."""
        rank, others = self.group.rank, range(1, self.group.size)
        if rank:
            self._send(self._key("from", rank), {"value": message})
            self._ended = True  # Unless an answer comes, there is nobody left to tell.
            (answer,) = self._receive({0: self._key("to", rank)}, 2 * self.group.timeout)
            self._ended = False
        else:
            keys = {other: self._key("from", other) for other in others}
            answer, *rest = decide([message, *self._receive(keys, self.group.timeout)])
            self._answer([{"value": value} for value in rest])
        self._round += 1
        return answer

    def share(self, value: Any) -> list[Any]:
        """Return every rank's value."""
        return list(self.ask(value, lambda values: [values] * self.group.size))

    def lead(self, function: Callable[[], Any]) -> Any:
        """Run `function` on rank 0 once all have arrived, and give everyone its result."""
        return self.ask(None, lambda _: [function()] * self.group.size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with contextlib.suppress(errors.UnavailableError):
            if error is not None and not self._ended:
                self._ended = True
                self._announce(error)
            # Rank 0 may host the store, and must not exit before its last answers have been read.
            unread, self._unread = self._unread, []
            for _ in _polls(_LINGER_SECONDS):
                with _store_errors():
                    while unread and not self._mailbox.has(unread[-1]):
                        unread.pop()
                if not unread:
                    break

    def _announce(self, error: BaseException) -> None:
        known = [
            kind.__name__ for kind in type(error).__mro__ if kind.__module__ == errors.__name__
        ]
        text = str(error) if known else f"{type(error).__name__}: {error}"
        failure = {"error": known[0] if known else "UnknownError", "text": text}
        if self.group.rank:
            self._send(self._key("from", self.group.rank), failure)
        else:
            self._answer([failure] * (self.group.size - 1))

    def _key(self, direction: str, rank: int) -> str:
        return f"{self._stem}/{self._round}/{direction}-{rank}"

    def _answer(self, envelopes: Sequence[dict[str, Any]]) -> None:
        self._unread = [self._key("to", rank) for rank in range(1, self.group.size)]
        for key, envelope in zip(self._unread, envelopes, strict=True):
            self._send(key, envelope)

    def _send(self, key: str, envelope: dict[str, Any]) -> None:
        """The value at `key` is the number of further parts, in four bytes, and the first part."""
        data = zlib.compress(json.dumps(envelope).encode(), 1)
        first, *rest = (
            data[at : at + _LARGEST_VALUE] for at in range(0, len(data), _LARGEST_VALUE)
        )
        with _store_errors():
            for number, part in enumerate(rest):
                self._mailbox.put(f"{key}.{number}", part)
            self._mailbox.put(key, len(rest).to_bytes(4) + first)

    def _take(self, key: str) -> Any:
        with _store_errors():
            if not self._mailbox.has(key):
                return None
            head = self._mailbox.get(key)
            rest = [f"{key}.{number}" for number in range(int.from_bytes(head[:4]))]
            data = b"".join([head[4:], *map(self._mailbox.get, rest)])
            for used in (*rest, key):
                self._mailbox.delete(used)
        return json.loads(zlib.decompress(data))

    def _receive(self, keys: dict[int, str], patience: float) -> list[Any]:
        """Wait for a message from each of these ranks. The first failure among them is raised."""
        values: dict[int, Any] = {}
        for _ in _polls(patience):
            for rank in keys.keys() - values.keys():
                if (envelope := self._take(keys[rank])) is None:
                    continue
                if "error" in envelope:
                    raise getattr(errors, envelope["error"])(f"on rank {rank}: {envelope['text']}")
                values[rank] = envelope["value"]
            if len(values) == len(keys):
                return [values[rank] for rank in keys]
        silent = sorted(keys.keys() - values.keys())
        listed = ", ".join(map(str, silent[:20])) + ", ..." * (len(silent) > 20)
        raise errors.DeadlineExceededError(
            f"rank {listed} did not answer within {patience:g} seconds. Every rank of the group "
            "must make the same calls; tq.Group(..., timeout=) allows more time"
        )


def _polls(patience: float) -> Iterator[None]:
    """Yield at once, and then ever less often, so that waiting adds at most an eighth."""
    start = time.monotonic()
    yield
    while (waited := time.monotonic() - start) < patience:
        time.sleep(min(1e-4 + waited / 8, _LONGEST_SLEEP))
        yield


@contextlib.contextmanager
def _store_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise errors.UnavailableError(
            f"lost touch with the job's other processes: {str(error).splitlines()[0]}"
        ) from error
