"""The command `run`, and how it reads inputs and writes outputs."""

import base64
import io
import json
import math
import signal
import sys
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from tokenize import TokenError
from typing import Any

import click
import numpy as np
from numpy.lib import format as npy

from tensorquay.bundle import foreign
from tensorquay.bundle.npz import Npz
from tensorquay.cli import output
from tensorquay.conversion.exports import is_member_name
from tensorquay.saved_model.graphs import DEFAULT_SIGNATURE
from tensorquay.saved_model.loading import load
from tensorquay_fs import errors, locate

_SHOWN_ELEMENTS = 1000


def _npz_name(text: str) -> str:
    if foreign.suffix_of(text) != foreign.NPZ:
        raise ValueError(f"{text!r} does not end in .npz. For JSON, redirect what --json prints")
    return text


@click.command()
@click.argument("model")
@click.argument("inputs", nargs=-1)
@click.option("-s", "--signature", help="By default the only one, or serving_default.")
@click.option("--tags", help="The graph's tags, with commas between them.")
@click.option("--variables", metavar="CHECKPOINT", help="Take the weights from this instead.")
@click.option("--jit", is_flag=True, help="Compile with XLA.")
@click.option(
    "-o",
    "--output",
    "target",
    type=_npz_name,
    metavar="FILE",
    help="Write the outputs to this .npz.",
)
@output.json_option
def run(
    model: str,
    inputs: Sequence[str],
    signature: str | None,
    target: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Run a SavedModel's signature.

    Each of INPUTS is a .npy, .npz or .json file at any URL, JSON itself, or - for JSON on standard
    input. Put NAME= before one that holds a single array, unless the signature has only one input.
    In JSON, {"b64": "..."} stands for bytes.
    """
    with output.progress_bar("load"):
        signatures = load(model, **options).signatures
    name = signature or (next(iter(signatures)) if len(signatures) == 1 else DEFAULT_SIGNATURE)
    if name not in signatures:
        raise errors.NotFoundError(f"the model has no signature {name!r}, only {list(signatures)}")
    arrays = _read_inputs(inputs, list(signatures[name].inputs))
    with _ended_by_ctrl_c() if options["jit"] else nullcontext():
        results = _flattened(signatures[name](**arrays))
    if target:
        _write_npz(target, results)
    if as_json:
        output.print_json({key: _to_json(array.tolist()) for key, array in results.items()})
        return
    for key, array in results.items():
        output.print_line(
            f"{key}: {'string' if array.dtype == object else array.dtype} {list(array.shape)}"
        )
        if not target:
            for line in np.array2string(array, threshold=_SHOWN_ELEMENTS).splitlines():
                output.print_line(line)


@contextmanager
def _ended_by_ctrl_c() -> Iterator[None]:
    """Leave Ctrl-C to the system, as Python hears of it only once a compiled loop has ended."""
    before = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, signal.SIG_DFL if callable(before) else before)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def _read_inputs(arguments: Sequence[str], names: Sequence[str]) -> dict[str, Any]:
    inputs: dict[str, Any] = {}
    for argument in arguments:
        name, equals, rest = map(str.strip, argument.partition("="))
        # A path or JSON may hold an equals sign too.
        is_named = equals and (name in names or name.isidentifier())
        value = _read_value(rest if is_named else argument.strip())
        if is_named:
            is_archive = isinstance(value, dict) and (name in value or len(value) == 1)
            value = {name: value.get(name, *list(value.values())[:1]) if is_archive else value}
        elif not isinstance(value, dict):
            if len(names) != 1:
                raise errors.InvalidArgumentError(f"put NAME= before {argument!r}, one of {names}")
            value = {names[0]: value}
        if twice := inputs.keys() & value.keys():
            raise errors.InvalidArgumentError(f"input {min(twice)!r} is given twice")
        inputs |= value
    return inputs


def _read_value(text: str) -> Any:
    kind = text.rpartition(".")[2].lower()
    try:
        if kind == "npz":
            with Npz(locate(text)) as archive:
                return dict(zip(archive.entries, archive.read([*archive.entries]), strict=True))
        if kind == "npy":
            return npy.read_array(io.BytesIO(locate(text).read()[0]), allow_pickle=False)
        if text == "-" and sys.stdin is None:
            raise errors.InvalidArgumentError("'-' stands for standard input, which is closed")
        data: Any = sys.stdin.buffer.read() if text == "-" else text
        return json.loads(
            locate(text).read()[0] if kind == "json" else data, object_pairs_hook=_from_json
        )
    except errors.OpError:
        raise
    except (ValueError, TypeError, SyntaxError, TokenError, RecursionError) as error:
        raise errors.InvalidArgumentError(
            f"{text[:100]!r} is neither JSON nor a readable .npy, .npz or .json file: {error}"
        ) from None


def _from_json(pairs: list[tuple[str, Any]]) -> Any:
    if len(value := dict(pairs)) < len(pairs):
        twice = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise errors.InvalidArgumentError(f"input {twice!r} is given twice")
    return base64.b64decode(value["b64"], validate=True) if value.keys() == {"b64"} else value


def _to_json(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_to_json, value))
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"b64": base64.b64encode(value).decode()}
    if isinstance(value, complex):
        return _to_json([value.real, value.imag])
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _flattened(results: dict[str, Any]) -> dict[str, Any]:
    """Give each part of a sparse or ragged output a name of its own."""
    flat: dict[str, Any] = {}
    for name, value in results.items():
        if isinstance(value, tuple):
            parts = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
            flat |= {f"{name}/{part}": array for part, array in parts}
        else:
            flat[name] = value
    return flat


def _write_npz(url: str, results: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:  # `np.savez` reserves some names.
        for name, array in results.items():
            if not is_member_name(name):
                raise errors.InvalidArgumentError(f".npz cannot hold the name {name!r}: use --json")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, _storable(name, array))
    (file := locate(url)).parent.make_directories()
    file.write(buffer.getbuffer())


def _storable(name: str, array: Any) -> Any:
    """Return the same values in a type that NumPy can read back."""
    if array.dtype != object:
        is_foreign = array.dtype.type.__module__ != "numpy"  # Such as bfloat16.
        return array.astype(np.float32) if is_foreign else array
    if any(x.endswith(b"\0") for x in array.flat):
        raise errors.InvalidArgumentError(f".npz would cut the NULs off {name!r}: use --json")
    return array.astype(bytes)
