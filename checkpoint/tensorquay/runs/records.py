"""A run's list of steps, as the `checkpoint` file holds it.

TensorFlow's fields list the steps that may be pruned. What they cannot say follows in a comment,
so that one atomic write changes all of it:

    # tensorquay {"version": 1, "kept": {name: time}, "metrics": {name: {...}}, "deleting": [name]}
"""

import functools
import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from google.protobuf.text_encoding import CEscape

from tensorquay.bundle import state_file
from tensorquay.bundle.names import INDEX_SUFFIX
from tensorquay_fs import errors

STEM = "ckpt-"
TICK = 1e-3
"""Seconds. Records differ in time by at least this, so their order survives a wrong clock."""

_VERSION = 1
_MARK = "# tensorquay "
_COMMENT = re.compile(rf"^[ \t]*{_MARK}(.*)".encode(), re.MULTILINE)
_LAST_NUMBER = re.compile(r"(?<![0-9])([0-9]{1,18})[^0-9]*\Z")


class Record(NamedTuple):
    """One save of one step. Records sort in the order that they were saved."""

    time: float
    """If it is unknown: 0, or `TICK` for the latest."""
    step: int
    name: str
    kept: bool = False
    """Never pruned: a milestone, or a checkpoint that nobody handed over for pruning."""
    metrics: Mapping[str, float] = {}

    @property
    def identity(self) -> tuple[str, float]:
        """Differs for each save of a step, if its writer recorded times."""
        return self.name, self.time if self.time > TICK else 0.0

    @classmethod
    def named(cls, name: str, time: float, kept: bool) -> "Record":
        """The step is the last number in the name, or 0."""
        number = _LAST_NUMBER.search(name)
        return cls(time, int(number[1]) if number else 0, name, kept)


class Listing(NamedTuple):
    records: Mapping[str, Record] = {}
    deleting: frozenset[str] = frozenset()
    """Steps that were pruned, and whose files may still be there."""

    def in_order(self) -> list[Record]:
        """Oldest save first. Of two checkpoints with one step number, only the later."""
        by_step = {record.step: record for record in sorted(self.records.values())}
        return sorted(by_step.values())

    def encode(self) -> bytes:
        records = self.in_order()
        listed = [record for record in records[:-1] if not record.kept] + records[-1:]
        lines = [f"model_checkpoint_path: {_quoted(record.name)}" for record in records[-1:]]
        lines += [f"all_model_checkpoint_paths: {_quoted(record.name)}" for record in listed]
        lines += [f"all_model_checkpoint_timestamps: {record.time!r}" for record in listed]
        comment = {
            "version": _VERSION,
            "kept": {record.name: record.time for record in records if record.kept},
            "metrics": {record.name: record.metrics for record in records if record.metrics},
            "deleting": sorted(self.deleting),
        }
        return "\n".join([*lines, _MARK + json.dumps(comment), ""]).encode()

    @classmethod
    def decode(cls, data: bytes, url: str) -> "Listing":
        try:
            data = state_file.edited_text(data).encode()
            records = _tensorflows_records(_COMMENT.sub(b"", data), url)
            latest = next(reversed(records), None)
            deleting = _add_comment(data, records, url)
        except UnicodeError as error:  # Its `repr` would hold the whole file.
            raise errors.DataLossError(f"{url!r} is damaged: {error}") from None
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise errors.DataLossError(f"{url!r} is damaged: {error!r}") from error
        # People roll a run back by editing the first line.
        if latest is not None and (newest := max(records.values())).name != latest:
            records[latest] = records[latest]._replace(time=newest.time + TICK)
        return cls(records, frozenset(deleting) - records.keys())


def _tensorflows_records(data: bytes, url: str) -> dict[str, Record]:
    """Ends with the latest. As in TensorFlow, only a step with a recent timestamp may be pruned."""
    state = state_file.parse(data, url)
    names = [_file_name(path) for path in state.all_model_checkpoint_paths]
    times = state.all_model_checkpoint_timestamps
    if len(times) == len(names):
        preserved = state.last_preserved_timestamp
        found = [(_checked_time(time), time <= preserved) for time in times]
    else:
        found = [(0.0, True)] * len(names)
    records = {name: Record.named(name, *rest) for name, rest in zip(names, found, strict=True)}
    if latest := _file_name(state.model_checkpoint_path):
        record = records.pop(latest, Record.named(latest, 0.0, kept=True))
        records[latest] = record._replace(time=record.time or TICK)
    return records


def _add_comment(data: bytes, records: dict[str, Record], url: str) -> Iterable[str]:
    """Returns the names that are being deleted."""
    if not (match := _COMMENT.search(data)):
        return ()
    comment = json.loads(match[1])
    if comment["version"] != _VERSION:
        raise errors.UnimplementedError(f"{url!r} was written by a newer Tensorquay: upgrade it")
    for name, time in comment["kept"].items():
        records[_file_name(name)] = Record.named(_file_name(name), _checked_time(time), kept=True)
    for name in comment["metrics"].keys() & records.keys():
        metrics = {key: float(value) for key, value in comment["metrics"][name].items()}
        records[name] = records[name]._replace(metrics=metrics)
    return [_file_name(name) for name in comment["deleting"]]


def _file_name(path: str) -> str:
    """Runs get moved and copied, so a recorded path always means the file beside the list."""
    return path.rpartition("/")[2].rpartition("\\")[2].removesuffix(INDEX_SUFFIX)


def _checked_time(time: float) -> float:
    if not math.isfinite(time):
        raise ValueError(f"{time} is not a time")
    return time


@functools.lru_cache(maxsize=1 << 16)  # The whole list is written again at each save.
def _quoted(name: str) -> str:
    return f'"{CEscape(name.encode(), as_utf8=False)}"'
