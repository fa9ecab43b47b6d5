"""`tq.CheckpointManager`."""

import contextlib
import datetime
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from tensorquay.arguments import seconds, whole_number
from tensorquay.bundle.opening import reading
from tensorquay.bundle.stored import Stored
from tensorquay.hosts.group import as_group
from tensorquay.loading import load
from tensorquay.reader import CheckpointReader
from tensorquay.runs.background import BackgroundSaver
from tensorquay.runs.ledger import Ledger
from tensorquay.runs.preemption import Preemption
from tensorquay.runs.records import STEM, Record
from tensorquay.runs.retention import Best, Retention
from tensorquay.runs.snapshots import SnapshotBuffer
from tensorquay.saving import Plan, Planner
from tensorquay.sharding.planning import Sharding, checked_sharding
from tensorquay.trees.skeletons import skeleton_of
from tensorquay_fs import Location, errors, locate
from tensorquay_fs.registry import PathLike
from tensorquay_fs.transfer.retry import TRANSIENT

_LOCAL_POLL_SECONDS, _REMOTE_POLL_SECONDS = 0.1, 1.0


class CheckpointManager:
    """A directory of numbered steps, saved in the background and pruned.

    A step stays while any of the rules below wants it. "Latest" and "last" go by when steps were
    saved, so after a rollback they follow the new history.

    Args:
        directory: A path or URL. It may be missing, or hold a run that TensorFlow wrote.
        max_to_keep: Keep this many of the last steps, or all with `None`.
        save_every: `save` skips the steps that are not multiples of this.
        keep_every: Keep the multiples of this for good.
        keep_for: Keep the steps that are younger than this, in seconds or as a `timedelta`.
        best: Keep the best by a metric: `("loss", "min")`, or `("accuracy", "max", 3)` for three.
        read_only: Change nothing in the directory, and leave SIGTERM alone.
        sharding, skip_slot_variables, group: As for `tq.save`. With a group, each process makes
            the same calls to `save`, `restore` and `preempted`, in the same order.
    """

    def __init__(
        self,
        directory: PathLike,
        max_to_keep: int | None = 3,
        *,
        save_every: int = 1,
        keep_every: int | None = None,
        keep_for: float | datetime.timedelta | None = None,
        best: Best | None = None,
        read_only: bool = False,
        sharding: Sharding | None = None,
        skip_slot_variables: bool = False,
        group: Any = None,
    ) -> None:
        self._retention = Retention(max_to_keep, keep_every, keep_for, best)
        self._save_every = whole_number(save_every, "save_every", least=1)
        self._group = as_group(group)
        sharding = None if sharding is None else checked_sharding(sharding)
        self._planner = Planner(sharding, skip_slot_variables, self._group)
        self._read_only, self._closed = read_only, False
        self._keeps_ledger = not read_only and (self._group is None or self._group.rank == 0)
        self._ledger = Ledger(locate(directory).anchored())
        if self._keeps_ledger:
            self._ledger.recover()
        self._saver = BackgroundSaver()
        self._current: tuple[int, Mapping[str, float]] = -1, {}
        """The step that the program last saved or restored, and its metrics."""
        self._preemption = None if read_only else Preemption()

    @property
    def directory(self) -> str:
        return self._ledger.directory.url

    @property
    def steps(self) -> list[int]:
        """The steps that are durable now, in ascending order."""
        return sorted(record.step for record in self._records())

    @property
    def latest_step(self) -> int | None:
        """The durable step that was saved last, if there is any."""
        records = self._records()
        return records[-1].step if records else None

    @property
    def best_step(self) -> int | None:
        """`None` without `best`, or until a step has that metric."""
        ranked = self._retention.best(self._records())
        return ranked[0].step if ranked else None

    @property
    def preempted(self) -> bool:
        """Whether SIGTERM has arrived: with a group, at any of its processes."""
        noticed = self._preemption is not None and self._preemption.noticed()
        return noticed if self._group is None else self._group.any(noticed)

    def prefix(self, step: int | None = None) -> str:
        """Return where a step, or the latest, is stored: for `tq.open` or for TensorFlow."""
        return self._prefix_of(self._find(step)).url

    def metrics(self, step: int | None = None) -> dict[str, float]:
        """Return what a step, or the latest, was saved with."""
        return dict(self._find(step).metrics)

    def save(
        self, step: int, tree: Any, metrics: Mapping[str, Any] | None = None, force: bool = False
    ) -> bool:
        """Copy `tree` and save it in the background, if `step` is due or with `force`.

        Returns whether it is being saved. It first waits for the previous save, and raises that
        one's failure. A step that exists is replaced atomically. If it is the one that was just
        saved or restored, it keeps its metrics unless it is given new ones.
        """
        if self._read_only or self._closed:
            reason = "read-only" if self._read_only else "closed"
            raise errors.FailedPreconditionError(f"the manager of {self.directory!r} is {reason}")
        step = _checked_step(step)
        if step % self._save_every and not force:
            self._saver.check()
            return False

        def prepare(buffer: SnapshotBuffer) -> Callable[[], str]:
            checked = self._metrics_for(step, metrics)
            plan = self._planner.plan(self._ledger.directory / f"{STEM}{step}", tree, buffer)
            self._current = step, checked
            return lambda: self._write(plan, checked)

        self._saver.start(prepare)
        return True

    def restore(self, step: int | None = None, into: Any = None, **options: Any) -> Any:
        """Load a step, or the latest, with `tq.load`'s options. Waits for a save in flight.

        Raises `NotFoundError` if there is no such step, or it is pruned meanwhile. For a damaged
        step it raises `DataLossError`, which names the newest good one: it never falls back.
        """
        self.wait()
        # A list, as these may be read twice.
        options = {key: list(v) if isinstance(v, Iterator) else v for key, v in options.items()}
        while True:
            record = self._agreed_on(step)
            try:
                tree = load(self._prefix_of(record), into, group=self._group, **options)
            except (errors.NotFoundError, errors.DataLossError) as error:
                if any(now.name == record.name for now in self._ledger.refresh()):
                    raise self._damage(record, error) from error
                if step is not None:
                    raise errors.NotFoundError(
                        f"step {step} of {self.directory!r} was pruned while it was being read"
                    ) from error
            else:
                self._current = record.step, record.metrics
                return tree

    def follow(self, timeout: float | datetime.timedelta | None = None) -> Iterator[int]:
        """Give the latest step, then each one saved after it, unless it is pruned before its turn.

        Ends once nothing new has come for `timeout` seconds, if that is given.
        """
        remote = self._ledger.directory.backend.limits.remote
        interval = _REMOTE_POLL_SECONDS if remote else _LOCAL_POLL_SECONDS
        patience = math.inf if timeout is None else seconds(timeout, "timeout")
        seen = {record.identity for record in self._records()[:-1]}
        deadline = time.monotonic() + patience
        while True:
            if new := next((each for each in self._records() if each.identity not in seen), None):
                seen.add(new.identity)
                yield new.step
                deadline = time.monotonic() + patience
            elif (left := deadline - time.monotonic()) > 0:
                time.sleep(min(interval, left))
            else:
                return

    def wait(self) -> None:
        """Return once the last save is durable and what it displaced is gone, or raise why not."""
        self._saver.wait()

    def close(self) -> None:
        """Wait, free the snapshot's memory and stop watching for SIGTERM."""
        self._closed = True
        try:
            self._saver.close()
        finally:
            if self._preemption:
                self._preemption.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<CheckpointManager {self.directory!r}>"

    def _records(self) -> list[Record]:
        # The save in flight refreshes them, and the training loop should not queue behind it.
        is_current = self._keeps_ledger and self._saver.busy
        return self._ledger.records if is_current else self._ledger.refresh()

    def _prefix_of(self, record: Record) -> Location:
        return self._ledger.directory / record.name

    def _metrics_for(self, step: int, given: Mapping[str, Any] | None) -> Mapping[str, float]:
        try:
            checked = self._retention.checked_metrics(given)
        except errors.InvalidArgumentError:
            with self._group.meet() if self._group else contextlib.nullcontext():
                raise  # The other ranks wait in this meeting, and learn of it there.
        return self._current[1] if not checked and self._current[0] == step else checked

    def _agreed_on(self, step: int | None) -> Record:
        if self._group is None:
            return self._find(step)
        with self._group.meet() as meeting:
            return Record(*meeting.lead(lambda: self._find(step)))

    def _find(self, step: int | None) -> Record:
        records = self._records()
        if not records:
            raise errors.NotFoundError(f"{self.directory!r} holds no steps yet")
        if step is None:
            return records[-1]
        step = _checked_step(step)
        if found := next((record for record in records if record.step == step), None):
            return found
        last = ", ".join(str(record.step) for record in records[-10:])
        raise errors.NotFoundError(f"{self.directory!r} has no step {step}. The last are {last}")

    def _write(self, plan: Plan, metrics: Mapping[str, float]) -> str:
        with plan.meeting or contextlib.nullcontext():
            intent = self._ledger.begin(plan.prefix, metrics) if self._keeps_ledger else None
            try:
                plan.write()
            except Exception as error:
                # Otherwise bytes may yet arrive, and the intent stays so that they get swept.
                if intent and self._group is None and not isinstance(error, TRANSIENT):
                    self._ledger.abandon(intent)
                raise
            if intent:
                self._ledger.finish(intent, metrics, self._retention)
            if plan.meeting:  # So that after `wait`, every process lists the step.
                plan.meeting.lead(lambda: None)
        return plan.prefix.url

    def _damage(self, damaged: Record, cause: errors.OpError) -> errors.DataLossError:
        advice = "No other step is whole"
        for record in reversed(self._ledger.records):
            with contextlib.suppress(errors.NotFoundError, errors.DataLossError):
                if record.name != damaged.name:
                    reading(self._prefix_of(record), _verify)
                    advice = f"The newest good step is {record.step}: restore({record.step})"
                    break
        return errors.DataLossError(
            f"step {damaged.step} of {self.directory!r} is damaged: {cause}. {advice}"
        )


def _checked_step(step: Any) -> int:
    number = whole_number(step, "step")
    if number >= 10**18:
        raise errors.InvalidArgumentError(f"step must be below 10**18, not {number}")
    return number


def _verify(stored: Stored) -> None:
    skeleton_of(stored)
    CheckpointReader(stored).verify()
