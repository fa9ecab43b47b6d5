"""Which steps a run keeps."""

import datetime
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

from tensorquay.arguments import seconds, whole_number
from tensorquay.runs.records import Record
from tensorquay_fs import errors

Best: TypeAlias = tuple[str, Literal["min", "max"]] | tuple[str, Literal["min", "max"], int]

_SIGNS = {"min": 1, "max": -1}


class Retention:
    """A step stays if any one rule wants it."""

    def __init__(
        self,
        max_to_keep: int | None,
        keep_every: int | None,
        keep_for: float | datetime.timedelta | None,
        best: Best | None,
    ) -> None:
        self._last = None if max_to_keep is None else whole_number(max_to_keep, "max_to_keep", 1)
        self._every = None if keep_every is None else whole_number(keep_every, "keep_every", 1)
        self._seconds = None if keep_for is None else seconds(keep_for, "keep_for")
        self._metric: str | None
        self._metric, self._sign, self._best_count = (None, 1, 0) if best is None else _rule(best)

    def checked_metrics(self, metrics: Mapping[str, Any] | None) -> dict[str, float]:
        try:
            checked = {name: float(value) for name, value in (metrics or {}).items()}
            if not all(isinstance(name, str) for name in checked):
                raise TypeError("a name is not a string")
        except (TypeError, ValueError, AttributeError, OverflowError) as error:
            raise errors.InvalidArgumentError(
                f"metrics must map names to numbers: {error}"
            ) from error
        if checked and self._metric is not None and self._metric not in checked:
            raise errors.InvalidArgumentError(
                f"the best steps are chosen by {self._metric!r}, and metrics has {list(checked)}"
            )
        return checked

    def is_milestone(self, step: int) -> bool:
        return self._every is not None and step % self._every == 0

    def best(self, records: Sequence[Record]) -> list[Record]:
        """Best first. Of equals the earlier wins, and NaN never does."""
        if (metric := self._metric) is None:
            return []
        rated = [each for each in records if not math.isnan(each.metrics.get(metric, math.nan))]
        rated.sort(key=lambda record: self._sign * record.metrics[metric])
        return rated[: self._best_count]

    def unwanted(self, records: Sequence[Record]) -> set[str]:
        """Name the steps to prune, given all of them with the oldest save first."""
        if self._last is None:
            return set()
        young = math.inf if self._seconds is None else time.time() - self._seconds
        return {
            record.name
            for record in records[: -self._last]
            if not (record.kept or record.time > young or self.is_milestone(record.step))
        } - {record.name for record in self.best(records)}


def _rule(best: Any) -> tuple[str, int, int]:
    match best:
        case (str(metric), str(mode), *count) if mode.lower() in _SIGNS and len(count) < 2:
            number = whole_number(count[0], "the count in best", 1) if count else 1
            return metric, _SIGNS[mode.lower()], number
    raise errors.InvalidArgumentError(
        f"best must be like ('loss', 'min') or, to keep three, ('accuracy', 'max', 3), not {best!r}"
    )
