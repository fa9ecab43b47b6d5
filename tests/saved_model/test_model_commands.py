"""`inspect`, `run`, `strip` and `convert`, on SavedModels."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import tensorquay as tq
from saved_model import handmade, zoo
from saved_model.handmade import FLOAT, node
from saved_model.test_model_export import RUNNERS, Network, X, arrays, our_runner
from support.fixtures import CORPUS, needs_corpus
from tensorquay import core
from tensorquay.cli import main


def command(*arguments, status=0, stdin=None):
    result = CliRunner().invoke(main, list(map(str, arguments)), stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def report(*arguments, **options):
    return json.loads(command(*arguments, "--json", **options).stdout)


def test_inspect_shows_tags_signatures_and_sizes():
    directory = zoo.specimen("text_and_tables").directory
    described = report("inspect", directory)
    (graph,) = described["graphs"]
    signature = graph["signatures"]["serving_default"]
    assert (graph["tags"], signature["unsupported_ops"]) == (["serve"], [])
    assert signature["inputs"] == {"lines": {"dtype": "string", "shape": [None]}}
    assert described["assets"] == {"vocabulary.txt": 16}
    assert described["graph_bytes"] == Path(directory, "saved_model.pb").stat().st_size
    text = command("inspect", zoo.specimen("graph_with_adam").directory).stdout
    for line in (
        "tags: serve",
        "signature serving_default",
        "input x: float32 [None, 4]",
        "optimizer slots",
    ):
        assert line in text


def test_inspect_lists_unsupported_ops(tmp_path):
    handmade.write(
        tmp_path, [node("a", "Zeta", "x", "x"), node("y", "Odd\x1b", "a")], {"it": ("y:0", FLOAT)}
    )
    signatures = report("inspect", tmp_path)["graphs"][0]["signatures"]
    assert [x["unsupported_ops"] for x in signatures.values()] == [[], ["Odd\x1b", "Zeta"]]
    assert r"unsupported ops: Odd\x1b, Zeta" in command("inspect", tmp_path).stdout


def test_run_takes_npy_npz_and_json(tmp_path, memory_url):
    directory, (_, (_, inputs, expected), _) = zoo.specimen("control_flow")
    text = json.dumps({name: x.tolist() for name, x in inputs.items()})
    np.save(tmp_path / "x=1.npy", inputs["x"])
    np.savez(tmp_path / "all.npz", **inputs)
    (tmp_path / "ALL.JSON").write_text(text, "utf-8-sig")
    (tmp_path / "wide.json").write_text(text, "utf-16")
    (tmp_path / "spaced.json").write_text(
        f"\n{json.dumps(json.loads(text), indent=chr(9))} \n", newline="\r\n"
    )
    tq.gfile.copy(tmp_path / "all.npz", f"{memory_url}/all.npz")
    for arguments in [
        [f"x={tmp_path}/x=1.npy", "n=2"],
        [f"x={tmp_path}/all.npz", '{"n": 2}'],
        [f"x = {tmp_path}/all.npz", "n=2.0"],
        *[[x] for x in (f"{memory_url}/all.npz", tmp_path / "ALL.JSON", text, "-")],
        [tmp_path / "wide.json"],
        [f" {tmp_path}/spaced.json "],
    ]:
        outputs = report("run", directory, *arguments, stdin=text)
        zoo.assert_matches({name: np.float32(y) for name, y in outputs.items()}, expected)
    printed = command("run", directory, text, "--jit", "-o", tmp_path / "new/out.npz").stdout
    zoo.assert_matches(dict(np.load(tmp_path / "new/out.npz")), expected)
    assert "scan: float32 [3, 4]" in printed


def test_run_handles_text_bytes_and_sparse_outputs(tmp_path):
    directory = zoo.specimen("text_and_tables").directory
    outputs = report("run", directory, '["für dog", {"b64": "/yBh"}]')
    assert outputs["joined"] == ["dog+für", {"b64": "YSv/"}]
    directory, ((_, inputs, expected),) = zoo.specimen("estimator_columns")
    np.save(tmp_path / "records.npy", inputs["records"][2:].astype(bytes))
    command("run", directory, tmp_path / "records.npy", "-o", tmp_path / "out.npz")
    assert np.load(tmp_path / "out.npz")["pets/values"].tolist() == expected["pets"][1][2:].tolist()


def exported(directory, function, dtype=core.float32):
    signature = core.function(function, [core.TensorSpec(None, dtype)])
    return tq.saved_model.save(core.Module(), directory, signature)


def test_run_rounds_no_integer(tmp_path):
    model = exported(tmp_path, lambda x: {"y": x}, core.uint64)
    for values in ([2**63 + 1, 1], [2**53 + 1, 1.0]):
        assert report("run", model, json.dumps(values)) == {"y": values}


def test_run_writes_only_what_numpy_reads_back(tmp_path):
    model = exported(tmp_path / "model", lambda x: {"y": core.cast(x, core.bfloat16)})
    command("run", model, "[1.5]", "-o", tmp_path / "OUT.NPZ")
    assert np.load(tmp_path / "OUT.NPZ")["y"].tolist() == [1.5]
    assert ".npz" in command("run", model, "1", "-o", tmp_path / "out.json", status=2).stderr


@pytest.mark.parametrize("name", ["../../escape", "/tmp/absolute", "cut\0short"])
def test_run_writes_no_member_that_unzips_elsewhere(name, tmp_path):
    model = exported(tmp_path, lambda x: {name: x})
    result = command("run", model, "1", "-o", tmp_path / "out.npz", status=1)
    assert "cannot hold the name" in result.stderr
    assert not (tmp_path / "out.npz").exists()


def test_run_says_what_is_wrong_in_one_line(tmp_path):
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    np.save(header := tmp_path / "header.npy", np.ones(4))
    header.write_bytes(header.read_bytes().replace(b"}", b"("))
    np.savez_compressed(deflated := tmp_path / "deflated.npz", x=zoo.floats(99, 4))
    deflated.write_bytes((data := deflated.read_bytes())[:60] + b"\xff" * 30 + data[90:])
    for arguments, message in [
        (["n=1"], "input 'x' is missing"),
        (["n=1", "x=[1]"], "input 'x' must be float32"),
        (["n=1", "n=2"], "twice"),
        (['{"n": 1, "n": 2}'], "'n' is given twice"),
        (["n=1", "x=[[1, 2, null, 4]]"], "None"),
        (["n=1.5", "x=[[1, 2, 3, 4]]"], "input 'n' must be int32"),
        (["[1]"], "put NAME="),
        (["x=[1,"], "neither JSON"),
        ([f"x={tmp_path}/pickled.npy"], "pickle"),
        ([f"x={header}"], "header.npy"),
        ([deflated], "is damaged"),
        ([f"x={tmp_path}/absent.npy"], "absent.npy"),
        (["-s", "other"], "only ['serving_default']"),
        (["--tags", "train"], "no graph tagged"),
    ]:
        (line,) = command(
            "run", zoo.specimen("control_flow").directory, *arguments, status=1
        ).stderr.splitlines()
        assert message in line


def keys(directory):
    with tq.open(directory) as reader:
        return set(reader)


def check(directory, specimen, runners, tf):
    for runner in runners:
        run = runner(tf, directory)
        for signature, inputs, expected in specimen.calls:
            zoo.assert_matches(run(signature, inputs), expected)


@pytest.mark.parametrize(
    "name",
    [
        "keras_with_adam",
        "tf_keras_with_adam",
        "tf_keras_with_old_adam",
        "graph_with_adam",
        "text_with_adam",
    ],
)
def test_strip_leaves_a_model_that_tensorflow_runs(name, tmp_path, tf):
    specimen, target = zoo.specimen(name), tmp_path / "slim"
    slots = {x["key"] for x in report("inspect", specimen.directory)["tensors"] if x["slot"]}
    assert report("strip", specimen.directory, target)["dropped"] == len(slots) >= 6
    assert keys(target) == keys(specimen.directory) - slots
    # TensorFlow's first loader cannot run a Keras 3 model saved this way, stripped or not.
    check(target, specimen, RUNNERS[:2] if name == "keras_with_adam" else RUNNERS, tf)
    model = tf.saved_model.load(target)
    tf.saved_model.save(model, tmp_path / "again", model.signatures)
    if name.startswith("tf_keras"):
        import tf_keras

        assert tf_keras.models.load_model(target).train_on_batch(X, X[:, :2]) > 0


def test_strip_keeps_the_slots_that_a_signature_uses(tmp_path, tf):
    specimen = zoo.specimen("graph_that_trains")
    assert (
        "slots, which the model's own functions use"
        in command("strip", specimen.directory, tmp_path).stderr
    )
    check(tmp_path, specimen, [our_runner], tf)


def test_strip_works_on_our_own_exports(tmp_path, tf):
    (module := Network()).train(X)
    source = tq.saved_model.save(module, tmp_path / "whole")
    assert report("strip", source, tmp_path / "slim")["dropped"] == 4
    check(
        tmp_path / "slim",
        zoo.Specimen("", [("serving_default", {"rows": X}, arrays(module.serve(X)))]),
        RUNNERS,
        tf,
    )


@pytest.mark.parametrize("name", ["tf_keras_with_adam", "text_and_tables", "estimator_columns"])
def test_convert_reshards_through_a_store(name, store_url, tmp_path, tf):
    specimen, source = zoo.specimen(name), tmp_path / "source"
    shutil.copytree(specimen.directory, source)
    (source / "assets.extra").mkdir()
    (source / "assets.extra/warm up").write_text("kept")
    command("convert", source, f"{store_url}/split", "--max-shard-size", "64B")
    tq.gfile.copytree(f"{store_url}/split", target := tmp_path / "fetched")
    assert len(list(target.glob("variables/*.data-*"))) > 1
    assert keys(target) == keys(source)
    assert (target / "assets.extra/warm up").read_text() == "kept"
    assert not (target / "fingerprint.pb").exists()
    check(target, specimen, [our_runner, zoo.session_runner], tf)


def test_rewriting_refuses_to_harm_a_model(tmp_path):
    source = shutil.copytree(zoo.specimen("graph_with_adam").directory, tmp_path / "source")
    command("strip", source, target := tmp_path / "target")
    for arguments, message in [
        (["strip", source, target], "already holds"),
        (["strip", source, f"{source}/.", "--overwrite"], "in place"),
        (["convert", source, tmp_path / "cast", "--cast", "float16"], "as they are"),
        (["convert", source, tmp_path / "model.tflite"], "format that cannot be written"),
    ]:
        assert message in command(*arguments, status=1).stderr
    command("convert", source, target, "--overwrite")
    assert keys(target) == keys(source)
    command("convert", source, tmp_path / "weights.npz")
    assert "u" in np.load(tmp_path / "weights.npz")


@needs_corpus
@pytest.mark.slow
def test_every_real_model_survives_stripping(tmp_path, tf):
    for case in json.loads((CORPUS / "expected.json").read_text()):
        if model := case.get("saved_model"):
            source, target = CORPUS / model["path"], tmp_path / case["name"]
            dropped = report("strip", source, target, "--max-shard-size", "100kB")["dropped"]
            assert len(keys(source) - keys(target)) == dropped
            name, signature = next(iter(model["signatures"].items()))
            stored = np.load(CORPUS / signature["npz"])
            inputs = {key[3:]: x for key, x in stored.items() if key.startswith("in/")}
            expected = zoo.session_runner(tf, source)(name, inputs)
            check(
                target,
                zoo.Specimen("", [(name, inputs, expected)]),
                [our_runner, zoo.session_runner],
                tf,
            )
