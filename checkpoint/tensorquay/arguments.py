"""Checks on numbers that users pass in."""

import datetime
import numbers
import operator
from typing import Any

from tensorquay_fs import errors


def whole_number(value: Any, name: str, least: int = 0) -> int:
    """Accept an integer of any library, or a float with no fraction, such as `5e8`."""
    try:
        is_round = isinstance(value, numbers.Real) and value % 1 == 0
        number = int(value) if is_round else operator.index(value)
    except TypeError:
        number = None
    if number is None or number < least or isinstance(value, bool):
        raise errors.InvalidArgumentError(
            f"{name} must be a whole number of at least {least}, not {value!r}"
        )
    return number


def seconds(value: Any, name: str) -> float:
    """Accept a `timedelta`, or a real number of any library."""
    number = value.total_seconds() if isinstance(value, datetime.timedelta) else value
    if not (isinstance(number, numbers.Real) and float(number) >= 0) or isinstance(value, bool):
        raise errors.InvalidArgumentError(
            f"{name} must be a timedelta or a number of at least 0 seconds, not {value!r}"
        )
    return float(number)
