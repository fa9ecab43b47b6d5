"""`function`, and what plans and XLA do with a trace."""

import copy
from collections import UserDict, deque
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorquay_core as core
from core.comparing import assert_same
from tensorquay_core import nest
from tensorquay_core.runtime.plan import Plan
from tensorquay_core.runtime.resources import Resources
from tensorquay_fs.errors import InvalidArgumentError

pytestmark = pytest.mark.filterwarnings("error:XLA could not")


def test_traces_once_for_each_kind_of_arguments():
    traces = []

    @core.function
    def scale(x, factor=2, *, extras=()):
        traces.append(factor)
        return {"y": x * factor + sum(extras), "nothing": None}

    one = core.ones([2])
    results = [
        *(scale(one), scale(one + 1), scale(x=np.ones(2, "float32"), factor=2)),
        *(scale(one, 3), scale(core.ones([3])), scale(one, extras=[one, 1])),
    ]
    assert [float(result["y"][0]) for result in results] == [2, 4, 2, 3, 2, 4]
    assert results[0]["nothing"] is None
    assert traces == [2, 3, 2, 2]


class Column:
    """An array of another library, which changes in place as those of pandas and PyTorch do."""

    def __init__(self, values):
        self.values = values

    def __setitem__(self, at, value):
        self.values[at] = value

    def __array__(self, dtype=None, copy=None):
        return np.array(self.values, dtype)


@pytest.mark.parametrize("make", [lambda xs: UserDict(enumerate(xs)), deque, Column])
def test_an_argument_that_has_changed_gives_a_new_result(make):
    double, argument = core.function(lambda xs: xs[0] * 2), make([core.constant(1.0)])
    assert float(double(argument)) == 2
    argument[0] = core.constant(5.0)
    assert float(double(argument)) == 10
    assert double.experimental_get_tracing_count() == 1


def test_an_argument_whose_changes_would_go_unnoticed_is_refused():
    with pytest.raises(InvalidArgumentError, match="cannot take a SimpleNamespace"):
        core.function(lambda batch: batch.x)(SimpleNamespace(x=core.ones(1)))
    with pytest.raises(InvalidArgumentError, match="must be sortable"):
        core.function(lambda table: table[1])({1: 2, "a": 3})


@pytest.mark.parametrize("shape", [[None, None], None])
def test_one_trace_serves_unknown_dimensions_and_ranks(shape, device):
    seen = []

    @core.function(input_signature=[core.TensorSpec(shape)], jit_compile=device.jit)
    def center(x):
        seen.append(x.shape)
        return core.reshape(x - core.reduce_mean(x), [core.shape(x)[0], -1])

    for dims in [(2, 3), (4, 1)] * 4 + ([] if shape else [(5,), (2, 2, 2)]):
        x = np.arange(np.prod(dims), dtype="float32").reshape(dims)
        with device.scope():
            assert_same(center(x), (x - x.mean()).reshape(len(x), -1))
    assert seen == [core.TensorShape(shape)]


def test_arguments_are_checked_against_the_signature():
    function = core.function(lambda image: image, [core.TensorSpec([None, 2])])
    assert core.function(lambda x: function([[x, x]]))(core.ones([])).shape == [1, 2]
    assert function([[1, 2]]).dtype is core.float32
    for wrong in (core.ones([2]), core.ones([1, 2], core.int32)):
        with pytest.raises(
            InvalidArgumentError, match=r"'image' must be float32 of shape \(None, 2"
        ):
            function(wrong)


def test_static_shapes_follow_partly_known_shape_tensors():
    @core.function(input_signature=[core.TensorSpec([None, 6, 4])])
    def flatten(x):
        return core.reshape(x, core.concat([core.shape(x)[:2], [2, core.shape(x)[2] // 2]], 0))

    assert flatten.get_concrete_function().outputs[0].shape == [None, 6, 2, 2]


def test_python_if_on_a_traced_tensor_points_to_cond():
    with pytest.raises(TypeError, match=r"cannot be used as a Python bool.*`cond`"):
        core.function(lambda x: x if x > 0 else -x)(core.constant(1))


def test_mismatched_branches_and_loops_are_refused():
    with pytest.raises(InvalidArgumentError, match="same structure and dtypes"):
        core.function(lambda p: core.cond(p, lambda: 1, lambda: 1.5))(core.constant(True))
    with pytest.raises(InvalidArgumentError, match=r"loop over \[int32\] returns \[float32\]"):
        core.function(lambda: core.while_loop(lambda i: i < 1, lambda i: [0.5], [0]))()


def test_side_effects_keep_the_order_of_the_code(device):
    with device.scope():
        a, b = core.Variable(1.0), core.Variable(0.0)

        @core.function(jit_compile=device.jit)
        def step(x):
            before = a * 1
            a.assign(core.exp(x * 0) + a)
            core.cond(x > 0, lambda: b.assign_add(a), lambda: b.assign_sub(a))
            core.while_loop(
                lambda i: i < 2, lambda i: [i + core.cast(a.assign_add(1) > 0, "int32")], [0]
            )
            return before, a + b

        assert [list(map(float, step(core.constant(x)))) for x in (1.0, -1.0)] == [[1, 6], [4, 4]]


def test_a_failed_assertion_stops_later_assignments(device):
    v = core.Variable(0.0)

    @core.function(jit_compile=device.jit)
    def guarded(x):
        core.Assert(core.exp(x) > 1, ["too small"])
        v.assign(1.0)

    with device.scope(), pytest.raises(InvalidArgumentError, match="too small"):
        guarded(core.constant(-1.0))
    assert float(v) == 0


def test_methods_trace_for_each_object_and_may_build_variables_once():
    class Layer(core.Module):
        @core.function
        def __call__(self, x):
            if not self.variables:
                self.total = core.Variable(core.zeros(x.shape[-1:]) + 1)
            return self.total.assign_add(x)

    first, second, x = Layer(), Layer(), core.ones([2])
    assert [float(layer(x)[0]) for layer in (first, first, second)] == [2, 3, 2]
    with pytest.raises(InvalidArgumentError, match="only the first time"):
        core.function(lambda: core.Variable(1.0) + 1)()


@pytest.mark.parametrize("signature", [None, [core.TensorSpec([None])]])
def test_a_new_variable_may_start_from_the_first_arguments(signature):
    class Total(core.Module):
        total = None

        @core.function(input_signature=signature)
        def __call__(self, x):
            if self.total is None:
                self.total = core.Variable(core.zeros_like(x) + x * 10)
            return self.total.assign_add(x)

    first, nested, x = Total(), Total(), core.ones([1])
    assert [float(first(x)), float(core.function(lambda y: nested(y * 2))(x))] == [11, 22]
    second = copy.deepcopy(first)
    assert [float(second(x)), float(second(x)), float(first(x))] == [12, 13, 12]


def test_a_function_may_use_the_tensors_of_the_trace_that_calls_it():
    @core.function
    def outer(x):
        with core.GradientTape() as tape:
            tape.watch(x)
            y = core.function(lambda: core.cond(x > 0, lambda: x * x, lambda: x))()
        return tape.gradient(y, x)

    assert [float(outer(core.constant(x))) for x in (3.0, -3.0)] == [6, 1]


def test_a_function_keeps_its_side_effects_and_their_order_in_a_session():
    with core.Session():
        v = core.Variable(0.0)

        @core.function
        def bump(x):
            v.assign_add(1.0)
            v.assign(v * 5)
            return x * 2

        y = bump(core.constant(1.0))
        v.initializer.run()
        assert [y.eval(), v.eval()] == [2, 5]


def test_a_concrete_function_remembers_its_python_arguments():
    scale = core.function(lambda factor, x, shift=0: x * factor + shift)
    concrete = scale.get_concrete_function(3, core.TensorSpec([]), 1)
    assert float(concrete(x=2.0)) == float(concrete(3, 2.0)) == 7
    with pytest.raises(InvalidArgumentError, match="traced as 3"):
        concrete(4, 2.0)


def test_a_changed_set_is_traced_again():
    count, names = core.function(lambda names: len(names)), {"a"}
    assert int(count(names)) == 1
    names.add("b")
    assert (int(count(names)), count.experimental_get_tracing_count()) == (2, 2)


def test_functions_can_run_eagerly_for_debugging():
    absolute = core.function(lambda x: x if x > 0 else -x)
    core.config.run_functions_eagerly(True)
    try:
        assert absolute(np.array(-1)).numpy() == 1
    finally:
        core.config.run_functions_eagerly(False)


def test_functions_call_functions_and_take_variables():
    v, w = core.Variable(2.0), core.Variable(5.0)
    inner = core.function(lambda variable, x: variable * x)

    @core.function
    def outer(variable):
        with core.GradientTape() as tape:
            y = inner(variable, inner(variable, core.constant(1.0)))
        return tape.gradient(y, variable)

    assert [float(outer(v)), float(outer(w))] == [4, 10]


def test_gradients_see_the_random_numbers_and_variables_of_the_forward_pass(device):
    w = core.Variable(np.ones(50, "float32"))

    @core.function(jit_compile=device.jit)
    def run(go):
        def step(i, y):
            return i + 1, core.cond(go, lambda: core.nn.dropout(y, 0.2) * w, lambda: y)

        with core.GradientTape() as tape:
            _, y = core.while_loop(lambda i, _: i < 3, step, (0, core.ones([50])))
        w.assign(w * 7)
        return y, tape.gradient(y, w)

    with device.scope():
        y, grad = run(core.constant(True))
    assert 0 < np.count_nonzero(y) < 50
    assert_same(grad, 3 * y)


def test_compiled_extremes_keep_nan():
    def run(x):
        parts = [core.nn.relu(x), core.nn.relu6(x), core.nn.elu(x), core.nn.leaky_relu(x)]
        parts += [core.raw_ops.ClipByValue(t=x, clip_value_min=0, clip_value_max=1)]
        parts += [core.nn.max_pool2d(x, size, size, "VALID") for size in (2, 64)]
        parts += [core.reduce_max(x), core.reduce_min(x, [1, 2]), core.nn.softplus(x)]
        return [core.reduce_sum(part) for part in parts]

    x = np.ones((4, 64, 64, 8), "float32")
    x[1, 5, 7, 3] = np.nan
    assert np.isnan(core.function(run, jit_compile=True)(x)).all()


def launches_and_host_ops(function, *specs):
    concrete = core.function(function).get_concrete_function(*specs)
    plan = Plan(concrete.body, Resources(concrete.graph.resources), jit=True)
    stats = []
    plan.run([np.ones(tuple(spec.shape), spec.dtype.numpy) for spec in specs], stats)
    return [entry.op for entry in stats]


def test_xla_compiles_shape_arithmetic_and_loops_into_one_launch():
    def function(x):
        rows = core.map_fn(lambda row: core.cond(row[0] > 0, lambda: -row, lambda: row), x)
        return core.reshape(rows, [core.shape(rows)[0] * 3])

    assert launches_and_host_ops(function, core.TensorSpec([4, 3])) == ["XlaLaunch"]


def test_xla_leaves_state_and_data_dependent_shapes_on_the_host():
    v = core.Variable(np.ones(3, "float32"))

    def function(x):
        v.assign(core.exp(x) * v)
        return core.cast(core.where(x > 0), core.float32) * 2

    ops = launches_and_host_ops(function, core.TensorSpec([3]))
    assert sorted(ops) == ["AssignVariableOp", "ReadVariableOp", "Where", "XlaLaunch", "XlaLaunch"]


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * 0.5,
    lambda a, b: core.tanh(a),
    lambda a, b: core.nn.relu(a - b),
    lambda a, b: core.transpose(a),
    lambda a, b: core.reshape(core.reshape(a, [-1]), [32, 32]),
    lambda a, b: a @ core.tanh(b),
    lambda a, b: a[::-1],
    lambda a, b: core.cond(a[0, 0] > b[0, 0], lambda: a, lambda: -b),
]


@given(
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 3), st.integers(0, 3)), max_size=12)
)
def test_reusing_memory_never_changes_a_result_or_an_input(steps):
    def run(x):
        values = [x, core.ones([32, 32])] * 2
        for step, first, second in steps:
            values.append(step(values[~first], values[~second]))
        return values[-1], values[-3]

    x = core.constant(np.random.default_rng(0).normal(size=(32, 32)), core.float32)
    before, expected, function = x.numpy(), run(x), core.function(run)
    assert_same([function(x) for _ in range(6)], [expected] * 6)
    assert_same(x, before)


@pytest.mark.parametrize("wanted", [[-1, 2], [3, 2], [-1, 3], [2, 3], [-1]])
def test_parsed_features_come_out_alike_once_their_batch_size_is_known(tf, wanted):
    def example(values):
        feature = {"a": {"int64_list": {"value": values}}} if values else {}
        return tf.train.Example(features={"feature": feature}).SerializeToString()

    def parsed(module, records):
        nothing = module.constant([], module.string)
        indices, _, sizes = nest.flatten(
            module.raw_ops.ParseExampleV2(
                serialized=records,
                **dict.fromkeys(["names", "dense_keys", "ragged_keys"], nothing),
                **{name: [] for name in ("dense_defaults", "dense_shapes")},
                **{name: [] for name in ("ragged_value_types", "ragged_split_types")},
                sparse_keys=["a"],
                num_sparse=1,
                sparse_types=[module.int64],
            )
        )
        shape = module.stack([sizes[0], 2])
        moved = module.raw_ops.SparseReshape(
            input_indices=indices, input_shape=shape, new_shape=np.int64(wanted)
        )
        return [*moved, sizes, -sizes]

    traced = core.function(lambda records: parsed(core, records))
    for rows in 2 * ([[1], [], [2, 3]], [[], [4], []], [[], [], []]):
        records = np.array(list(map(example, rows)), object)
        assert_same(traced(core.constant(records)), parsed(tf, records))


@pytest.mark.parametrize("width", [1, 2, 8, 9])
@pytest.mark.parametrize("keepdims", [False, True])
def test_many_short_rows_are_summed(width, keepdims):
    rows = np.arange(20_000 * width, dtype=np.float32).reshape(100, 200, width).swapaxes(0, 1)
    assert_same(core.reduce_sum(rows, -1, keepdims), rows.sum(-1, keepdims=keepdims))


@pytest.mark.parametrize("count", [1, 100])
@pytest.mark.parametrize("wrong", [-1, 3])
def test_one_wrong_index_is_found_among_few_and_among_many(count, wrong):
    with pytest.raises(InvalidArgumentError, match=f"index {wrong} is not in"):
        core.gather([1.0, 2.0, 3.0], [0] * count + [wrong])
