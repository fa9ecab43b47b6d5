"""Plain TensorFlow programs give the same results, and gradients, with our module in its place."""

import numpy as np
import pytest

import tensorquay_core as core
from core.comparing import assert_same

pytestmark = pytest.mark.filterwarnings("error:XLA could not")

X = np.random.default_rng(0).normal(size=(2, 4, 6, 3)).astype("float32")
FILTERS = np.random.default_rng(1).normal(size=(3, 2, 3, 2)).astype("float32")


def operators(tf, x):
    a, n = x[0, 0], tf.cast(x[0, 0] * 9, tf.int32)
    return [
        *(
            a + 1,
            2 - a,
            np.float32(3) * a,
            X[0, 1] + a,
            a / 2,
            1 / a,
            a // 0.3,
            a % 0.7,
            2**a,
            a**2,
        ),
        *(
            -a,
            abs(a),
            a @ tf.transpose(a),
            x @ FILTERS[0, 0],
            n / 2,
            n // -2,
            n & 3,
            ~n,
            7 % (n * n + 1),
        ),
        *(a < 0, a >= 0, (a > 0) & (a < 1), ~(a == a), (a != 1) ^ (a > 0), (a <= 0) | False),
    ]


def indexing(tf, x):
    at = tf.argmax(x[0, 0, :3, 0], output_type=tf.int32)
    return [x[-1], x[:, 1:3], x[..., ::-2], x[0, None, :, -1, tf.newaxis], x[:, at], x[0, at + 1 :]]


def making(tf, x):
    return [
        *(tf.constant(1), tf.constant([1, 2.5]), tf.constant(2**40), tf.constant([[True]])),
        *(tf.constant(7, tf.float64, [2, 2]), tf.constant(range(4), shape=(2, 2)), tf.constant(1j)),
        *(
            tf.constant(["é", b"a\0"]),
            tf.constant([]),
            tf.constant(np.float64(1)),
            tf.zeros([2], tf.string),
        ),
        *(
            tf.zeros([2, 0]),
            tf.ones(3, tf.bool),
            tf.fill([2], 7),
            tf.zeros_like(x),
            tf.ones_like(x, tf.int32),
        ),
        *(
            tf.range(4),
            tf.range(1, 2, 0.25),
            tf.range(3, dtype=tf.float32),
            tf.linspace(0.0, 1.0, 5),
        ),
        *(tf.eye(2, 3), tf.one_hot([0, 2], 3), tf.one_hot([1], 2, 5, -5, axis=0)),
        *(tf.shape(x), tf.size(x), tf.rank(x), tf.convert_to_tensor([[x[0, 0, 0, 0], 1]])),
    ]


def arranging(tf, x):
    return [
        *(
            tf.reshape(x, [tf.shape(x)[0], -1]),
            tf.squeeze(tf.expand_dims(x, 1), 1),
            tf.transpose(x),
        ),
        *(tf.concat([x, x], -1), tf.concat([x], 0), tf.stack([x, x], 1), tf.unstack(x, axis=-1)),
        *(tf.split(x, 2, 1), tf.split(x, [1, -1], 2), tf.tile(x, [1, 2, 1, 1]), tf.reverse(x, [1])),
        *(tf.pad(x[0, 0], [[1, 1], [0, 2]], mode) for mode in ("constant", "REFLECT", "SYMMETRIC")),
        tf.pad(x[0, 0], [[1, 1], [0, 2]], constant_values=3),
        *(
            tf.roll(x, 1, 2),
            tf.slice(x, [0, 1, 0, 0], [1, 2, -1, 1]),
            tf.broadcast_to(x[0, 0, 0], [2, 3]),
        ),
        *(
            tf.gather(x, [1, 0], axis=2),
            tf.gather(x, [[3], [1]], batch_dims=1),
            tf.gather_nd(x, [[1, 2]]),
        ),
        *(tf.where(x > 0, x, 0), tf.where(x > 1), tf.boolean_mask(x, x[..., 0] > 0)),
        tf.tensor_scatter_nd_update(x[0, 0], [[1, 1]], [9.0]),
        tf.tensor_scatter_nd_add(x[0, 0], [[1]], x[1, 1, :1]),
        tf.scatter_nd([[1]], x[1, 1, :1], [3, 3]),
    ]


def mathematics(tf, x):
    a, z = x[0, 0], tf.complex(x[0, 0], x[0, 1])
    return [
        *(tf.reduce_sum(x), tf.reduce_mean(x, [1, -1], keepdims=True), tf.reduce_max(x, 0)),
        *(
            tf.reduce_logsumexp(x, 1),
            tf.math.reduce_std(x, 2),
            tf.norm(x, axis=1),
            tf.reduce_any(x > 2),
        ),
        *(
            tf.math.l2_normalize(x, -1),
            tf.clip_by_value(x, -0.5, 1),
            tf.clip_by_global_norm([x, a], 2.0),
        ),
        *(tf.argmin(x, 2), tf.cumsum(x, 1, reverse=True), tf.math.top_k(x, 2), tf.add_n([x, x])),
        *(tf.matmul(a, a, transpose_a=True), tf.matmul(x, x, transpose_b=True), tf.divide(1, x)),
        *(tf.abs(tf.matmul(z, z, adjoint_b=True)), tf.math.imag(tf.math.conj(z)), tf.math.real(a)),
        *(tf.einsum("bhwc,wc,hk->bk", x, a, x[0, :, 0]), tf.einsum("...wc,wc", x, a)),
        *(tf.tensordot(x, a, 2), tf.tensordot(x, a, [[3], [1]]), tf.linalg.band_part(a, 0, -1)),
        tf.math.unsorted_segment_sum(a, [0, 1, 0, 1, 2, 2], 3),
        tf.math.segment_mean(a, [0, 0, 0, 1, 2, 2]),
        *(tf.signal.irfft(tf.signal.rfft(a[:, 0])), tf.signal.irfft2d(tf.signal.rfft2d(x[..., 0]))),
    ]


def networks(tf, x):
    nn, y = tf.nn, tf.nn.conv2d(x, FILTERS, 2, "SAME")
    labels, soft = tf.argmax(X, -1), tf.nn.softmax(X)
    return [
        *(
            y,
            nn.conv2d(x, FILTERS, 1, [[0, 0], [1, 2], [0, 1], [0, 0]]),
            nn.conv1d(x[0], FILTERS[0], 2, "VALID"),
        ),
        *(
            nn.conv2d_transpose(y, FILTERS, X.shape, 2),
            nn.depthwise_conv2d(x, FILTERS, [1] * 4, "VALID"),
        ),
        *(
            nn.max_pool2d(x, 2, 2, "VALID"),
            nn.avg_pool(x, [3, 2], 1, "SAME"),
            nn.max_pool1d(x[0], 2, 2, "SAME"),
        ),
        *(
            nn.conv3d(x[None], FILTERS[None], [1] * 5, "SAME"),
            nn.avg_pool3d(x[None], 2, 1, "VALID"),
        ),
        *(
            nn.relu(x),
            nn.leaky_relu(x),
            nn.gelu(x),
            nn.gelu(x, True),
            nn.silu(x),
            nn.bias_add(x, x[0, 0, 0]),
        ),
        *(nn.softmax(x, 1), nn.log_softmax(x), nn.embedding_lookup(x[0, 0], [[1, 1]])),
        nn.softmax_cross_entropy_with_logits(soft, x),
        nn.sparse_softmax_cross_entropy_with_logits(labels, x),
        nn.sigmoid_cross_entropy_with_logits(soft, x),
        nn.batch_normalization(x, *nn.moments(x, [0, 1, 2]), x[0, 0, 0], x[0, 0, 1], 1e-3),
        *(tf.image.resize(x, [5, 4], method) for method in ("bilinear", "nearest", "bicubic")),
        tf.image.resize(x[0], [2, 9]),
    ]


def ordering_and_masks(tf, x):
    a, counts = x[0, 0], tf.constant([2, 0, 1])
    return [
        *(tf.sort(a, 0), tf.argsort(a, direction="DESCENDING"), tf.sort(tf.cast(counts, "uint8"))),
        *(tf.repeat(a, 2), tf.repeat(a, counts, 1), tf.meshgrid(a[0], a[:, 0], a[1, :2])),
        *(a[a > 0], tf.boolean_mask(a, counts > 0, 1), tf.sequence_mask(counts), a[np.array(1)]),
        *(tf.gather_nd(a[:3], counts[:, None], 1), tf.unique(counts).idx, tf.concat(a, 0)),
        *(tf.math.count_nonzero(a > 0, 1), tf.math.confusion_matrix(counts, [1, 1, 2])),
        *(tf.math.unsorted_segment_mean(a[:3], [2, 2, 0], 3), tf.nn.embedding_lookup([a, a], [7])),
        *(tf.linspace(0, 1, 3), tf.linspace(a[0], 1.0, 4), tf.eye(2, batch_shape=[2])),
        *(tf.stack([1, 2.5]), tf.constant([[np.ones(2)]]), tf.constant([np.float64(1), 2.0])),
        *(tf.constant(np.arange(2), tf.bool), tf.cast(counts, float), tf.add("a", "b")),
    ]


def norms_and_diagonals(tf, x):
    a, linalg = x[0, 0], tf.linalg
    return [
        *(tf.norm(a, order, 1) for order in (1, 2, 3, np.inf)),
        *(tf.clip_by_norm(a, 1.0, 1), tf.clip_by_norm(a, np.inf), linalg.global_norm([a, x])),
        *(linalg.diag(a), linalg.diag_part(x), linalg.trace(x), linalg.matrix_transpose(x)),
        *(linalg.matvec(x, a[0]), tf.math.atan2(y=a[0], x=a[1]), tf.math.log_sigmoid(a)),
        tf.math.reduce_variance(tf.complex(a[0], a[1])),
        tf.nn.weighted_cross_entropy_with_logits(tf.sigmoid(a), a, 2.0),
        tf.nn.separable_conv2d(x, FILTERS, tf.ones([1, 1, 6, 2]), [1] * 4, "SAME"),
    ]


def masked_infinite_slopes(tf, x):
    a = tf.nn.relu(x[0, 0])
    roots = tf.sqrt, tf.math.rsqrt, tf.math.reciprocal
    return [*(tf.where(a > 0.1, f(a), 0) for f in roots), tf.clip_by_norm(a * 0, 1.0)]


def recurrences(tf, x):
    a = x[0, 0]

    def step(i, state, outputs):
        state = tf.tanh(state * a[i] + outputs.read(i - 1))
        return i + 1, state, outputs.write(i, state)

    outputs = tf.TensorArray(tf.float32, 4, clear_after_read=False).write(0, a[0])
    *_, outputs = tf.while_loop(lambda i, *_: i < 4, step, (1, a[0], outputs))
    return [
        *(outputs.stack(), tf.scan(tf.multiply, a), tf.foldl(tf.subtract, a, a[1])),
        tf.scan(lambda pair, row: (pair[1], pair[0] + row), a, (a[0], a[1]), reverse=True),
        tf.case([(a[0, 0] > 9, lambda: -a), (a[0, 0] > -9, lambda: a * a)], lambda: a),
    ]


def branches(tf, x):
    a = x[0, 0]

    def nested():
        return tf.cond(a[0, 0] < 0, lambda: tf.exp(a), lambda: tf.sin(a * x[1, 1]))

    return [
        tf.cond(tf.reduce_sum(x * x) > 0, nested, lambda: a),
        tf.cond(
            x[0, 0, 0, 0] > 9,
            lambda: {"y": a, "n": tf.constant(1)},
            lambda: {"y": tf.tanh(a), "n": tf.constant(2)},
        ),
        tf.switch_case(
            tf.argmax(a[0], output_type=tf.int32), [lambda: a * a, lambda: -a], lambda: a**3
        ),
    ]


def loops(tf, x):
    a = x[0, 0]

    def inner(i, y):
        _, y = tf.while_loop(lambda j, _: j < i, lambda j, z: (j + 1, tf.sin(z) * a), (0, y))
        return i + 1, tf.cond(i % 2 == 0, lambda: y + x[1, i], lambda: tf.tanh(y))

    def grow(y):
        return [tf.concat([y, y[-1:] * a[0]], 0)]

    return [
        tf.while_loop(lambda i, _: i < 3, inner, (0, a)),
        tf.while_loop(lambda _: True, grow, [a], [tf.TensorShape([None, 3])], maximum_iterations=2),
        tf.while_loop(lambda y: tf.reduce_sum(y * y) < 0, lambda y: [y * y], [a]),
    ]


def maps(tf, x):
    return [
        tf.map_fn(lambda row: tf.sin(row) * x[0], x),
        tf.map_fn(
            lambda pair: tf.reduce_sum(pair[0] * pair[1]),
            (x[0], x[1]),
            fn_output_signature=tf.float32,
        ),
        tf.map_fn(lambda row: tf.map_fn(tf.square, row), x),
    ]


def custom(tf, x):
    @tf.custom_gradient
    def steep(y):
        slope = tf.exp(y)
        return y * 2, lambda grad: grad * slope

    return [
        steep(x),
        tf.cond(x[0, 0, 0, 0] < 9, lambda: steep(x * x), lambda: x),
        tf.stop_gradient(x) * x,
    ]


def second_order(tf, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.nn.max_pool2d(tf.nn.relu(tf.nn.conv2d(x, FILTERS, 1, "SAME")), 2, 2, "VALID")
        logits = tf.nn.bias_add(tf.reshape(y, [2, 12])[:, :3], x[0, 0, 0])
        logits = tf.cond(logits[0, 0] > -99, lambda: tf.sin(logits), lambda: logits)
        _, logits = tf.while_loop(
            lambda i, _: i < 2, lambda i, z: (i + 1, z * tf.cos(z)), (0, logits)
        )
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits([0, 2], logits)
    return tape.gradient(loss, x)


PROGRAMS = [operators, indexing, making, arranging, mathematics, networks]
PROGRAMS += [ordering_and_masks, norms_and_diagonals, masked_infinite_slopes, recurrences]
PROGRAMS += [branches, loops, maps, custom, second_order]


def with_gradient(tf, run, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        results = tf.nest.flatten(run(x))
        total = tf.add_n([tf.reduce_sum(tf.sin(y)) for y in results if y.dtype == tf.float32])
    return results, tape.gradient(total, x)


@pytest.mark.parametrize("program", PROGRAMS)
def test_program_and_its_gradient(tf, program, device):
    def run(x):
        return program(core, x)

    expected = with_gradient(tf, lambda x: program(tf, x), tf.constant(X))
    signature = [core.TensorSpec([None, None, None, 3])]
    whole = core.function(lambda x: with_gradient(core, run, x), signature, jit_compile=device.jit)
    with device.scope():
        for _ in range(1 if device.jit else 5):
            assert_same(whole(X), expected, "traced", 30)
        if not device.jit:
            assert_same(with_gradient(core, run, core.constant(X)), expected, "eager", 30)
            traced = core.function(run)
            assert_same(with_gradient(core, traced, core.constant(X)), expected, "taped call", 30)


@pytest.mark.parametrize("program", PROGRAMS)
def test_exported_graph_runs_in_tensorflow(tf, program):
    with core.Session() as session:
        x = core.placeholder(core.float32, X.shape, "x")
        outputs = core.nest.flatten(with_gradient(core, lambda x: program(core, x), x))
        expected = session.run(outputs, {x: X})
    serialized = session.graph.as_graph_def().SerializeToString()
    with tf.Graph().as_default(), tf.compat.v1.Session() as theirs:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(serialized), name="")
        assert_same(theirs.run([y.name for y in outputs], {"x:0": X}), expected, factor=30)


def test_seeded_random_numbers_are_tensorflows(tf):
    def draw(tf):
        tf.random.set_seed(11)
        values = [
            *(
                tf.random.uniform([3], -1, 2),
                tf.random.normal([5], 1, 2),
                tf.random.truncated_normal([9]),
            ),
            *(
                tf.random.uniform([3], 0, 9, tf.int32),
                tf.random.uniform([2], seed=3),
                tf.random.uniform([2], seed=3),
            ),
            *(
                tf.random.shuffle(tf.range(9)),
                tf.nn.dropout(X, 0.25),
                tf.random.stateless_normal([4], [1, 2]),
            ),
            *(tf.image.random_crop(X[(0,) * at], (1, 2, 3, 2)[at:]) for at in range(4)),
        ]
        tf.random.set_seed(None)
        return values

    assert_same(draw(core), draw(tf))


def test_unseeded_random_numbers_differ_between_calls(device):
    draw = core.function(lambda: core.random.normal([8]), jit_compile=device.jit)
    with device.scope():
        assert len({draw().numpy().tobytes() for _ in range(6)}) == 6


def test_random_crop_reaches_every_offset_and_refuses_a_larger_size():
    crop = core.function(
        core.random_crop, [core.TensorSpec(None, core.int32), core.TensorSpec([None], core.int32)]
    )
    assert {int(crop(np.arange(4), [2])[0]) for _ in range(200)} == {0, 1, 2}
    assert crop(np.zeros((2, 3, 2, 3, 2), "int32"), [1, 2, 2, 3, 1]).shape == (1, 2, 2, 3, 1)
    with pytest.raises(core.errors.InvalidArgumentError, match="cannot crop"):
        crop(np.arange(4), [5])


@pytest.mark.parametrize("program", [branches, loops, maps])
def test_control_flow_gradients_agree_with_the_checker(program):
    @core.function
    def total(x):
        results = core.nest.flatten(program(core, core.reshape(x, [2, 3, 1, 3])))
        return core.add_n([core.reduce_sum(y) for y in results if y.dtype.is_floating])

    by_tape, by_differences = core.test.compute_gradient(total, [X.ravel()[:18]])
    assert_same(by_tape, by_differences, factor=1e7)


def test_a_session_program_runs_unchanged(tf):
    def run(tf):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            with tf.name_scope("layer"):
                x, w = (
                    tf.compat.v1.placeholder(tf.float32, name="x"),
                    tf.Variable(X[0, 0], name="w"),
                )
                rows = tf.raw_ops.ResourceGather(
                    resource=w.handle, indices=[1, 1], dtype=tf.float32
                )
                y = tf.multiply(rows, x, name="y")
            session.run(tf.compat.v1.global_variables_initializer())
            grad = tf.convert_to_tensor(tf.gradients(y, w)[0])
            return session.run(["layer/y:0", grad], {"layer/x:0": 3})

    assert_same(run(core), run(tf))
    assert core.config.list_physical_devices("CPU") == tf.config.list_physical_devices("CPU")


@pytest.mark.parametrize("optimizer", ["GradientDescentOptimizer", "AdamOptimizer"])
def test_a_first_generation_training_loop_runs_unchanged(tf, optimizer):
    def run(tf):
        v1 = tf.compat.v1
        with tf.Graph().as_default(), v1.Session() as session:
            labels, rate = v1.placeholder(tf.int32, [None]), v1.placeholder(tf.float32, [])
            w = tf.Variable(X[0, 0, 0])
            loss = tf.reduce_mean(tf.square(tf.gather(w + 0, labels) - 1))
            count = tf.Variable(0, trainable=False)
            step = getattr(v1.train, optimizer)(rate).minimize(loss, global_step=count)
            v1.global_variables_initializer().run()
            feeds = {labels: np.array([0.0, 2.0]), rate: 0.1}
            return [session.run([step, loss], feeds) for _ in range(4)], w.eval(), count.eval()

    assert_same(run(core), run(tf))


def test_first_generation_names_keep_their_meaning(tf):
    def run(v1):
        a = X[0, 0, :3]
        return [
            *(v1.nn.dropout(a, 1.0), v1.where([True, False, True], a, -a)),
            *(v1.image.resize(X, [3, 9]), v1.nn.in_top_k(a, [0, 1, 2], 1)),
            v1.while_loop(lambda i: i < 3, lambda i: i + 1, [v1.constant(0)]) + 1,
        ]

    assert_same(run(core.compat.v1), run(tf.compat.v1))


def test_eager_execution_can_give_way_to_a_default_graph():
    v1 = core.compat.v1
    v1.disable_eager_execution()
    try:
        x = v1.placeholder(core.int32)
        assert v1.Session().run(x + 1, {x: 2}) == 3
        v1.reset_default_graph()
        assert not v1.get_default_graph().get_operations()
    finally:
        v1.enable_eager_execution()


def test_set_seed_restarts_the_numbers_of_an_earlier_trace():
    draw = core.function(lambda: core.random.categorical(core.zeros([1, 99]), 9)[0])
    runs = []
    for seed in (np.int64(1), 1):
        core.random.set_seed(seed)
        runs.append([draw().numpy().tolist() for _ in range(4)])
    core.random.set_seed(None)
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]


def test_long_sums_stay_accurate_along_any_axis():
    tenths = core.fill([1_000_000, 2], 0.1)
    assert_same(
        [core.reduce_mean(tenths, 0), core.reduce_mean(core.transpose(tenths), 1)], [tenths[0]] * 2
    )


def test_every_public_name_resolves():
    assert all(hasattr(core, name) for name in dir(core))
