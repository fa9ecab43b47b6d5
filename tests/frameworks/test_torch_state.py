import copy
import os
import random

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import tensorquay as tq
from support.intercepted import Recorder, intercept
from tensorquay.frameworks.torch import tensors

DTYPES = [
    *(torch.bool, torch.uint8, torch.uint16, torch.int8, torch.int64, torch.complex64),
    *(torch.float16, torch.bfloat16, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2),
]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def prefix(memory_url):
    return f"{memory_url}/ckpt"


@pytest.fixture(params=["cpu", "cpu, streamed", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    """The second takes the path of accelerators, without their streams and pinned memory."""
    if request.param == "cpu, streamed":
        monkeypatch.setattr(tensors, "_is_direct", lambda _: False)
    return request.param.partition(",")[0]


def bits(tensor):
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def network(seed, width=6):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 1))


def train(model, optimizer, steps, schedule=None):
    for step in steps:
        inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))

        def closure(inputs=inputs):
            optimizer.zero_grad()
            loss = model(inputs.to(next(model.parameters()))).square().mean()
            loss.backward()
            return loss

        loss = optimizer.step(closure)
        if isinstance(schedule, lr_scheduler.ReduceLROnPlateau):
            schedule.step(loss.item())
        elif schedule:
            schedule.step()
    return [bits(tensor) for tensor in model.state_dict().values()]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_and_layout(dtype, device, prefix):
    whole = (torch.rand(5, 6) * 9).to(dtype).to(device)
    tree = {"whole": whole, "turned": whole.T, "part": whole[1:, ::2], "one": whole[2, 3]}
    tree |= {"none": whole[:0], "repeated": whole[:1].expand(3, 6)}
    tq.save(prefix, tree)
    arrays = tq.load(prefix)
    into = {name: torch.zeros(x.shape[::-1]).to(dtype).to(device).t() for name, x in tree.items()}
    loaded = tq.load(prefix, dict(into))
    for name, tensor in tree.items():
        assert str(arrays[name].dtype) == str(dtype).removeprefix("torch.")
        assert arrays[name].tobytes() == bits(tensor) == bits(into[name])
        assert loaded[name] is into[name]


@pytest.mark.parametrize("sharding", [None, tq.MaxShardSizePolicy(3_000_001)])
def test_large_tensors_cross_buffers_parts_and_slices(device, sharding, prefix):
    large = torch.randn(1201, 1501, device=device)
    tq.save(prefix, {"plain": large, "turned": large.T}, sharding=sharding)
    into = {"plain": torch.zeros_like(large.T.contiguous()).T, "turned": large.T.double() * 0}
    tq.load(prefix, into, cast=True)
    assert torch.equal(into["plain"], large)
    assert torch.equal(into["turned"], large.T.double())


def test_a_background_save_holds_the_values_of_its_moment(device, prefix):
    tensor = torch.full((700, 1000), 2.0, device=device)
    future = tq.save_async(prefix, {"x": tensor})
    tensor.zero_()
    future.result()
    assert (tq.load(prefix)["x"] == 2).all()


@needs_gpu
def test_copies_wait_for_work_on_the_callers_stream(prefix):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(4096, 4096, device="cuda")
        for _ in range(500):
            tensor += 1
        tq.save(prefix, {"x": tensor})
        for _ in range(500):
            tensor += 1
        tq.load(prefix, {"x": tensor})
        assert bool((tensor == 500).all())


def test_lazily_conjugated_tensors_and_inference_tensors(device, prefix):
    value = torch.randn(3, dtype=torch.complex64, device=device)
    tq.save(prefix, [value.conj(), value.conj().imag])
    with torch.inference_mode():
        into = [torch.zeros_like(value), torch.zeros(3, device=device)]
    tq.load(prefix, into)
    assert torch.equal(into[0], value.conj().resolve_conj())
    assert torch.equal(into[1], -value.imag)


def test_a_save_leaves_tensors_resizable_and_a_load_is_seen_by_autograd(prefix):
    weight = torch.ones(3, requires_grad=True)
    tq.save(prefix, [weight, (buffer := torch.ones(2))])
    buffer.resize_(1000)
    loss = (weight * weight).sum()
    tq.load(prefix, [weight])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_tied_weights_are_stored_and_fetched_once(device, tmp_path):
    def tied():
        model = nn.ModuleDict({"embed": nn.Embedding(500, 100), "head": nn.Linear(100, 500, False)})
        model.head.weight = model.embed.weight
        return model.to(device)

    model, again, calls = tied(), tied(), Recorder()
    prefix = tq.save(tmp_path / "ckpt", model)
    assert os.path.getsize(f"{prefix}.data-00000-of-00001") < 201_000
    tq.load(intercept(prefix, calls), again)
    assert sum(calls.shard_reads()) == 200_000
    assert again.head.weight is again.embed.weight
    assert torch.equal(again.head.weight, model.head.weight)
    assert tq.load(prefix).keys() == {"embed.weight", "head.weight"}


class CountingSGD(torch.optim.SGD):
    """Keeps state that belongs to no parameter, as MADGRAD does."""

    def step(self, closure):
        self.state["k"] = self.state.get("k", torch.tensor([0])) + 1
        self.state["n"] = self.state.get("n", 0) + 1
        self.param_groups[0]["lr"] = 0.1 / (self.state["k"].item() + self.state["n"])
        return super().step(closure)


OPTIMIZERS = {
    **{
        name: getattr(torch.optim, name)
        for name in "Adam AdamW NAdam RAdam Adamax Adagrad Adadelta Adafactor ASGD Rprop".split(" ")  # noqa: SIM905
    },
    "SGD": lambda p: torch.optim.SGD(p, 0.01),
    "momentum": lambda p: torch.optim.SGD(p, 0.01, momentum=0.9),
    "RMSprop": lambda p: torch.optim.RMSprop(p, centered=True, momentum=0.5),
    "fused": lambda p: torch.optim.AdamW(p, amsgrad=True, fused=True),
    "tensor rate": lambda p: torch.optim.Adam(p, torch.tensor(0.01)),
    "common state": CountingSGD,
    "LBFGS": lambda p: torch.optim.LBFGS(p, 0.1, max_iter=2),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("steps_taken", [0, 1])
def test_training_resumes_in_a_new_optimizer_or_a_used_one(name, steps_taken, prefix):
    model, other = network(0), network(1)
    optimizer, new = (OPTIMIZERS[name](each.parameters()) for each in (model, other))
    train(model, optimizer, range(3))
    train(other, new, range(steps_taken))
    tq.save(prefix, {"optimizer": optimizer, "model": model})
    tq.load(prefix, {"optimizer": new, "model": other})
    assert train(other, new, range(3, 6)) == train(model, optimizer, range(3, 6))


SCHEDULES = {
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=10),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2),
    "milestones": lambda o: lr_scheduler.MultiStepLR(o, [2, 5]),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.9**step),
    "numpy at first": lambda o: lr_scheduler.LambdaLR(o, lambda at: 0.5 if at else np.cos(at)),
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, "max", patience=1),
    "sequence": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 5)], [2]
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedules_resume(name, prefix):
    def run(seed):
        model = network(seed)
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
        return model, optimizer, SCHEDULES[name](optimizer)

    first, second = run(0), run(1)
    train(*first[:2], range(3), first[2])
    tq.load(tq.save(prefix, first), second)
    assert train(*second[:2], range(3, 8), second[2]) == train(*first[:2], range(3, 8), first[2])


@pytest.fixture
def trained(prefix):
    model = network(0)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    train(model, optimizer, range(2))
    tq.save(prefix, {"model": model, "optimizer": optimizer})
    return model, optimizer


def test_state_follows_names_when_parameters_come_in_another_order(trained, prefix):
    assert tq.load(prefix)["optimizer"]["state"]["2.bias"].keys() == {
        "step",
        "exp_avg",
        "exp_avg_sq",
    }
    other = network(1)
    new = torch.optim.Adam(list(other.parameters())[::-1])
    tq.load(prefix, {"model": other, "optimizer": new})
    assert train(other, new, range(2)) == train(*trained, range(2))


def test_without_the_model_state_goes_by_position(trained, prefix):
    other = copy.deepcopy(trained[0])
    tq.load(prefix, {"optimizer": (new := torch.optim.Adam(other.parameters()))})
    assert tq.load(tq.save(f"{prefix}2", new))["state"].keys() == set(range(6))
    assert train(other, new, range(2)) == train(*trained, range(2))


def test_state_dicts_work_in_place_of_their_objects(trained, prefix):
    tq.save(prefix, [each.state_dict() for each in trained])
    new = torch.optim.Adam((other := network(1)).parameters())
    new.load_state_dict(tq.load(prefix, [other.state_dict(), new.state_dict()])[1])
    assert train(other, new, range(2)) == train(*trained, range(2))


def test_two_models_under_one_optimizer_are_told_apart(prefix):
    models = {"a": network(0), "b": network(1)}
    optimizer = torch.optim.Adam([{"params": model.parameters()} for model in models.values()])
    tq.save(prefix, models | {"optimizer": optimizer})
    assert tq.load(prefix)["optimizer"]["param_groups"][1]["params"][0] == "b/0.weight"


def test_a_rollback_to_before_the_first_step_clears_the_state(trained, prefix):
    model, optimizer = trained
    tq.save(prefix, [model, torch.optim.Adam(model.parameters())])
    tq.load(prefix, [model, optimizer])
    assert not optimizer.state


def test_other_parameters_are_refused_before_anything_changes(trained, prefix):
    other = network(1)
    before, new = copy.deepcopy(other), torch.optim.Adam(other[0].parameters())
    with pytest.raises(
        ValueError, match=r"'optimizer': its groups have \[2\] parameters, but \[6\]"
    ):
        tq.load(prefix, {"model": other, "optimizer": new})
    assert torch.equal(other[0].weight, before[0].weight)
    assert not new.state


def test_selecting_the_model_leaves_the_optimizer_alone(trained, prefix):
    new = torch.optim.Adam((other := network(1)).parameters())
    tq.load(prefix, {"model": other, "optimizer": new}, select="model")
    assert torch.equal(other[0].weight, trained[0][0].weight)
    assert (new.state, new.param_groups[0]["lr"]) == ({}, 0.001)


def test_slots_keep_their_own_type_unless_they_are_cast(trained, prefix):
    tq.save(prefix, {"optimizer": trained[1]})
    for cast, expected in (False, torch.float32), (True, torch.bfloat16):
        new = torch.optim.Adam(network(1).bfloat16().parameters())
        tq.load(prefix, {"optimizer": new}, cast=cast)
        assert {state["exp_avg"].dtype for state in new.state.values()} == {expected}


def test_skipped_slots_leave_an_optimizer_that_starts_afresh(trained, prefix):
    lean = tq.save(
        f"{prefix}2",
        dict(zip(("model", "optimizer"), trained, strict=True)),
        skip_slot_variables=True,
    )
    assert tq.load(lean)["optimizer"].keys() == {"param_groups"}
    expected = copy.deepcopy(trained[0])
    expected = train(expected, torch.optim.Adam(expected.parameters(), 0.02), range(2))
    for source in prefix, lean:
        new = torch.optim.Adam((other := network(1)).parameters())
        tq.load(source, {"model": other, "optimizer": new}, skip_slot_variables=True)
        assert train(other, new, range(2)) == expected
    with pytest.raises(ValueError, match=r"'optimizer/state': not in.*skip_slot_variables=True"):
        tq.load(lean, {"model": other, "optimizer": new})


def test_averaged_weights_are_not_slots(prefix):
    optimizer = torch.optim.ASGD((model := network(0)).parameters())
    averaged = torch.optim.swa_utils.AveragedModel(model)
    train(model, optimizer, range(2))
    saved = tq.load(tq.save(prefix, [model, optimizer, averaged], skip_slot_variables=True))
    assert saved[1]["averages"]["0.weight"].tobytes() == bits(
        optimizer.state[model[0].weight]["ax"]
    )
    assert saved[2].keys() == averaged.state_dict().keys()


def test_wrappers_do_not_change_names(prefix):
    model, other = network(0), network(1)
    model[0] = torch.compile(model[0], backend="eager")
    tq.save(prefix, nn.DataParallel(model))
    tq.load(prefix, torch.compile(other, backend="eager"))
    assert torch.equal(other[0].weight, model[0].weight)
    assert tq.load(prefix).keys() == network(0).state_dict().keys()


def test_inner_wrappers_do_not_change_names_and_lookalikes_keep_theirs(prefix):
    def pair(seed, wrap):
        return nn.ModuleDict({"module": wrap(network(seed)), "my_orig_mod": network(seed + 1)})

    model, plain, wrapped = pair(0, nn.DataParallel), pair(2, lambda x: x), pair(4, nn.DataParallel)
    assert tq.load(tq.save(prefix, model)).keys() == plain.state_dict().keys()
    tq.load(prefix, plain), tq.load(prefix, wrapped)
    for other in plain, wrapped:
        assert list(map(bits, other.parameters())) == list(map(bits, model.parameters()))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module(prefix):
    other = tq.load(tq.save(prefix, torch.jit.script(network(0))), torch.jit.script(network(1)))
    assert list(map(bits, other.parameters())) == list(map(bits, network(0).parameters()))


def test_buffers_and_extra_state_that_appear_during_training(prefix):
    class Late(nn.Module):
        def __init__(self, mean, **counts):
            super().__init__()
            self.register_buffer("mean", mean)
            self.norm, self.counts = (
                nn.BatchNorm1d(2, track_running_stats=bool(counts["a"])),
                counts,
            )

        def get_extra_state(self):
            return self.counts

        def set_extra_state(self, state):
            self.counts = state

    loaded = tq.load(tq.save(prefix, Late(torch.ones(2), a=1, b=2)), Late(None, a=0))
    assert (loaded.mean.tolist(), loaded.counts) == ([1, 1], {"a": 1, "b": 2})
    assert loaded.norm.running_mean is None


def test_an_optimizers_state_dict_has_slots(trained, prefix):
    tree = {"optimizer": trained[1].state_dict()}
    lean = tq.save(f"{prefix}2", tree, skip_slot_variables=True)
    assert tq.load(lean)["optimizer"].keys() == {"param_groups"}
    assert tq.load(tq.save(prefix, tree), skip_slot_variables=True) == tq.load(lean)
    new = {"optimizer": torch.optim.Adam(network(1).parameters()).state_dict()}
    with pytest.raises(ValueError, match=r"'optimizer/state': not in.*skip_slot_variables=True"):
        tq.load(lean, new)
    assert tq.load(lean, new, skip_slot_variables=True)["optimizer"]["state"] == {}


def test_types_devices_and_a_number_that_became_a_tensor(prefix):
    tq.save(prefix, {"type": torch.bfloat16, "on": torch.device("cuda:1"), "x": torch.tensor(0.1)})
    loaded = tq.load(prefix, {"type": torch.float32, "on": torch.device("cpu"), "x": 0.0})
    assert (loaded["type"], loaded["on"].type) == (torch.bfloat16, "cpu")
    assert bits(loaded["x"]) == bits(torch.tensor(0.1))


def test_tensors_without_an_address_are_not_taken_for_one(python):
    program = """
        import torch, torch._lazy.ts_backend, tensorquay as tq
        torch._lazy.ts_backend.init()
        tree = [torch.full((200, 200), value).to("lazy") for value in (1.0, 2.0)]
        print(*(array.mean() for array in tq.load(tq.save("memory://b/c", tree))))
    """
    assert python(program).stdout.split() == ["1.0", "2.0"]


def test_extra_state_scalers_and_generators(prefix):
    class Counting(nn.Module):
        seen = 0

        def get_extra_state(self):
            return {"seen": self.seen}

        def set_extra_state(self, state):
            self.seen = state["seen"]

    def state(seed):
        rngs = random.Random(seed), np.random.default_rng(seed), np.random.RandomState(seed)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**seed)
        return [Counting(), scaler, torch.Generator().manual_seed(seed), *rngs]

    def observed(module, scaler, generator, *rngs):
        drawn = [torch.rand((), generator=generator).item(), *(rng.random() for rng in rngs)]
        return module.seen, scaler.get_scale(), drawn

    first = state(1)
    first[0].seen = 7
    second = tq.load(tq.save(prefix, first), state(2))
    assert observed(*second) == observed(*first)


def test_numpy_arrays_load_into_tensors(prefix):
    tq.save(prefix, {"weight": np.full((2, 3), 1.5, ml_dtypes.bfloat16)})
    assert tq.load(prefix, nn.Linear(3, 2, False).bfloat16()).weight.eq(1.5).all()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.empty(2, device="meta"), "meta device"),
        (lambda: nn.LazyLinear(2), "lazy"),
        (lambda: torch.empty(2, dtype=torch.float8_e8m0fnu), "no type for torch.float8_e8m0fnu"),
        (lambda: torch.utils.data.DataLoader([1]), "DataLoader is not"),
    ],
)
def test_what_cannot_be_stored_is_refused_by_its_path_before_writing(make, cause, tmp_path):
    with pytest.raises(ValueError, match=f"cannot save 'a/1.*{cause}"):
        tq.save(tmp_path / "ckpt", {"a": [torch.ones(1), make()]})
    assert not os.listdir(tmp_path)


def test_no_framework_is_imported_until_its_objects_appear(python):
    program = """
        import collections, sys, numpy, tensorquay as tq
        tree = collections.OrderedDict(a=tq.Slots(numpy.ones(2)), b=tq.PerRank(1))
        tq.load(tq.save("memory://b/c", tree), tree)
        print(*{"torch", "jax", "tensorflow", "keras", "tensorquay_core.ops"} & {*sys.modules})
    """
    result = python(program)
    assert (result.returncode, result.stdout.strip()) == (0, "")


@pytest.mark.parametrize("view", [torch.t, lambda x: x[1:], lambda x: x.numpy()[:, 0]])
def test_views_of_a_tensor_must_agree(view, prefix):
    values, memory = torch.arange(6.0).reshape(2, 3), torch.zeros(2, 3)
    with pytest.raises(ValueError, match="shares memory"):
        tq.load(tq.save(prefix, [values, view(values + 1)]), [memory, view(memory)])
    assert not memory.any()
    tq.load(tq.save(prefix, [values, view(values)]), [memory, view(memory)])
    assert torch.equal(memory, values)


def test_an_expanded_tensor_takes_only_rows_that_are_alike(prefix):
    expanded = torch.zeros(3).expand(2, 3)
    with pytest.raises(ValueError, match="shares memory"):
        tq.load(tq.save(prefix, [torch.arange(6.0).reshape(2, 3)]), [expanded])
    assert tq.load(tq.save(prefix, [torch.ones(2, 3)]), [expanded])[0].all()


@pytest.mark.parametrize("view", [torch.conj, lambda x: x.conj().imag, lambda x: x[1:].conj()])
def test_lazily_conjugated_views_must_agree(view, prefix):
    values, memory = torch.tensor([1 + 2j, 3, -4j]), torch.zeros(3, dtype=torch.complex64)
    with pytest.raises(ValueError, match="shares memory"):
        tq.load(tq.save(prefix, [values, view(values.conj())]), [memory, view(memory)])
    assert not memory.any()
    tq.load(tq.save(prefix, [values, view(values)]), [memory, view(memory)])
    assert torch.equal(memory, values)
