import collections
import dataclasses
import hashlib
import os
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tensorquay as tq
from support.trees import NUMERIC, assert_same, map_arrays, random_array, random_tree

VALUES = (None, True, -3, 2**100, 0.1, float("nan"), -0.0, "", "é\0\n", b"\xff\0", 1 - 2j)
Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Frozen:
    weights: np.ndarray
    step: int


class Stateful:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.parametrize("seed", range(25))
def test_random_trees(seed, memory_url):
    tree = random_tree(np.random.default_rng(seed), [*NUMERIC, object], VALUES)
    prefix = tq.save(f"{memory_url}/ckpt", tree)
    assert_same(tq.load(prefix), tree)
    assert_same(tq.load(prefix, into=map_arrays(np.zeros_like, tree)), tree)


def test_large_and_small_tensors_across_parts(store_url):
    rng = np.random.default_rng(0)
    sizes = np.exp(rng.uniform(0, 15, 60)).astype(int)
    tree = [
        rng.integers(0, 255, size, np.uint8).astype(rng.choice(["u1", "f4", "c8"]))
        for size in sizes
    ]
    tree += [random_array(rng, object, (9000,)), np.array(rng.bytes(3 << 20), object)]
    tree.append(rng.random((1500, 1100), np.float32).T)
    assert_same(tq.load(tq.save(f"{store_url}/ckpt", tree)), tree)


@pytest.mark.parametrize(
    "tree",
    [
        np.arange(3),
        7,
        {},
        {"": {"": np.ones(1)}, "a": [[], (), {}]},
        {
            1: np.ones(2),
            (2, "b"): np.ones(3),
            None: 1,
            2.5: np.ones(4),
            True - 1: "x",
            b"k": np.ones(1),
        },
        [np.float64(1.5), np.int8(-3), np.bool_(True)],
        [np.array(["é", ""]), np.array([b"a", b"bc"]), np.array(["x", "yz"], object)],
        [np.array(["a", "文"], np.dtypes.StringDType()), np.zeros((0, 2), object)],
        {"a/b": np.ones(1), "a": {"b": np.zeros(2)}},
    ],
    ids=range(9),
)
def test_unusual_trees(tree, memory_url):
    prefix = tq.save(f"{memory_url}/ckpt", tree)
    assert_same(tq.load(prefix), tree)
    assert_same(tq.load(prefix, into=map_arrays(np.zeros_like, tree)), tree)


def test_classes_come_back_as_dicts_or_are_filled(memory_url):
    def build(value):
        return [
            Point(np.full(2, value), value),
            Frozen(np.full(3, value), value),
            Stateful(n=value),
        ]

    prefix = tq.save(f"{memory_url}/ckpt", build(5))
    fives = [{"x": np.full(2, 5), "y": 5}, {"weights": np.full(3, 5), "step": 5}, {"n": 5}]
    assert_same(tq.load(prefix), fives)
    before = build(0)
    weights = before[1].weights
    point, frozen, stateful = tq.load(prefix, into=before)
    assert (type(point), type(frozen), frozen.weights is weights) == (Point, Frozen, True)
    assert_same([point._asdict(), dataclasses.asdict(frozen), stateful.state], fives)


def cyclic():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("leaf", "reason"),
    [
        (object(), "not an array"),
        (np.array(["2020"], "datetime64[Y]"), "not a supported element type"),
        (np.array([1, "a"], object), "only str and bytes"),
        (np.ma.masked_array([1], [True]), "MaskedArray"),
        ({1: np.ones(1), "1": np.ones(1)}, "spelled alike"),
        ({"a\0": np.ones(1)}, "NUL"),
        ({"\ud800": np.ones(1)}, ""),
        ({object(): 1}, "cannot be a key"),
        (cyclic(), "contains itself"),
    ],
    ids=range(9),
)
def test_what_cannot_be_saved_is_refused_by_path_before_writing(leaf, reason, tmp_path):
    with pytest.raises(tq.errors.InvalidArgumentError, match=rf"'model/1.*{reason}"):
        tq.save(tmp_path / "new" / "ckpt", {"model": [np.ones(1), leaf]})
    assert os.listdir(tmp_path) == []


def test_a_tree_as_deep_as_the_limit(memory_url):
    tree = leaf = np.arange(2)
    for _ in range(199):
        tree = [tree]
    prefix = tq.save(f"{memory_url}/ckpt", tree)
    assert_same(tq.load(prefix, select="*"), tree)
    leaf[:] = 0
    tq.load(prefix, into=tree)
    assert leaf.tolist() == [0, 1]


def test_tied_weights_are_stored_once_and_load_apart(tmp_path):
    tied = np.random.default_rng(0).random(100_000)
    prefix = tq.save(tmp_path / "ckpt", {"a": tied, "b": tied[:]})
    assert os.path.getsize(f"{prefix}.data-00000-of-00001") < tied.nbytes + 1000
    loaded = tq.load(prefix)
    assert_same(loaded, {"a": tied, "b": tied})
    assert not np.shares_memory(loaded["a"], loaded["b"])


def test_nothing_keeps_the_arrays_alive(tmp_path):
    import gc

    array = np.ones(1 << 20)
    alive = weakref.ref(array)
    gc.disable()
    try:
        tq.load(tq.save(tmp_path / "ckpt", [array]), into=[array])
        del array
        assert alive() is None
    finally:
        gc.enable()


@pytest.fixture(scope="module")
def cube(tmp_path_factory):
    array = np.arange(5 * 400 * 700, dtype=np.int32).reshape(5, 400, 700)
    with tq.open(tq.save(tmp_path_factory.mktemp("cube") / "ckpt", {"cube": array})) as reader:
        yield array, reader


@given(index=arrays.basic_indices((5, 400, 700), allow_newaxis=True))
def test_a_partial_read_agrees_with_numpy(cube, index):
    array, reader = cube
    assert_same(reader.read("cube", index), np.asarray(array[index]))


@pytest.mark.parametrize("index", [5, [1, 2], (0, 0, 0, 0), True, np.s_[::0], "a"], ids=str)
def test_a_bad_index_is_an_error(cube, index):
    with pytest.raises(tq.errors.OpError, match="index"):
        cube[1].read("cube", index)


@given(st.lists(st.binary(max_size=300), max_size=20))
def test_any_strings(items):
    array = np.fromiter(items, object, len(items))
    assert_same(tq.load(tq.save("memory://any-strings/ckpt", array)), array)


def test_the_reader_is_a_mapping(memory_url):
    with tq.open(tq.save(f"{memory_url}/ckpt", {"h.0": {"w": np.ones((2, 3))}})) as reader:
        key = "h..0/w/.ATTRIBUTES/VARIABLE_VALUE"
        assert list(reader) == ["_CHECKPOINTABLE_OBJECT_GRAPH", key]
        assert reader.info("h.0/w")[:2] == (key, "h.0/w")
        assert (reader.info(key).shape, reader.info(key).nbytes) == ((2, 3), 48)
        assert ("h.0/w" in reader, reader.get("absent")) == (True, None)
        with pytest.raises(tq.errors.NotFoundError, match=r"Did you mean 'h\.0/w'"):
            reader["h.0/W"]
    with pytest.raises(tq.errors.FailedPreconditionError, match="closed"):
        reader[key]


def test_gpt2_goes_to_s3_and_back_and_tensorflow_reads_it(s3_url, tmp_path, tf):
    import huggingface_hub
    import safetensors.numpy

    try:
        file = huggingface_hub.hf_hub_download("openai-community/gpt2", "model.safetensors")
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"GPT-2 cannot be downloaded: {error}")
    weights = safetensors.numpy.load_file(file)

    def digests(tree):
        return {name: (a.dtype, a.shape, hashlib.sha256(a).digest()) for name, a in tree.items()}

    expected = digests(weights)
    tq.save(f"{s3_url}/gpt2/ckpt", weights)
    assert digests(tq.load(f"{s3_url}/gpt2/ckpt")) == expected
    tq.gfile.copytree(f"{s3_url}/gpt2", tmp_path / "gpt2")
    variables = {name: tf.Variable(tf.zeros(array.shape)) for name, array in weights.items()}
    tf.train.Checkpoint(**variables).read(f"{tmp_path}/gpt2/ckpt").assert_consumed()
    assert digests({name: variable.numpy() for name, variable in variables.items()}) == expected


@pytest.mark.parametrize("holder", [list, tuple, collections.deque, collections.UserList])
def test_every_variable_that_a_module_lists_is_saved(tmp_path, holder):
    def module(value):
        made = tq.core.Module()
        made.held = collections.UserDict(inner=holder([tq.core.Variable(value)]))
        return made

    loaded = tq.load(tq.save(tmp_path / "ckpt", module(7.0)), into=module(0.0))
    assert [float(variable) for variable in loaded.variables] == [7.0]
