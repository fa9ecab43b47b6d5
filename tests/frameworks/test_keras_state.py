import json
import os
import signal

import numpy as np
import pytest
from click.testing import CliRunner

import tensorquay as tq
from tensorquay.cli import main

X = np.linspace(-1, 1, 48, dtype=np.float32).reshape(16, 3)
KERNEL = "model/_functional/_operations/1/_kernel"


@pytest.fixture(scope="module")
def keras():
    import keras

    return keras


def network(keras, seed, optimizer=None):
    keras.utils.set_random_seed(seed)
    layers = keras.layers
    stack = [layers.Dense(5), layers.Dropout(0.3), layers.BatchNormalization(), layers.Dense(1)]
    model = keras.Sequential([keras.Input((3,)), *stack])
    eager = keras.backend.backend() == "tensorflow"
    model.compile(optimizer or keras.optimizers.Adam(0.05), "mse", run_eagerly=eager)
    return model


def fit(model, epochs=1, *callbacks):
    model.fit(X, X[:, :1], 8, epochs, verbose=0, shuffle=False, callbacks=list(callbacks))
    return weights(model)


def weights(model):
    return [weight.tobytes() for weight in model.get_weights()]


@pytest.fixture(scope="module")
def written(keras, tf, tmp_path_factory):
    """A trained model with averaged weights and loss scaling, as TensorFlow and we write it."""
    model = network(keras, 0, scaled(keras))
    fit(model)
    folder = tmp_path_factory.mktemp("keras")
    theirs = tf.train.Checkpoint(model=model).write(folder / "theirs")
    return model, {"theirs": theirs, "ours": tq.save(folder / "ours", {"model": model})}


def scaled(keras):
    return keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.05, use_ema=True), 4.0)


def values(variables):
    return [variable.numpy().tobytes() for variable in variables]


@pytest.mark.parametrize("writer", ["theirs", "ours"])
def test_an_unbuilt_optimizer_is_built_and_filled(keras, written, writer):
    model, other = written[0], network(keras, 1, scaled(keras))
    tq.load(written[1][writer], {"model": other})
    assert weights(other) == weights(model)
    assert values(other.optimizer.variables) == values(model.optimizer.variables)


@pytest.mark.parametrize("writer", ["theirs", "ours"])
def test_names_are_readable_and_slots_are_told_from_weights(written, writer):
    model, prefix = written[0], written[1][writer]
    report = json.loads(CliRunner().invoke(main, ["inspect", "--json", prefix]).stdout)
    names = [tensor["name"] for tensor in report["tensors"]]
    assert KERNEL in names
    assert not [name for name in names if "_trainable_variables" in name]
    assert sum(tensor["slot"] for tensor in report["tensors"]) == 12
    assert report["slot_bytes"] == 2 * sum(map(len, values(model.trainable_variables)))
    assert (
        "optimizer slots: 288 B in 12 tensors"
        in CliRunner().invoke(main, ["inspect", prefix]).stdout
    )
    with tq.open(prefix) as reader:
        assert reader[KERNEL].tobytes() == weights(model)[0]
    assert tq.load(prefix, select=KERNEL, rename={KERNEL: "k"})["k"].tobytes() == weights(model)[0]


@pytest.mark.parametrize("writer", ["theirs", "ours", "ours, without slots"])
def test_skipping_keeps_weights_and_their_averages(keras, written, writer, tmp_path):
    model, other = written[0], network(keras, 1, scaled(keras))
    lean = tq.save(tmp_path / "lean", {"model": model}, skip_slot_variables=True)
    other.optimizer.build(other.trainable_variables)
    tq.load(written[1].get(writer, lean), {"model": other}, skip_slot_variables=True)
    assert (other(X).numpy() == model(X).numpy()).all()
    inner, expected = other.optimizer.inner_optimizer, model.optimizer.inner_optimizer
    averages = (each._model_variables_moving_average for each in (inner, expected))
    assert values(next(averages)) == values(next(averages))
    assert not any(slot.numpy().any() for slot in inner._momentums)


@pytest.mark.parametrize("skip", [False, True])
def test_tensorflow_consumes_ours(keras, tf, written, skip, tmp_path):
    model, other = written[0], network(keras, 1, scaled(keras))
    other.optimizer.build(other.trainable_variables)
    prefix = tq.save(tmp_path / "ckpt", {"model": model}, skip_slot_variables=skip)
    tf.train.Checkpoint(model=other).read(prefix).assert_consumed()
    assert weights(other) == weights(model)
    assert (values(other.optimizer.variables) == values(model.optimizer.variables)) != skip


def test_a_model_alone_loads_from_a_checkpoint_keyed_through_the_optimizer(
    keras, tf, written, tmp_path
):
    model, other = written[0], network(keras, 1)
    other.optimizer = None
    prefix = tf.train.Checkpoint(net=model, optimizer=model.optimizer).write(tmp_path / "ckpt")
    tq.load(prefix, {"model": other}, rename={"net": "model"})
    assert weights(other) == weights(model)


def test_subclassed_layers_and_unbuilt_ones(keras, tmp_path):
    class Custom(keras.Model):
        def __init__(self):
            super().__init__()
            self.blocks = {"a": [keras.layers.Dense(2), keras.layers.Normalization()]}
            self.blocks["a"][1].build((None, 2))
            self.add_weight((2,), "random_normal")  # Held by no attribute.

        def call(self, x):
            return self.blocks["a"][1](self.blocks["a"][0](x)) + self.weights[0]

    model, other = Custom(), Custom()
    model(X)
    model.blocks["a"][1].adapt(X[:, :2] + 5)
    prefix = tq.save(tmp_path / "ckpt", model)
    with pytest.raises(ValueError, match=r"'blocks/a/0'.*Build it first"):
        tq.load(prefix, other)
    other(X)
    assert (tq.load(prefix, other)(X).numpy() == model(X).numpy()).all()


def check_fit_resumes(keras, directory):
    with tq.CheckpointManager(directory, best=("loss", "min")) as manager:
        fit(network(keras, 0), 2, tq.KerasCallback(manager))
        resumed = fit(model := network(keras, 1), 3, tq.KerasCallback(manager))
        assert model.history.epoch == [2]
        assert manager.steps == [2, 4, 6]
        assert manager.metrics()["loss"] == model.history.history["loss"][0]
    assert resumed == fit(network(keras, 0), 3)


def test_fit_resumes_exactly(keras, tmp_path):
    check_fit_resumes(keras, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_other_backends_resume_and_their_checkpoints_load_here(backend, keras, python, tmp_path):
    program = """
        import sys, keras, test_keras_state
        test_keras_state.check_fit_resumes(keras, sys.argv[1])
    """
    result = python(program, tmp_path, KERAS_BACKEND=backend, PYTHONPATH=os.path.dirname(__file__))
    assert result.returncode == 0, result.stderr
    model = tq.load(tmp_path, {"model": network(keras, 1)}, cast=True)["model"]
    with tq.open(tmp_path) as reader:
        assert (reader[KERNEL].tobytes(), model.optimizer.iterations) == (weights(model)[0], 6)


def test_sigterm_saves_and_stops_and_the_epoch_is_run_again(keras, tmp_path):
    class Terminate(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 2:
                signal.raise_signal(signal.SIGTERM)

    with tq.CheckpointManager(tmp_path, None) as manager:
        stopped = fit(network(keras, 0), 9, Terminate(), tq.KerasCallback(manager, save_freq=3))
        assert manager.steps == [2, 3, 4, 5]
        state = manager.restore(into={"model": network(keras, 1), "epoch": 0})
    assert (weights(state["model"]), state["epoch"]) == (stopped, 2)


@pytest.mark.parametrize("name", ["_self_attention", "_modules_list", "_parameters_net"])
def test_a_layer_keeps_a_name_that_starts_like_bookkeeping(keras, tf, tmp_path, name):
    def built():
        layer = keras.layers.Layer()
        setattr(layer, name, keras.layers.Dense(2))
        getattr(layer, name).build((1, 3))
        layer.build(())
        return layer

    saved, theirs, ours = built(), built(), built()
    tf.train.Checkpoint(model=theirs).read(tq.save(tmp_path / "ours", {"model": saved}))
    tq.load(tf.train.Checkpoint(model=saved).write(tmp_path / "theirs"), into={"model": ours})
    assert weights(saved) == weights(theirs) == weights(ours) != weights(built())
