"""What we export runs here and in both of TensorFlow's loaders, and is never seen in part."""

import itertools
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorquay as tq
from saved_model import zoo
from support.intercepted import Crash, DiesAfter, intercept
from tensorquay import core, errors
from tensorquay.saved_model import Asset, SaveOptions, load, save

X = zoo.floats(5, 4)


class Network(core.Module):
    def __init__(self, vocabulary=None):
        self.layers = [{"w": core.Variable(zoo.floats(4, 4, seed=at), name="w")} for at in (1, 2)]
        self.calls = core.Variable(0, trainable=False, name="calls")
        self.optimizer = core.optimizers.Adam(0.1)
        self.vocabulary = vocabulary and Asset(vocabulary)

    @core.function(input_signature=[core.TensorSpec([None, 4], name="rows")])
    def serve(self, x):
        core.raw_ops.Assert(condition=core.size(x) > 0, data=["no rows"])
        first, second = (layer["w"] for layer in self.layers)
        _, x = core.while_loop(
            lambda at, _: at < 2, lambda at, x: (at + 1, core.tanh(x @ first)), (0, x)
        )
        self.calls.assign_add(1)
        return {"y": core.cond(self.calls > 1, lambda: x @ second, lambda: x), "calls": self.calls}

    def train(self, x):
        weights = [layer["w"] for layer in self.layers]
        with core.GradientTape() as tape:
            loss = core.reduce_mean(core.square(x @ weights[0] @ weights[1]))
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return loss

    def find(self, words):
        raw = core.raw_ops
        table = raw.HashTableV2(key_dtype=core.string, value_dtype=core.int64, shared_name="words")
        raw.InitializeTableFromTextFileV2(
            table_handle=table, filename=self.vocabulary, key_index=-2, value_index=-1
        )
        return raw.LookupTableFindV2(table_handle=table, keys=words, default_value=np.int64(-1))

    def concrete(self, name, *spec):
        return core.function(getattr(self, name)).get_concrete_function(core.TensorSpec(*spec))


def our_runner(tf, directory, tags=None):
    signatures = load(directory, tags).signatures
    return lambda name, inputs: signatures[name](**inputs)


RUNNERS = our_runner, zoo.eager_runner, zoo.session_runner


def arrays(outputs):
    return {name: np.asarray(x) for name, x in outputs.items()}


def test_every_loader_runs_an_export(tmp_path, tf):
    (vocabulary := tmp_path / "wörter.txt").write_text("cat\ndog\n")
    module, directory = Network(vocabulary), tmp_path / "model"
    signatures = {
        "serving_default": module.serve,
        "train/step": module.concrete("train", [None, 4]),
        "find": module.concrete("find", [None], core.string),
    }
    assert save(module, directory, signatures) == str(directory)
    vocabulary.unlink()
    calls = []
    for _ in range(3):
        calls.append(("serving_default", {"rows": X}, arrays(module.serve(X))))
        calls.append(("train/step", {"x": X}, arrays({"output_0": module.train(X)})))
        calls.append(("find", {"words": zoo.texts("dog", "emu")}, {"output_0": np.array([1, -1])}))
    for runner in RUNNERS:
        run = runner(tf, directory)
        for name, inputs, expected in calls:
            zoo.assert_matches(run(name, inputs), expected)


def test_tensorflow_sees_the_variables_and_saves_them_again(tmp_path, tf):
    save(module := Network(), tmp_path / "ours")
    model = tf.saved_model.load(tmp_path / "ours")
    assert [v.trainable for v in model.variables if v.name.startswith(("w", "calls"))] == [
        True,
        True,
        False,
    ]
    tf.saved_model.save(model, tmp_path / "again", model.signatures)
    expected = arrays(module.serve(X))
    zoo.assert_matches(load(tmp_path / "again").signatures["serving_default"](X), expected)


def test_the_variables_are_a_checkpoint_of_the_module(memory_url):
    (module := Network()).train(X)
    save(module, memory_url)
    restored = tq.load(memory_url, into=Network())
    np.testing.assert_array_equal(restored.train(X), module.train(X))


def test_the_options(tmp_path, tf):
    (module := Network()).train(X)
    options = SaveOptions(
        experimental_sharding_callback=tq.MaxShardSizePolicy(40),
        experimental_skip_slot_variables=True,
        experimental_debug_stripper=True,
        extra_tags=["gpu"],
    )
    save(module, plain := tmp_path / "plain")
    save(module, slim := tmp_path / "slim", options=options)
    with tq.open(plain) as whole, tq.open(slim) as part:
        assert len([key for key in whole.keys() - part.keys() if "OPTIMIZER_SLOT" in key]) == 4
    assert len(list(slim.glob("variables/*.data-*"))) >= 4
    expected = arrays(module.serve(X))
    for runner in RUNNERS:
        run = runner(tf, slim, ["serve", "gpu"])
        zoo.assert_matches(run("serving_default", {"rows": X}), expected)
        assert run("serving_default", {"rows": X[:0]})["y"].shape == (0, 4)
        with pytest.raises(
            (errors.InvalidArgumentError, tf.errors.InvalidArgumentError), match="no rows"
        ):
            runner(tf, plain)("serving_default", {"rows": X[:0]})


def test_assets_of_one_name_stay_apart(tmp_path, store_url):
    module = core.Module()
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "list.txt").write_text(name)
    module.files = [Asset(tmp_path / name / "list.txt") for name in "aba"]
    read = core.function(lambda: core.raw_ops.ReadFile(filename=module.files[1]), [])
    directory = save(module, f"{store_url}/model", read)
    assert sorted(tq.gfile.listdir(f"{directory}/assets")) == ["list.txt", "list_1.txt"]
    assert load(directory).signatures["serving_default"]() == {"output_0": b"b"}


def export_and_read(files, directory):
    assets = list(map(Asset, files))
    read = core.function(lambda: [core.raw_ops.ReadFile(filename=x) for x in assets], [])
    model = load(save(core.Module(), directory, read, overwrite=True))
    return [x.item() for x in model.signatures["serving_default"]().values()]


def test_an_asset_of_any_name_loads(tmp_path):
    files = [tmp_path / name for name in ("a%2Fb", "a\\b", "...", "\udcff", "語 1.txt")]
    for number, file in enumerate(files):
        file.write_bytes(b"%d" % number)
    assert export_and_read(files, tmp_path / "model") == [b"0", b"1", b"2", b"3", b"4"]


def test_an_asset_does_not_replace_one_kept_from_the_old_export(store_url, tmp_path):
    (file := tmp_path / "words").write_text("old")
    export_and_read([file], model := f"{store_url}/model")
    file.write_text("new")
    assert export_and_read([file, f"{model}/assets/words"], model) == [b"new", b"old"]


def test_a_named_tuple_names_its_outputs(memory_url):
    best = core.function(lambda x: core.math.top_k(x), [core.TensorSpec([None])])
    outputs = load(save(core.Module(), memory_url, best)).signatures["serving_default"]([1, 7, 2])
    assert {name: x.tolist() for name, x in outputs.items()} == {"indices": [1], "values": [7]}


def test_what_cannot_be_exported_writes_nothing(tmp_path):
    module, stray, directory = Network(), core.Variable(1.0, name="stray"), tmp_path / "model"
    skipping = SaveOptions(experimental_skip_slot_variables=True)
    for signatures, options, message in [
        (core.function(lambda: stray + 1, []), None, "'stray', which is not saved"),
        (module.concrete("train", [None, 4]), skipping, "slot that is being skipped"),
        (core.function(lambda x: x), None, "input_signature"),
        (core.function(lambda: {"a": {"b": core.ones(1)}}, []), None, "flat dict"),
        ({"__saved_model_init_op": module.serve}, None, "cannot be the name"),
    ]:
        with pytest.raises(errors.InvalidArgumentError, match=message):
            save(module, directory, signatures, options)
    with pytest.raises(errors.InvalidArgumentError, match="give `signatures`"):
        save(core.Module(), directory)
    with pytest.raises(errors.NotFoundError, match="absent"):
        save(Network(tmp_path / "absent"), directory)
    assert not directory.exists()


class Version(core.Module):
    """Its graph, its weights and its asset each hold `number`."""

    def __init__(self, number, folder):
        (file := Path(folder, str(number), "number")).parent.mkdir(exist_ok=True)
        file.write_text(str(number))
        self.number, self.w, self.file = number, core.Variable(number, name="w"), Asset(file)

    @core.function(input_signature=[])
    def serve(self):
        text = core.raw_ops.ReadFile(filename=self.file)
        return [
            core.constant(self.number),
            self.w,
            core.raw_ops.StringToNumber(string_tensor=text, out_type=core.int32),
        ]


def version_at(directory):
    try:
        model = load(directory)
    except errors.NotFoundError:
        return None
    (number,) = {int(x) for x in model.signatures["serving_default"]().values()}
    return number


def test_a_model_is_replaced_only_on_request(store_url, tmp_path):
    directory = save(Version(1, tmp_path), f"{store_url}/model")
    for stale in ("fingerprint.pb", "assets/old.txt"):
        tq.gfile.copy(tmp_path / "1/number", f"{directory}/{stale}")
    with pytest.raises(errors.AlreadyExistsError, match="overwrite"):
        save(Version(2, tmp_path), directory)
    assert version_at(directory) == 1
    save(Version(2, tmp_path), directory, overwrite=True)
    assert version_at(directory) == 2
    assert sum(len(files) for _, _, files in tq.gfile.walk(directory)) == 4


@pytest.mark.parametrize("old", [None, 1])
def test_a_death_at_any_call_leaves_one_whole_model_or_none(old, memory_url, tmp_path):
    seen, new = [], Version(2, tmp_path)
    for calls in itertools.count():
        directory = f"{memory_url}/{calls}"
        if old:
            save(Version(old, tmp_path), directory)
        try:
            save(new, intercept(directory, DiesAfter(calls)), overwrite=True)
            break
        except Crash:
            seen.append(version_at(directory))
        save(new, directory, overwrite=seen[-1] is not None)  # Nothing needs cleaning up first.
        assert version_at(directory) == 2
    stages = [number for number, _ in itertools.groupby([*seen, version_at(directory)])]
    assert stages == ([1, None, 2] if old else [None, 2])


def test_a_killed_process_leaves_no_model(store_url, python):
    program = """
        import os, signal, sys
        sys.path.insert(0, sys.argv[1])
        from support.intercepted import intercept
        from tensorquay import core, saved_model

        def hook(name, arguments, proceed):
            if name == "commit" and arguments[0].endswith("saved_model.pb"):
                os.kill(os.getpid(), signal.SIGKILL)
            return proceed()

        serve = core.function(lambda: core.ones(1), [])
        saved_model.save(core.Module(), intercept(sys.argv[2], hook), serve)
    """
    assert python(program, Path(__file__).parents[1], store_url).returncode == -9
    assert tq.gfile.exists(f"{store_url}/variables/variables.index")
    assert version_at(store_url) is None


def at_call(number, action):
    """Return a hook that does `action` before that call, and a list that tells whether it did."""
    counter, done = itertools.count(), []

    def hook(name, arguments, proceed):
        if next(counter) == number:
            done.append(action())
        return proceed()

    return hook, done


def test_a_reader_never_mixes_two_exports(memory_url, tmp_path):
    old, new = Version(1, tmp_path), Version(2, tmp_path)
    for number in itertools.count():
        save(old, memory_url, overwrite=True)
        hook, done = at_call(number, lambda: save(new, memory_url, overwrite=True))
        found = version_at(intercept(memory_url, hook))
        if not done:
            break
        assert found in (1, 2)
    assert number > 5


def test_a_loaded_model_keeps_its_own_assets(memory_url, tmp_path):
    model = load(save(Version(1, tmp_path), memory_url))
    save(Version(2, tmp_path), memory_url, overwrite=True)
    assert list(model.signatures["serving_default"]().values()) == [1, 1, 1]


def test_tensorflow_refuses_a_mix_too(tmp_path, tf):
    old, new = (Path(save(Version(n, tmp_path), tmp_path / f"model{n}")) for n in (1, 2))
    shutil.copy(old / "saved_model.pb", new)
    for runner in RUNNERS:
        with pytest.raises(
            (errors.DataLossError, tf.errors.NotFoundError, FileNotFoundError),
            match=r"(?i)export|not in the checkpoint",
        ):
            runner(tf, new)


def test_racing_exports_leave_one_whole_model(memory_url, tmp_path):
    slow, fast = Version(1, tmp_path), Version(2, tmp_path)

    def export(module, directory):
        try:
            return save(module, directory) and module.number
        except (errors.AlreadyExistsError, errors.AbortedError):
            return None

    for number in itertools.count():
        directory = f"{memory_url}/{number}"
        hook, done = at_call(number, lambda directory=directory: export(fast, directory))
        won = export(slow, intercept(directory, hook))
        if not done:
            break
        outputs = load(directory).signatures["serving_default"]()
        assert int(outputs["output_0"]) == int(outputs["output_1"]) in (won, *done)


def test_the_example_trains_exports_to_s3_and_predicts(s3_url):
    example = Path(__file__).parents[2] / "examples" / "export_and_predict.py"
    printed = subprocess.check_output([sys.executable, example, f"{s3_url}/spirals"], text=True)
    assert float(printed.split()[-1].rstrip("%")) > 95
    assert tq.gfile.exists(f"{s3_url}/spirals/saved_model.pb")
