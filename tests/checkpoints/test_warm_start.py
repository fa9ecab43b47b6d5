"""`into`, `select`, `rename`, `allow_missing` and `cast`."""

import collections
import copy
import enum

import ml_dtypes
import numpy as np
import pytest

import tensorquay as tq
from support.trees import assert_same, map_arrays

Invalid = tq.errors.InvalidArgumentError
A, B, C = np.arange(6.0).reshape(2, 3), np.arange(3.0), np.arange(4, dtype=np.int32)
TREE = {"model": {"fc.weight": A, "fc.bias": B, "heads": [B + 1, B + 2]}, "x[0]": C, "step": 7}


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    return tq.save(tmp_path_factory.mktemp("warm") / "ckpt", TREE)


def blank():
    return {**map_arrays(np.zeros_like, TREE), "step": 0}


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        ("step", {"step": 7}),
        ("x[0]", {"x[0]": C}),
        ("model/fc", {"model": {"fc.weight": A, "fc.bias": B}}),
        ("model/", {"model": TREE["model"]}),
        ("*.bias", {"model": {"fc.bias": B}}),
        ("*/heads", {"model": {"heads": [B + 1, B + 2]}}),
        ("model/heads/1", {"model": {"heads": [None, B + 2]}}),
        ("model/heads/0", {"model": {"heads": [B + 1, None]}}),
        ("model/fc..bias/.ATTRIBUTES/VARIABLE_VALUE", {"model": {"fc.bias": B}}),
        (["step", "x*"], {"x[0]": C, "step": 7}),
        (lambda name: name.endswith("weight"), {"model": {"fc.weight": A}}),
    ],
    ids=range(11),
)
def test_select(prefix, select, expected):
    assert_same(tq.load(prefix, select=select), expected)


@pytest.mark.parametrize(
    ("rename", "expected"),
    [
        ({"model": "net"}, {"net": TREE["model"]}),
        ({"model": ""}, TREE["model"]),
        ({"model/fc": "out", "model": None}, {"out.weight": A, "out.bias": B}),
        ({"model/heads": "a/b", "model": None}, {"a": {"b": [B + 1, B + 2]}}),
        (lambda name: "w" if "weight" in name else None, {"w": A}),
    ],
    ids=range(5),
)
def test_rename(prefix, rename, expected):
    assert_same(tq.load(prefix, select="model", rename=rename), expected)


def test_rename_may_swap_or_take_a_place(prefix):
    swap = {"model/heads/0": "model/heads/1", "model/heads/1": "model/heads/0"}
    assert_same(tq.load(prefix, into=blank(), rename=swap)["model"]["heads"], [B + 2, B + 1])
    into = {"model": {"fc.bias": np.zeros(3)}}
    tq.load(prefix, into=into, rename={"model/heads/1": "model/fc.bias"})
    assert_same(into["model"]["fc.bias"], B + 2)


def test_into_fills_in_place_and_ignores_what_it_lacks(prefix):
    bias = np.zeros(3)
    into = {"model": {"fc.bias": bias}, "step": 0}
    assert tq.load(prefix, into=into) is into
    assert into["model"]["fc.bias"] is bias
    assert_same(into, {"model": {"fc.bias": B}, "step": 7})


def test_into_with_select_leaves_the_rest_alone(prefix):
    expected = blank()
    expected["model"]["heads"][1] = B + 2
    assert_same(tq.load(prefix, into=blank(), select="model/heads/1"), expected)


def test_flat_and_nested_names_match_each_other(prefix):
    assert_same(tq.load(prefix, into={"model/heads/0": np.zeros(3)}), {"model/heads/0": B + 1})


def test_state_that_grows_is_restored_whole(memory_url):
    grown = {"losses": [0.5, 0.25], "best": B, "slots": {0: {"m": A}}, "pair": (1, 2, 3)}
    into = {"losses": [], "best": None, "slots": {}, "pair": (0,)}
    assert_same(tq.load(tq.save(f"{memory_url}/ckpt", grown), into=into), grown)


def test_selecting_the_start_of_a_list_leaves_its_end(memory_url):
    prefix = tq.save(f"{memory_url}/ckpt", {"rates": [1, 2, 3]})
    assert tq.load(prefix, into={"rates": [0, 0, 0]}, select="rates/0") == {"rates": [1, 0, 0]}


class Holder:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return copy.deepcopy(self.state)

    def load_state_dict(self, state):
        self.state = state


def test_an_objects_lists_and_dicts_take_all_that_was_saved(memory_url):
    grown = Holder(replay=[A, B, C], counts={"cat": 2, "dog": 3})
    young = Holder(replay=[np.zeros_like(A)], counts={"cat": 0})
    tq.load(tq.save(f"{memory_url}/ckpt", [grown]), into=[young])
    assert_same(young.state, grown.state)


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.UserDict])
def test_a_mapping_that_is_held_twice_takes_two_values(memory_url, kind):
    prefix = tq.save(f"{memory_url}/ckpt", {"params": {"w": 1.0}, "average": {"w": 2.0}})
    both = kind(w=0.0)
    loaded = tq.load(prefix, into={"params": both, "average": both})
    assert (loaded["params"]["w"], loaded["average"]["w"]) == (1.0, 2.0)


def test_an_object_that_is_held_twice_takes_one_value(memory_url):
    prefix = tq.save(f"{memory_url}/ckpt", {name: Holder(n=len(name)) for name in ("a", "b", "cc")})
    both = Holder(n=0)
    with pytest.raises(Invalid, match="shares memory with 'a'"):
        tq.load(prefix, into={"a": both, "cc": both})
    assert both.state == {"n": 0}
    assert tq.load(prefix, into={"a": both, "b": both})["b"].state == {"n": 1}


def test_a_value_that_an_enum_has_lost_changes_nothing(memory_url):
    prefix = tq.save(f"{memory_url}/ckpt", {"w": B, "phase": 3})
    into = {"w": np.zeros(3), "phase": enum.IntEnum("Phase", "WARM STEADY").WARM}
    with pytest.raises(Invalid, match="'phase': a Phase here, but 3 was saved"):
        tq.load(prefix, into=into)
    assert not into["w"].any()


def test_longer_text_is_not_cut_short(memory_url):
    prefix = tq.save(f"{memory_url}/ckpt", [np.array(["longer"])])
    assert tq.load(prefix, into=[np.array(["a"])])[0].tolist() == ["longer"]


@pytest.mark.parametrize(
    "saved", [A, np.array(["longer", "é"]), np.array(["é"], object), np.array([b"\0"], object)]
)
def test_a_read_only_array_is_replaced(saved, memory_url):
    old = np.broadcast_to(saved.flat[-1:].reshape(()), saved.shape)
    tree = {"x": old}
    tq.load(tq.save(f"{memory_url}/ckpt", {"x": saved}), into=tree)
    assert_same(tree["x"], saved)
    assert tree["x"].flags.writeable


def test_many_strings_are_filled_in_place(memory_url):
    saved = np.array([b"%d\0" % n * (n % 40) for n in range(21_000)], object).reshape(3, 70, 100)
    saved[1, 2, 3] = bytes(3 << 20)
    prefix, into = tq.save(f"{memory_url}/ckpt", [saved]), np.empty((100, 70, 3), object).T
    assert tq.load(prefix, into=[into])[0] is into
    assert into.tolist() == saved.tolist()
    with tq.open(prefix) as reader:
        assert reader.read("0", np.s_[1:, 5:60]).tolist() == saved[1:, 5:60].tolist()


VIEWS = {
    "transposed": lambda x: (x, x.T),
    "reversed": lambda x: (x, x[::-1, ::-1]),
    "flat": lambda x: (x, x.reshape(-1)),
    "one row in common": lambda x: (x[:3], x[2:]),
    "row and column": lambda x: (x[1], x[:, 2]),
    "element": lambda x: (x[::2], x[2, 1, ...]),
}


@pytest.mark.parametrize("views", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("dtype", ["u1", "f4", "c16", "U3", "O"])
def test_views_are_loaded_only_if_they_agree_where_they_overlap(views, dtype, memory_url):
    def counting(start):
        numbers = np.arange(start, start + 16).reshape(4, 4)
        return (numbers.astype("S") if dtype == "O" else numbers).astype(dtype)

    memory, values, others = counting(100), counting(0), counting(50)
    differing = tq.save(f"{memory_url}/a", [views(values)[0], views(others)[1]])
    with pytest.raises(Invalid, match=r"'[01]': it shares memory with '[01]'"):
        tq.load(differing, into=views(memory))
    assert_same(memory, counting(100))
    tq.load(tq.save(f"{memory_url}/b", views(values)), into=views(memory))
    assert [x.tolist() for x in views(memory)] == [x.tolist() for x in views(values)]


def test_views_that_only_interleave_take_any_values(memory_url):
    memory = np.zeros((2, 6))
    tq.load(tq.save(f"{memory_url}/ckpt", [A, -A]), into=[memory[:, ::2], memory[:, 1::2]])
    assert_same(memory, np.stack([A, -A], -1).reshape(2, 6))


def test_views_of_other_types_agree_by_their_bytes(memory_url):
    values, memory = np.array([np.nan, 1], np.float32), np.zeros(2, np.float32)
    into = [memory, memory.view(np.uint8)[1:]]
    with pytest.raises(Invalid, match="shares memory"):
        tq.load(tq.save(f"{memory_url}/a", [values, np.zeros(7, np.uint8)]), into=into)
    tq.load(tq.save(f"{memory_url}/b", [values, values.view(np.uint8)[1:]]), into=into)
    assert memory.tobytes() == values.tobytes()


def test_every_mismatch_is_listed_and_nothing_changes(prefix):
    into = blank()
    into["model"] |= {"fc.weight": np.zeros((3, 2)), "fc.bais": np.zeros(3)}
    into["model"]["heads"][0] = 0.0
    into |= {"x[0]": np.zeros(4, np.int64), "epoch": 1}
    before = copy.deepcopy(into)
    with pytest.raises(Invalid) as error:
        tq.load(prefix, into=into)
    assert_same(into, before)
    for line in (
        "'model/fc.weight': shape (3, 2) here, but (2, 3) was saved",
        "'model/fc.bais': not in the checkpoint. Did you mean 'model/fc.bias'?",
        "'model/heads/0': a Python float here, but a tensor of shape (3,) was saved",
        "'x[0]': int64 here, but int32 was saved",
        "'epoch': not in the checkpoint",
    ):
        assert line in str(error.value)


def test_a_new_head(prefix):
    into = blank()
    into["model"]["heads"] = [np.ones(9)]
    tq.load(prefix, into=into, rename={"model/heads": None}, allow_missing="model/heads")
    assert_same(into["model"], {"fc.weight": A, "fc.bias": B, "heads": [np.ones(9)]})


def test_cast(tmp_path):
    saved = np.random.default_rng(0).random((900, 1000), np.float32)
    into = [np.zeros(saved.shape, ml_dtypes.bfloat16), np.zeros(3, np.float32)]
    tq.load(tq.save(tmp_path / "ckpt", [saved, B]), into=into, cast=True)
    assert_same(into, [saved.astype(ml_dtypes.bfloat16), B.astype(np.float32)])


@pytest.mark.parametrize("form", ["bundle", "sliced", "npz"])
@pytest.mark.parametrize("rows", [slice(None), slice(1, None)], ids=["owner", "views"])
def test_one_array_takes_two_values_only_if_they_are_equal(tmp_path, form, rows):
    values = np.arange(3000.0)
    saved = {"a": values, "equal": values.copy(), "other": np.where(values == 2999, 0, values)}
    if form == "npz":
        np.savez(prefix := tmp_path / "flat.npz", **saved)
    else:
        sharding = tq.MaxShardSizePolicy(17_000) if form == "sliced" else None
        prefix = tq.save(tmp_path / "ckpt", saved, sharding=sharding)
    memory = np.zeros(3000 + (rows.start or 0))
    first = memory[rows] if rows.start else memory
    with pytest.raises(Invalid, match="shares memory"):
        tq.load(prefix, into={"a": first, "other": memory[rows]})
    assert not memory.any()
    tq.load(prefix, into={"a": first, "equal": memory[rows]})
    assert_same(first, values)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"select": ["step", "modle"]}, "select: nothing .* matches 'modle'"),
        ({"rename": {"absent": "x"}}, "rename: nothing .* matches 'absent'"),
        ({"rename": {"step": "x", "x[0]": "x"}}, "both .* become 'x'"),
        ({"into": {"step": 0}, "allow_missing": "absent"}, "allow_missing: nothing"),
        ({"into": {"step": 0}, "select": "model"}, "select matches nothing in the tree"),
        ({"into": {"new": B.copy(), "newer": 1}, "allow_missing": "new"}, "'newer': not in"),
        ({"into": {"step": np.zeros(())}}, "an array here, but a Python int"),
        ({"into": {"x[0]": np.zeros(4, object)}, "cast": True}, "string here, but int32"),
        ({"select": "step/*/*"}, "select: nothing"),
        ({"select": "x*/*"}, "select: nothing"),
        ({"cast": True}, "need a tree"),
        ({"select": 3}, "expected a name"),
        ({"rename": {"step": 3}}, "rename: a new name must be"),
        ({"rename": lambda name: True}, "rename: a new name must be"),
        ({"into": {"step": object()}, "allow_missing": "step"}, "'step': a object is not"),
    ],
    ids=range(15),
)
def test_mistakes_are_named(prefix, options, message):
    with pytest.raises(Invalid, match=message):
        tq.load(prefix, **options)


@pytest.mark.parametrize("is_saved", [True, False])
@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize(
    ("make", "pattern"),
    [
        (lambda: [1, 2], "new"),
        (lambda: [1, 2], "new/1"),
        (list, "new"),
        (dict, "new"),
        (Holder, "new"),
        (lambda: tq.Slots({"m": B.copy()}), "new/m"),
        (lambda: tq.PerRank({"seed": 1}), "new"),
    ],
    ids=range(7),
)
def test_allow_missing_takes_a_name_whatever_was_saved(memory_url, make, pattern, is_saved, skip):
    saved = {"step": 7, "m": tq.Slots(B)} | ({"new": make()} if is_saved else {})
    prefix, into = tq.save(f"{memory_url}/ckpt", saved), {"step": 0, "new": make()}
    patterns = [pattern, "new/*"] if "/" in pattern else pattern
    assert tq.load(prefix, into, allow_missing=patterns, skip_slot_variables=skip)["step"] == 7


def test_a_pattern_reaches_inside_per_rank_state(memory_url):
    prefix = tq.save(f"{memory_url}/ckpt", {"own": tq.PerRank({"seed": 1})})
    into = {"own": tq.PerRank({"seed": 0, "new": 5})}
    with pytest.raises(Invalid, match="'own/0/new': not in the checkpoint"):
        tq.load(prefix, into, select="own")
    assert tq.load(prefix, into, allow_missing="own")["own"].tree == {"seed": 1, "new": 5}


@pytest.mark.parametrize("empty", [list, tuple, dict])
@pytest.mark.parametrize("saved", [B, 3, {"a": B}, [B]], ids=range(4))
def test_an_empty_container_takes_whatever_was_saved(memory_url, empty, saved):
    loaded = tq.load(tq.save(f"{memory_url}/ckpt", {"history": saved}), {"history": empty()})
    expected = tuple(saved) if (empty, type(saved)) == (tuple, list) else saved
    assert_same(loaded, {"history": expected})


@pytest.mark.parametrize("member", [[1], {"a": 1}, (B,)], ids=range(3))
def test_what_a_set_cannot_hold_changes_nothing(memory_url, member):
    into = {"w": np.zeros(3), "seen": {1}}
    with pytest.raises(Invalid, match="'seen': a set here"):
        tq.load(tq.save(f"{memory_url}/ckpt", {"w": B, "seen": [member]}), into)
    assert_same(into, {"w": np.zeros(3), "seen": {1}})


def test_a_string_gives_way_to_a_saved_number(memory_url):
    assert tq.load(tq.save(f"{memory_url}/ckpt", [np.int32(3)]), ["auto"]) == [3]
