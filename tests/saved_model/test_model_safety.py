"""A model reads only its folder, writes nothing, runs no Python, and cannot ask for the absurd."""

import contextlib
import itertools
import os
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pyarrow.fs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorquay as tq
import tensorquay_fs
from saved_model import handmade, zoo
from saved_model.handmade import BOOL, FLOAT, INT64, STRING, call, constant, function, node, types
from tensorquay import errors
from tensorquay.saved_model.folder import Folder
from tensorquay_core.ops import table
from tensorquay_core.schemas.saved_model_pb2 import SavedModel

load = tq.saved_model.load
T = {"T": {"type": FLOAT}}


def run(directory, signature="it"):
    return load(directory).signatures[signature](1.0)["y"]


@pytest.fixture
def secret(tmp_path):
    (tmp_path / "secret").write_text("private")
    return tmp_path / "secret"


def test_an_asset_may_lie_deeper(tmp_path):
    handmade.reading_asset(tmp_path, "de/wör ter.txt")
    (tmp_path / "assets/de").mkdir()
    (tmp_path / "assets/de/wör ter.txt").write_text("own")
    assert run(tmp_path, "read") == b"own"


@pytest.mark.parametrize(
    ("name", "more"),
    [
        *[
            (name, b"")
            for name in ("../../secret", "{}", "..\\..\\secret", "%2e%2e/%2E./secret", "")
        ],
        *[("a", more) for more in (b"/../../../secret", b"\0")],
    ],
)
def test_an_asset_name_cannot_leave_the_folder(name, more, secret, tmp_path):
    directory = handmade.reading_asset(tmp_path / "model", name.format(secret), more)
    with pytest.raises(errors.PermissionDeniedError, match="only its own folder"):
        run(directory, "read")


def test_a_path_in_the_graph_cannot_leave_the_folder(secret, tmp_path, memory_url):
    tq.gfile.GFile(f"{memory_url}/secret", "w").close()
    shutil.copy(secret, tmp_path / "model-private")
    for path in (secret, f"file://{secret}", f"{memory_url}/secret", tmp_path / "model-private"):
        nodes = [constant("path", os.fsencode(path)), node("read", "ReadFile", "path")]
        with pytest.raises(errors.PermissionDeniedError):
            run(handmade.write(tmp_path / "model", nodes, {"it": ("read:0", STRING)}))


def test_a_restore_op_reads_no_other_checkpoint(tmp_path):
    prefix = tq.save(tmp_path / "other", {"w": np.float32(7)})
    texts = {"prefix": prefix.encode(), "key": b"w/.ATTRIBUTES/VARIABLE_VALUE", "slice": b""}
    nodes = [
        *map(constant, texts, texts.values()),
        node("w", "RestoreV2", *texts, dtypes=types(FLOAT)),
    ]
    with pytest.raises(errors.PermissionDeniedError):
        run(handmade.write(tmp_path / "model", nodes, {"it": ("w:0", FLOAT)}))


def test_links_cannot_leave_the_folder(secret, disk, tmp_path):
    directory = Path(handmade.reading_asset(tmp_path / "model", "link"))
    (directory / "assets/link").symlink_to(secret)
    with pytest.raises(errors.PermissionDeniedError, match="link out of it"):
        load(f"{disk}{directory}")
    original = Path(zoo.specimen("control_flow").directory)
    shutil.copy(original / "saved_model.pb", directory)
    (directory / "variables").symlink_to(original / "variables")
    with pytest.raises(errors.PermissionDeniedError, match="link out of it"):
        load(f"{disk}{directory}")


@pytest.mark.parametrize("wrapper", ["dir", "dir in a cache", "subtree"])
def test_links_are_checked_behind_a_wrapper(wrapper, secret, register, tmp_path):
    if wrapper == "subtree":
        inner = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
    else:
        inner = fsspec.filesystem("dir", path=str(tmp_path), target_protocol="file")
    if "cache" in wrapper:
        inner = fsspec.filesystem("simplecache", fs=inner)
    register("wrapped", "pyarrow" if wrapper == "subtree" else "fsspec", filesystem=inner)
    for name, target in {"bad": secret, "good": "../text"}.items():
        directory = Path(handmade.reading_asset(tmp_path / name, "link"))
        (directory / "text").write_text("own")
        (directory / "assets/link").symlink_to(target)
    assert run("wrapped://good", "read") == b"own"
    with pytest.raises(errors.PermissionDeniedError, match="link out of it"):
        load("wrapped://bad")


@pytest.mark.parametrize("name", ["saved_model.pb", "saved_model.pbtxt"])
def test_the_graph_is_no_link_out_either(name, secret, disk, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / name).symlink_to(secret)
    with pytest.raises(errors.PermissionDeniedError, match="link out of it"):
        load(f"{disk}{tmp_path / 'model'}")


def test_a_folder_is_itself_through_any_link_and_backend(disk, tmp_path):
    directory = handmade.reading_asset(tmp_path / "model", "a")
    (tmp_path / "latest").symlink_to(directory)
    assert Folder(directory).is_at(tensorquay_fs.locate(f"{disk}{tmp_path / 'latest'}"))
    assert not Folder(directory).is_at(tensorquay_fs.locate(f"{disk}{tmp_path / 'other'}"))


def test_links_to_a_model_and_within_a_hub_cache_are_fine(disk, tmp_path):
    snapshot = Path(handmade.reading_asset(tmp_path / "snapshots/1", "a"))
    (snapshot / "assets/a").write_text("own")
    (tmp_path / "latest").symlink_to(snapshot)
    assert run(f"{disk}{tmp_path / 'latest'}", "read") == b"own"
    (tmp_path / "blobs").mkdir()
    for file in (snapshot / "assets/a", snapshot / "saved_model.pb"):
        file.symlink_to(file.rename(tmp_path / "blobs" / file.name))
    assert run(f"{disk}{snapshot}", "read") == b"own"


@pytest.mark.parametrize(
    "op", ["WriteFile", "SaveV2", "Save", "MatchingFiles", "EagerPyFunc", "PyFunc", "Rpc"]
)
def test_ops_that_reach_outside_never_run(op, tmp_path):
    target = tmp_path / "written"
    nodes = [constant("path", os.fsencode(target)), node("act", op, "path", "path")]
    nodes.append(node("y", "Identity", "x", "^act", **T))
    init = {"legacy_init_op": {"node_list": {"value": ["act"]}}}
    directory = handmade.write(
        tmp_path / "model", nodes, {"it": ("y:0", FLOAT)}, collection_def=init
    )
    with pytest.raises(errors.UnimplementedError, match=op):
        run(directory)
    assert run(directory, "echo") == 1
    assert os.listdir(tmp_path) == ["model"]


def test_only_three_ops_take_a_path():
    """A new one needs a look at what it may reach."""
    names = {"filename", "prefix", "file_pattern", "pattern_", "path", "address", "token"}
    found = {
        op.name.removesuffix("V2")
        for op in table.all_ops().values()
        if names & {*op.attrs, *(x.name for x in op.inputs)}
    }
    assert found == {"ReadFile", "Restore", "InitializeTableFromTextFile"}


def test_printing_reaches_no_file_or_terminal(tmp_path, capfd, caplog):
    stream = {"s": f"file://{tmp_path}/written".encode()}
    nodes = [constant("text", b"\x1b[2J"), node("say", "PrintV2", "text", output_stream=stream)]
    nodes.append(node("y", "Identity", "x", "^say", **T))
    with caplog.at_level("INFO"):
        run(handmade.write(tmp_path / "model", nodes, {"it": ("y:0", FLOAT)}))
    assert os.listdir(tmp_path) == ["model"]
    assert (caplog.messages, tuple(capfd.readouterr())) == ([r"'\x1b[2J'"], ("", ""))


def test_names_are_never_code(tmp_path):
    name = f"\"'\nopen({str(tmp_path / 'written')!r}, 'w')#"
    model = load(
        handmade.write(tmp_path / "model", [node(name, "Neg", "x", **T)], {"it": (name, FLOAT)})
    )
    assert [model.signatures["it"](1.0)["y"] for _ in range(8)] == [-1] * 8
    assert os.listdir(tmp_path) == ["model"]


def test_a_path_is_fed_only_to_a_string(tmp_path):
    assets = [{"filename": "a", "tensor_info": {"name": "x:0"}}]
    with pytest.raises(errors.InvalidArgumentError, match="no string"):
        load(handmade.write(tmp_path, [], {}, asset_file_def=assets))


def chain(depth, fan_out):
    """Functions of which each calls the next `fan_out` times."""
    functions = [function(f"f{depth}", [], "x")]
    for at in range(depth):
        inputs = ["x", *(f"c{k}:output:0" for k in range(fan_out))]
        calls = [call(f"c{k}", f"f{at + 1}", inputs[k]) for k in range(fan_out)]
        functions.append(function(f"f{at}", calls, inputs[-1]))
    return [call("y", "f0", "x")], functions


def nested(op, count, *inputs, **attrs):
    names = ["x", *(f"n{at}" for at in range(count - 1)), "y"]
    return [node(b, op, a, *inputs, **T, **attrs) for a, b in itertools.pairwise(names)]


HUGE = {"dtype": FLOAT, "tensor_shape": {"dim": [{"size": 2**30}] * 2}, "float_val": [1, 2]}
ABSURD = {
    "constant": ([node("y", "Const", dtype={"type": FLOAT}, value={"tensor": HUGE})], []),
    "fill": ([constant("size", np.int32([2**30] * 2)), node("y", "Fill", "size", "x", **T)], []),
    "recursion": ([call("y", "f", "x")], [function("f", [call("c", "f", "x")], "c:output:0")]),
    "depth": chain(2000, 1),
    "fan-out": chain(40, 2),
    "cycle": ([node("y", "Neg", "z", **T), node("z", "Neg", "y", **T)], []),
    "loops": (nested("Enter", 500, frame_name={"s": b"frame"}), []),
    "list": ([node("y", "Unpack", "x", num={"i": 2**40}, **T)], []),
}


@pytest.mark.parametrize("name", ABSURD)
def test_the_absurd_is_refused(name, tmp_path):
    nodes, functions = ABSURD[name]
    with pytest.raises((errors.ResourceExhaustedError, errors.InvalidArgumentError)):
        run(handmade.write(tmp_path, nodes, {"it": ("y:0", FLOAT)}, functions))


def test_deep_text_is_refused(tmp_path):
    inner = "func { attr { value { " * 5000
    (tmp_path / "saved_model.pbtxt").write_text(
        "meta_graphs { graph_def { node { attr { value { " + inner
    )
    with pytest.raises(errors.DataLossError):
        load(tmp_path)


def test_a_long_chain_and_a_hard_pattern_are_fine(tmp_path):
    nodes = [*nested("Neg", 5000), constant("text", b"a" * 5000)]
    nodes.append(node("match", "StaticRegexFullMatch", "text", pattern={"s": b"(a+)+b"}))
    handmade.write(tmp_path, nodes, {"it": ("y:0", FLOAT), "match": ("match:0", BOOL)})
    assert (run(tmp_path), run(tmp_path, "match")) == (1, False)


@pytest.mark.parametrize("name", ["graph_with_adam", "text_and_tables"])
@settings(max_examples=25)
@given(st.randoms(use_true_random=False))
def test_a_scrambled_graph_raises_only_our_errors(name, random):
    specimen, directory = zoo.specimen(name), f"memory://scrambled/{name}"
    proto = SavedModel.FromString(Path(specimen.directory, "saved_model.pb").read_bytes())
    graph = proto.meta_graphs[0].graph_def
    for nodes in [graph.node, *(x.node_def for x in graph.library.function)] * 2:
        victim, donor = random.choice(nodes or graph.node), random.choice(nodes or graph.node)
        match random.randrange(12):
            case 0:
                victim.op = donor.op
            case 1:
                victim.input[:] = donor.input[:]
            case 2:
                del victim.input[-1:]
            case 3:
                victim.attr["dtype" if "dtype" in victim.attr else "T"].type = INT64
    tq.gfile.copytree(specimen.directory, directory, overwrite=True)
    with tq.gfile.GFile(f"{directory}/saved_model.pb", "wb") as file:
        file.write(proto.SerializeToString())
    with contextlib.suppress(errors.OpError):
        signature, inputs, expected = specimen.calls[0]
        assert load(directory).signatures[signature](**inputs).keys() == expected.keys()
