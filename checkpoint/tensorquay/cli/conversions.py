"""Commands that make one checkpoint from another, or compare two."""

import math
import re
import sys
import warnings
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import click

from tensorquay.bundle import foreign, names
from tensorquay.bundle.opening import open_stored, prefix_to_write, reading
from tensorquay.bundle.stored import Stored
from tensorquay.cli import output
from tensorquay.conversion.comparing import compare
from tensorquay.conversion.rewriting import Changes, Rewrite
from tensorquay.saved_model.folder import Folder, directory_of, is_saved_model
from tensorquay_core import dtypes
from tensorquay_core.dtypes import DType
from tensorquay_fs import Location, errors, locate

_SIZE = re.compile(r"(\d+\.?\d*(?:e\d{1,2})?) *(?:([kmgt])(i?))?b?")
_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_OTHER_FORMATS = (
    *(".pt", ".pth", ".bin", ".h5", ".hdf5", ".keras", ".npy", ".onnx", ".gguf"),
    *(".pb", ".pbtxt", ".tflite", ".safetensor"),
)


def _size(text: str) -> int:
    if not (match := _SIZE.fullmatch(text.strip().lower().replace("_", ""))):
        raise ValueError(f"{text!r} is not a size like 500MB or 2GiB")
    power = " kmgt".index(match[2] or " ")
    if not (size := int(Decimal(match[1]) * (1024 if match[3] else 1000) ** power)):
        raise ValueError("a size is at least 1 byte")
    return size


def _floating_type(text: str) -> DType:
    name = text.strip().lower()
    dtype = dtypes.as_dtype(_SHORT_DTYPES.get(name, name))
    if not dtype.is_floating or name == "float":  # 64 bits to NumPy, and 32 to the frameworks.
        raise ValueError(f"{text!r} is not a floating-point type like bfloat16 or float32")
    return dtype


def _tolerance(text: str) -> float:
    if not (tolerance := float(text)) >= 0:  # NaN would make everything equal.
        raise ValueError(f"{text!r} is not a number of at least 0")
    return tolerance


def _renaming(text: str) -> tuple[str, str]:
    old, equals, new = text.partition("=")
    if not equals:
        raise ValueError(f"{text!r} is not like OLD=NEW")
    return old, new


_drop_option = click.option(
    "--drop", multiple=True, metavar="PATTERN", help="Leave out a name, subtree or wildcard."
)
_size_option = click.option(
    "--max-shard-size", type=_size, metavar="SIZE", help="Write files of at most this, like 500MB."
)
_overwrite_option = click.option(
    "--overwrite", is_flag=True, help="Replace TARGET, which may be SOURCE itself."
)


@click.command()
@click.argument("source")
@click.argument("target")
@_drop_option
@click.option("--keep-slots", is_flag=True, help="Drop only what --drop names.")
@_size_option
@_overwrite_option
@output.json_option
def strip(
    source: str,
    target: str,
    drop: Sequence[str],
    keep_slots: bool,
    max_shard_size: int | None,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Copy a checkpoint or a SavedModel without its optimizer slots."""
    changes = Changes(drop_slots=not keep_slots, drop=drop, max_shard_size=max_shard_size)
    _rewrite(source, target, changes, overwrite, as_json)


@click.command()
@click.argument("source")
@click.argument("target")
@click.option(
    "--cast", type=_floating_type, metavar="DTYPE", help="Round floating-point tensors to this."
)
@click.option(
    "--select", multiple=True, metavar="PATTERN", help="Keep only a name, subtree or wildcard."
)
@_drop_option
@click.option(
    "--rename",
    multiple=True,
    type=_renaming,
    metavar="OLD=NEW",
    help="Rename a tensor or subtree, in a flat result. NEW may be empty.",
)
@_size_option
@_overwrite_option
@output.json_option
def convert(
    source: str,
    target: str,
    rename: Sequence[tuple[str, str]],
    overwrite: bool,
    as_json: bool,
    **changes: Any,
) -> None:
    """Rewrite a checkpoint in another format, type or layout.

    A TARGET that ends in .safetensors or .npz is written as that. Any other is the prefix of a
    TensorFlow checkpoint, in which sliced tensors are made whole. A SavedModel stays one, with its
    variables resharded.
    """
    if len(dict(rename)) < len(set(rename)):
        raise click.BadParameter("one name is given two new ones", param_hint="'--rename'")
    _rewrite(source, target, Changes(rename=dict(rename), **changes), overwrite, as_json)


@click.command()
@click.argument("first")
@click.argument("second")
@click.option(
    "--tolerance",
    type=_tolerance,
    metavar="NUMBER",
    default=0.0,
    help="The largest absolute difference that counts as equal.",
)
@output.json_option
def diff(first: str, second: str, tolerance: float, as_json: bool) -> None:
    """Compare two checkpoints, of any formats. Exits with 1 if they differ."""
    with output.progress_bar("diff"), open_stored(first) as ours, open_stored(second) as theirs:
        differences, equal = compare(ours, theirs, tolerance)
    if as_json:
        listed = [  # JSON has no infinity.
            each._asdict() | ({"largest": "inf"} if each.largest == math.inf else {})
            for each in differences
        ]
        output.print_json({"equal": equal, "differences": listed})
    else:
        rows = [
            (name, a or "missing", b or "missing", "" if largest is None else f"{largest:.6g}")
            for name, a, b, largest in differences
        ]
        if rows:
            output.print_table(("name", "first", "second", "largest difference"), rows)
        output.print_line(f"{equal} equal, {len(differences)} different")
    sys.exit(bool(differences))


def _rewrite(source: str, target: str, changes: Changes, overwrite: bool, as_json: bool) -> None:
    if is_saved_model(source) and not foreign.suffix_of(locate(target).name):
        _rewrite_model(Folder(source), target, changes, overwrite, as_json)
    else:
        _rewrite_checkpoint(source, target, changes, overwrite, as_json)


def _rewrite_model(
    source: Folder, target: str, changes: Changes, overwrite: bool, as_json: bool
) -> None:
    from tensorquay.saved_model.slimming import copy_model

    if changes.drop or changes.select or changes.rename or changes.cast:
        raise errors.InvalidArgumentError(
            "a SavedModel's graph needs its variables as they are. To change them as a checkpoint, "
            f"give {(source.directory / 'variables' / 'variables').url!r}"
        )
    directory = directory_of(target)
    _refuse_other_formats(directory, "a directory")
    with output.progress_bar("write"):
        report = copy_model(
            source, directory, changes.drop_slots, changes.max_shard_size, overwrite
        )
    if report.slots_in_use:
        note = f"kept {report.slots_in_use} slots, which the model's own functions use"
        output.print_warning(note)
    elif changes.drop_slots and not report.dropped:
        output.print_warning("found no optimizer slots in the model")
    _print_report(directory, report._asdict(), as_json)


def _rewrite_checkpoint(
    source: str, target: str, changes: Changes, overwrite: bool, as_json: bool
) -> None:
    def write(stored: Stored) -> tuple[Rewrite, Location]:
        rewrite = Rewrite(stored, changes)
        return rewrite, rewrite.write(_vacant(target, overwrite))

    with output.progress_bar("write"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        rewrite, written = reading(source, write)
    notes = [str(warning.message) for warning in caught]
    if changes.drop_slots and not rewrite.found_slots:
        notes.append(f"found no optimizer slots in {source!r}")
    if foreign.suffix_of(written.name) and (values := rewrite.python_values()):
        notes.append(f"left out {len(values)} Python values, such as {values[0]!r}")
    for note in notes:
        output.print_warning(note)
    _print_report(written, {"tensors": len(rewrite.kept), "dropped": len(rewrite.dropped)}, as_json)


def _print_report(target: Location, counts: dict[str, int], as_json: bool) -> None:
    if as_json:
        output.print_json({"target": target.url, **counts})
    else:
        output.print_line(
            f"{target.url}: {counts['tensors']} tensors written, {counts['dropped']} dropped"
        )


def _refuse_other_formats(target: Location, instead: str) -> None:
    if target.name.lower().endswith(_OTHER_FORMATS):
        raise errors.InvalidArgumentError(
            f"{target.url!r} is named like a format that cannot be written. "
            f"End it in .safetensors or .npz, or give {instead}"
        )


def _vacant(url: str, overwrite: bool) -> Location:
    target = locate(url)
    file = foreign.without_index(target)
    _refuse_other_formats(target, "a plain prefix")
    if not foreign.suffix_of(target.name):
        target = prefix_to_write(url)
        file = target + names.INDEX_SUFFIX
    if not overwrite and file.find():
        raise errors.AlreadyExistsError(f"{file.url!r} exists. Give --overwrite to replace it")
    return target
