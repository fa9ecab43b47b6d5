"""Tensors, variables, modules, initializers, optimizers and the tape."""

import copy
import gc
import subprocess
import sys
import threading
import warnings
import weakref
from collections import OrderedDict, UserDict, UserList, deque

import numpy as np
import pytest

import tensorquay_core as core
from core.comparing import assert_same
from tensorquay_core import devices
from tensorquay_fs.errors import FailedPreconditionError, InvalidArgumentError


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_dtypes_and_schemas_load_without_the_op_table():
    code = (
        "import sys; from tensorquay_core import dtypes, tensor_protos;"
        "assert not [m for m in sys.modules if m.startswith('tensorquay_core.ops')]"
    )
    assert python(code).returncode == 0


def test_attributes_can_be_queried():
    attrs = core.raw_ops.Conv2D.op_def.attrs
    dilations, padding = attrs["dilations"], attrs["padding"]
    assert (dilations.type, dilations.is_list, dilations.default) == ("int", True, (1, 1, 1, 1))
    assert (padding.type, padding.is_list, padding.has_default) == ("string", False, False)
    assert core.float32 in attrs["T"].allowed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"transpose_c": True}, "MatMul has no attribute 'transpose_c'"),
        ({"transpose_a": "yes"}, "attribute 'transpose_a' of MatMul must be of type bool"),
        ({"a": [[True]], "b": [[True]]}, "attribute 'T' of MatMul must be one of .*not bool"),
        ({"b": core.constant([[1]])}, "'b' of MatMul must be float32 to match attribute 'T'"),
        ({"b": [[1.0], [2.0]]}, "MatMul"),
    ],
)
@pytest.mark.parametrize("wrap", [lambda f: f, core.function])
def test_wrong_calls_name_the_op_and_the_attribute(arguments, message, wrap):
    one = core.constant([[1.0]])
    with pytest.raises(InvalidArgumentError, match=message):
        wrap(lambda: core.raw_ops.MatMul(**{"a": one, "b": one} | arguments))()


@pytest.mark.parametrize(
    "wrong",
    [
        lambda: core.constant(1.5, core.int32),
        lambda: core.constant(300, core.uint8),
        lambda: core.constant([1, None]),
        lambda: core.constant([1]) + 0.5,
        lambda: core.gather([1, 2], -1),
        lambda: core.constant([1])[1],
        lambda: core.constant(1) // 0,
        lambda: core.range(0.5, 3, dtype=core.int32),
        lambda: core.math.reduce_variance([1, 2]),
        lambda: core.optimizers.SGD().apply_gradients([(core.Variable(1.0), core.constant(1.0))]),
        lambda: core.nn.sigmoid_cross_entropy_with_logits([0.0, 1.0], [[0.0], [1.0]]),
        lambda: core.map_fn(sum, (core.ones(2), core.ones(3)), core.float32),
        lambda: core.boolean_mask([1, 2], [True]),
        lambda: core.nest.map_structure(max, {"a": 1}, {"b": 1}),
        lambda: core.function(core.debugging.assert_less)(core.ones(2), 1.0),
        lambda: core.reshape([1, 2, 3, 4], [2, -2]),
        lambda: core.nn.sparse_softmax_cross_entropy_with_logits([2], [[0.0, 1]]),
    ],
)
def test_what_tensorflow_refuses_is_refused(wrong):
    with pytest.raises(InvalidArgumentError):
        wrong()


def test_overflow_is_silent_without_changing_numpys_settings():
    with warnings.catch_warnings(action="error"):
        assert float(core.math.log(0.0)) == -np.inf
        with pytest.raises(RuntimeWarning):
            np.log(0.0)


def test_tensors_share_no_writable_memory_with_numpy(device):
    array = np.ones(3, "float32")
    with device.scope():
        tensor, variable = core.constant(array), core.Variable(array)
    array[0] = tensor.numpy()[1] = variable.numpy()[1] = 7
    assert tensor.numpy().tolist() == variable.numpy().tolist() == [1, 1, 1]
    assert tensor.device == variable.device == (tensor * variable).device == device.device.name
    snapshot = np.asarray(variable)
    variable.assign_add(array)
    assert snapshot.tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match="read-only"):
        snapshot[0] = 2


def test_dlpack_both_ways():
    import torch

    tensor = core.from_dlpack(torch.arange(6.0).reshape(2, 3).T)
    exported = torch.from_dlpack(tensor)
    assert exported.tolist() == np.from_dlpack(tensor).tolist() == [[0, 3], [1, 4], [2, 5]]
    exported += 1
    assert float(tensor[0, 0]) == 0


def test_an_absent_gpu_is_an_error_that_names_the_extra():
    with pytest.raises(FailedPreconditionError, match=r"tensorquay\[cuda\]"):
        core.device(f"/GPU:{devices.gpu_count()}")
    with pytest.raises(InvalidArgumentError, match="names no device"):
        core.device("TPU:0")
    with core.device("/job:localhost/replica:0/task:0/device:cpu:0"):
        assert core.ones([1]).device == "/device:CPU:0"


def test_absent_xla_is_an_error_that_names_the_extra():
    code = (
        "import sys; sys.modules['jax'] = None; import tensorquay_core as tf;"
        "tf.function(tf.exp, jit_compile=True)(tf.ones([1]))"
    )
    assert "tensorquay[xla]" in python(code).stderr


def test_variables(device):
    with device.scope():
        v = core.Variable([[1.0, 2], [3, 4]], name="v")
        v.assign_sub(np.ones((2, 2))).assign_add(v)
        core.scatter_update(v, [0], [[9, 8]])
        v.scatter_add(core.IndexedSlices([[1, 1], [1, 1]], [1, 1]))
    assert v.numpy().tolist() == copy.deepcopy(v).numpy().tolist() == [[9, 8], [6, 8]]
    with pytest.raises(InvalidArgumentError, match=r"shape \(1,\) to the variable 'v'"):
        v.assign([1])
    with pytest.raises(InvalidArgumentError, match="index 2 is not in"):
        core.scatter_update(v, [2], [[0, 0]])
    assert core.Variable([1], shape=[None]).assign([1, 2]).numpy().tolist() == [1, 2]


def test_parts_of_a_variable_can_be_assigned():
    v = core.Variable([1.0, 2.0, 3.0])
    v[1:].assign([7, 8])
    core.function(lambda: v[-1].assign(v[1] * 2))()
    v.scatter_nd_add([[0]], [4.0])
    assert v.numpy().tolist() == [5, 7, 14]
    with pytest.raises(RuntimeError, match="assign_add"):
        v += 1


def test_python_sees_tensors_as_it_sees_tensorflows(tf):
    def facts(tf):
        x, v, unused = tf.constant(1.5), tf.Variable([1, 2]), tf.TensorArray(tf.int32, 1)
        unused.write(0, 7).stack()
        return [
            *(x.dtype == other for other in (np.float32, "float32", float, np.dtype("i4"), None)),
            *(f"{x} {v[:]} {x:.2f}", bool(x.shape), v.ref() in [x.ref()], {v.ref(): 1}[v.ref()]),
            type("MyGRUCell", (tf.Module,), {})().name,
            tf.nest.map_structure(str, OrderedDict(b=1, a=2)).popitem(last=False),
            int(unused.read(0)),
        ]

    assert facts(core) == facts(tf)


def test_concurrent_increments_are_all_counted():
    v = core.Variable(np.zeros(10_000))
    threads = [
        threading.Thread(target=lambda: [v.assign_add(np.ones(10_000)) for _ in range(200)])
        for _ in range(4)
    ]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert (v.numpy() == 800).all()


def test_modules_list_variables_in_tensorflows_order(tf):
    def values(tf):
        root, child = tf.Module(), tf.Module()
        child.w, child.frozen = tf.Variable(1), tf.Variable(2, trainable=False)
        root.z, root.layers, root.text = tf.Variable(3), [child, {"b": tf.Variable(4)}], "x"
        root.again, child.parent = root.z, root
        root.queue, root.table = deque([tf.Variable(5)]), UserDict(a=UserList([tf.Variable(6)]))
        return [int(v) for v in root.variables], [int(v) for v in root.trainable_variables]

    assert values(core) == values(tf)


@pytest.mark.parametrize(
    "name",
    [
        "RandomUniform",
        "RandomNormal",
        "TruncatedNormal",
        "GlorotUniform",
        "GlorotNormal",
        "HeNormal",
        "HeUniform",
    ],
)
def test_initializers(name):
    import tf_keras

    make, shape = getattr(core.initializers, name), (3, 4, 5)
    seeded, unseeded = make(seed=7), make()
    with warnings.catch_warnings(action="error"):
        assert_same(
            [seeded(shape), seeded(shape)],
            [getattr(tf_keras.initializers, name)(seed=7)(shape)] * 2,
        )
        first = unseeded(shape)
        assert not np.array_equal(first, make()(shape))
    with pytest.warns(UserWarning, match="unseeded .* used again") as caught:
        assert_same(unseeded(shape), first)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("name", "options", "slots"),
    [
        ("SGD", {}, []),
        ("SGD", {"momentum": 0.9}, ["momentum"]),
        ("SGD", {"momentum": 0.9, "nesterov": True}, ["momentum"]),
        ("Adam", {"beta_1": 0.8}, ["m", "v"]),
    ],
)
def test_optimizers_take_the_steps_that_keras_takes(tf, device, name, options, slots):
    def train(tf, wrap):
        v, optimizer = tf.Variable([1.0, -2.0]), getattr(tf.optimizers, name)(0.1, **options)

        @wrap
        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(v**4)
            optimizer.apply_gradients([(tape.gradient(loss, v), v)])

        for at in range(6):
            optimizer.learning_rate = 0.1 / (at + 1)
            step()
        return v, optimizer

    expected, _ = train(tf, lambda step: step)
    with device.scope():
        for wrap in (lambda step: step, core.function(jit_compile=device.jit)):
            v, optimizer = train(core, wrap)
            assert_same(v, expected)
    assert int(optimizer.iterations) == 6
    assert [(owner is v, slot) for owner, slot, _ in optimizer.slots()] == [
        (True, s) for s in slots
    ]


def test_a_tape_gives_one_gradient_unless_persistent():
    x = core.Variable(3.0)
    with core.GradientTape() as once, core.GradientTape(persistent=True) as often:
        y = x * x
        z = y * y
    assert float(once.gradient(y, x)) == 6
    with pytest.raises(RuntimeError, match="persistent"):
        once.gradient(y, x)
    assert list(map(float, often.gradient(z, [x, y]))) == [108, 18]
    assert float(often.gradient([y, z], {"x": x}, [2.0, 0.0])["x"]) == 12


@pytest.mark.parametrize("traced", [False, True])
def test_variables_can_be_assigned_under_a_tape(tf, traced):
    def run(tf):
        scale, average = tf.Variable([1.0, 2.0]), tf.Variable(0.0, trainable=False)

        def layer():
            y = scale * scale
            average.assign_add(tf.reduce_mean(y))
            return scale.assign(scale * 2) * y

        with tf.GradientTape() as tape:
            y = tf.constant(tf.function(layer)() if traced else layer())
        return tape.gradient(y, scale), average

    assert_same(run(core), run(tf))


@pytest.mark.parametrize("wrap", [lambda f: f, core.function])
def test_jacobians(wrap):
    def run(x):
        with core.GradientTape(persistent=True) as outer:
            outer.watch(x)
            with core.GradientTape() as inner:
                inner.watch(x)
                y = x[:, 0] * x[:, 0] * x[:, 1]
            grad = inner.gradient(y, x)
        return outer.batch_jacobian(grad, x), outer.jacobian(y, [x])

    hessians, (whole,) = wrap(run)(core.constant([[1.0, 2.0], [3.0, 4.0]]))
    assert hessians.numpy().tolist() == [[[4, 2], [2, 0]], [[8, 6], [6, 0]]]
    assert whole.numpy().tolist() == [[[4, 1], [0, 0]], [[0, 0], [24, 9]]]


def test_third_derivative():
    x = core.Variable(2.0)
    with core.GradientTape() as outer:
        with core.GradientTape() as middle:
            with core.GradientTape() as inner:
                y = x**4
            first = inner.gradient(y, x)
        second = middle.gradient(first, x)
    assert list(map(float, (first, second, outer.gradient(second, x)))) == [32, 48, 48]


def test_what_a_tape_does_not_watch_has_no_gradient():
    constant, frozen, x = core.constant(1.0), core.Variable(1.0, False), core.Variable([1.0])
    with core.GradientTape(persistent=True) as tape:
        with tape.stop_recording():
            hidden = x * 2
        y = constant * frozen * hidden * core.stop_gradient(x)
    assert tape.gradient(y, [constant, frozen, x]) == [None] * 3
    assert tape.gradient(y, x, unconnected_gradients="zero").numpy().tolist() == [0]


def test_relu_has_no_slope_at_zero():
    x = core.Variable([-1.0, 0, 1])
    with core.GradientTape() as tape:
        y = core.nn.relu(x)
    assert tape.gradient(y, x).numpy().tolist() == [0, 0, 1]


@pytest.mark.parametrize("name", ["SqrtGrad", "RsqrtGrad", "ReciprocalGrad"])
def test_fused_gradients_keep_zero_at_an_infinite_slope(tf, name):
    inputs = {"y": [0.0, np.inf], "dy": [0.0, 0.0]}
    assert_same(getattr(core.raw_ops, name)(**inputs), getattr(tf.raw_ops, name)(**inputs))


def test_a_tape_skips_ops_that_do_not_lead_from_source_to_target():
    x, other = core.Variable(1.0), core.Variable(1.0)
    with core.GradientTape(persistent=True) as tape:
        unused = core.raw_ops.PreventGradient(input=x)
        y = x * core.raw_ops.PreventGradient(input=other)
    assert float(tape.gradient(y, x)) == 1
    with pytest.raises(LookupError, match="disabled"):
        tape.gradient(unused, x)


def test_a_tape_frees_what_it_no_longer_needs():
    x, alive_at_the_end = core.Variable(np.ones(4)), []

    @core.custom_gradient
    def probe(value):
        return value, lambda grad: (alive_at_the_end.append(needed() is not None), grad)[1]

    gc.disable()
    try:
        with core.GradientTape() as tape:
            dead_end = weakref.ref(core.exp(x).value)
            middle = core.exp(probe(x))
            needed, y = weakref.ref(middle.value), core.sin(core.sin(middle))
            del middle
        assert dead_end() is None
        assert needed() is not None
        tape.gradient(y, x)
    finally:
        gc.enable()
    assert alive_at_the_end == [False]


def test_a_long_eager_chain_needs_no_recursion():
    x = core.Variable(0.0)
    with core.GradientTape(persistent=True) as tape:
        y = x + 0
        for _ in range(20_000):
            y = -y
    assert float(tape.gradient(y, x)) == 1


@pytest.mark.parametrize("wrap", [lambda f: f, core.function])
def test_custom_gradient_with_variables(wrap):
    w, x = core.Variable(3.0), core.constant(2.0)

    @core.custom_gradient
    def scaled(value):
        return value * w, lambda grad, variables: (grad * 10, [grad * 20 for _ in variables])

    with core.GradientTape() as tape:
        tape.watch(x)
        y = wrap(scaled)(x)
    assert list(map(float, [y, *tape.gradient(y, [x, w])])) == [6, 10, 20]


def test_the_checker_exposes_a_wrong_gradient():
    wrong = core.custom_gradient(lambda x: (x * x, lambda grad: grad * x))
    (by_tape,), (by_differences,) = core.test.compute_gradient(wrong, [np.array([1.0, 3.0])])
    assert by_tape.tolist() == [[1, 0], [0, 3]]
    np.testing.assert_allclose(by_differences, [[2, 0], [0, 6]])


def test_large_integers_convert_exactly_or_not_at_all():
    for values in ([2**63 + 1, 1], [2**64 - 1, 0]):
        assert core.constant(values, core.uint64).numpy().tolist() == values
        with pytest.raises(InvalidArgumentError, match="out of range for int64"):
            core.constant(values, core.int64)
    assert core.constant([10**23, 1], core.float64).numpy().tolist() == [1e23, 1]
    with core.Graph().as_default(), core.Session() as session:
        x = core.placeholder(core.int64)
        assert session.run(x, {x: [2**53 + 1, 1.0]}).tolist() == [2**53 + 1, 1]
        with pytest.raises(InvalidArgumentError):
            session.run(x, {x: [1, float("nan")]})


def test_gradients_pass_through_a_deque_of_tensors():
    v = core.Variable(3.0)
    with core.GradientTape() as tape:
        loss = core.reduce_sum(deque([v * v, v]))
    assert float(tape.gradient(loss, v)) == 7
