import datetime
import itertools
import math
import shutil
import threading
import time

import numpy as np
import pytest
from run_helpers import files_in, flip_a_byte, state, step_of

import tensorquay as tq
from tensorquay_fs import Ability, errors


def run(directory, steps, **options):
    with tq.CheckpointManager(directory, **options) as manager:
        for step in steps:
            manager.save(step, state(step))
    return manager


def steps_on(directory):
    """The steps that have files, after checking that nothing else is there."""
    names = set(files_in(directory)) - {"checkpoint"}
    steps = sorted({int(name.partition(".")[0].rpartition("-")[2]) for name in names})
    assert len(names) == 2 * len(steps), names
    return steps


def tensorflow_run(tf, directory, steps, **options):
    checkpoint = tf.train.Checkpoint(w=tf.Variable(0.0))
    manager = tf.train.CheckpointManager(checkpoint, str(directory), **options)
    for step in steps:
        checkpoint.w.assign(step)
        manager.save(step)
    return manager


def test_a_run_is_saved_pruned_and_resumed(store_url):
    with tq.CheckpointManager(f"{store_url}/run/", save_every=10) as manager:
        saved = [step for step in range(1, 56) if manager.save(step, state(step))]
        assert manager.save(55, state(55), force=True)
    assert saved == [10, 20, 30, 40, 50]
    assert steps_on(f"{store_url}/run") == [40, 50, 55]
    with tq.CheckpointManager(f"{store_url}/run") as manager:
        assert (manager.steps, manager.latest_step, manager.best_step) == ([40, 50, 55], 55, None)
        assert step_of(manager.restore(into=state(0))) == 55
        assert manager.restore(np.int64(40), select=iter(["step"])) == {"step": 40}
        assert step_of(tq.load(manager.prefix(50))) == 50
    assert step_of(tq.load(f"{store_url}/run")) == 55


def test_an_empty_directory(tmp_path):
    with tq.CheckpointManager(tmp_path / "none") as manager:
        assert (manager.steps, manager.latest_step) == ([], None)
        assert list(manager.follow(timeout=0)) == []
        with pytest.raises(errors.NotFoundError, match="no steps yet"):
            manager.restore(into=state(0))
    assert not list(tmp_path.iterdir())


def test_an_unreachable_store_is_not_an_empty_one(store, no_retries):
    def refuse(*_):
        raise errors.UnavailableError("down")

    reader = tq.CheckpointManager(run("run://b", [1]).directory, read_only=True)
    with store.intercepting(refuse):
        with pytest.raises(errors.UnavailableError):
            tq.CheckpointManager("run://b")
        with pytest.raises(errors.UnavailableError):
            _ = reader.latest_step


def test_a_store_with_no_optional_abilities(store):
    store.abilities = Ability.NONE
    assert run("run://b", range(5)).steps == steps_on("run://b") == [2, 3, 4]


class TestRetention:
    def test_milestones_outlive_the_option(self, memory_url):
        assert run(memory_url, range(1, 9), max_to_keep=2, keep_every=4).steps == [4, 7, 8]
        assert run(memory_url, [9, 10], max_to_keep=1).steps == steps_on(memory_url) == [4, 8, 10]

    def test_none_keeps_all(self, memory_url):
        assert run(memory_url, range(8), max_to_keep=None).steps == list(range(8))
        assert run(memory_url, [8], max_to_keep=1).steps == steps_on(memory_url) == [8]

    def test_by_age(self, memory_url, monkeypatch):
        options = {"max_to_keep": 1, "keep_for": datetime.timedelta(hours=1)}
        start = time.time()
        for step, minutes in enumerate([0, 30, 50, 100]):
            monkeypatch.setattr(time, "time", lambda minutes=minutes: start + 60 * minutes)
            manager = run(memory_url, [step], **options)
        assert manager.steps == [2, 3]

    @pytest.mark.parametrize(
        ("best", "steps", "best_step"),
        [(("loss", "min"), [2, 6], 2), (("loss", "MAX", 2), [0, 4, 6], 0)],
    )
    def test_the_best_is_kept_across_restarts(self, memory_url, best, steps, best_step):
        for step, loss in enumerate([9.0, math.nan, np.float32(1), 1.0, 5.0, None, 3.0]):
            with tq.CheckpointManager(memory_url, 1, best=best) as manager:
                manager.save(step, state(step), None if loss is None else {"loss": loss})
        reader = tq.CheckpointManager(memory_url, best=best, read_only=True)
        assert (reader.steps, reader.best_step) == (steps, best_step)
        assert reader.metrics() == {"loss": 3.0}

    def test_a_clock_that_goes_back_changes_nothing(self, memory_url, monkeypatch):
        run(memory_url, [1, 2])
        monkeypatch.setattr(time, "time", lambda: 1000.0)
        manager = run(memory_url, [3, 4])
        assert (manager.steps, manager.latest_step) == ([2, 3, 4], 4)

    def test_no_step_goes_before_its_successor_is_listed(self, store):
        run("run://b", [1], max_to_keep=1)
        seen = []

        def before(kind, *details):
            if kind == "delete" and "ckpt-1." in details[0]:
                seen.append((details[0][8:13], step_of(tq.load("run://b"))))

        with store.intercepting(before):
            run("run://b", [2], max_to_keep=1)
        assert seen == [(".inde", 2), (".data", 2)]

    def test_other_files_are_left_alone(self, tmp_path):
        others = ["ckpt-1.meta", "ckpt-1.5.index", "ckpt-7.data-00000-of-00001", "notes.saving"]
        for name in others:
            (tmp_path / name).write_text("mine")
        tq.save(tmp_path / "export-1", state(1))
        tq.save(tmp_path / "ckpt-100", state(100))
        before = set(files_in(tmp_path))
        manager = run(tmp_path, [1, 2, 3], max_to_keep=1)
        assert (manager.steps, manager.latest_step) == ([3, 100], 3)
        assert before < set(files_in(tmp_path))

    def test_a_store_that_refuses_deletes_fails_no_save(self, store):
        with store.failing("delete"):
            assert run("run://b", range(3), max_to_keep=1).steps == [2]
        assert tq.CheckpointManager("run://b", read_only=True).steps == [2]
        run("run://b", [])
        assert [name for name in files_in("run://b") if ".index" in name] == ["ckpt-2.index"]


def test_saving_again_after_a_rollback(tf, tmp_path):
    run(tmp_path, [10, 20, 30])
    with tq.CheckpointManager(tmp_path) as manager:
        manager.save(20, state(21))
        assert step_of(manager.restore()) == 21
        assert (manager.steps, manager.latest_step) == ([10, 20, 30], 20)
    assert tf.train.latest_checkpoint(str(tmp_path)) == str(tmp_path / "ckpt-20")
    assert run(tmp_path, [22, 24]).steps == steps_on(tmp_path) == [20, 22, 24]


def test_a_save_waits_for_the_one_in_flight(store):
    tree = state(1)
    with tq.CheckpointManager("run://b", save_every=5) as manager:
        with store.held():
            manager.save(5, tree)
            tree["w"][:] = 0
            assert not manager.save(6, tree)
            second = threading.Thread(target=manager.save, args=(10, state(2)))
            second.start()
            second.join(0.1)
            assert second.is_alive()
            assert manager.steps == []
        second.join()
        assert [step_of(manager.restore(step)) for step in (5, 10)] == [1, 2]


@pytest.mark.parametrize("call", ["save", "wait", "close", "skipped save"])
def test_a_failed_save_is_raised_unlisted_and_prunes_nothing(store, call):
    run("run://b", [2])
    manager = tq.CheckpointManager("run://b", 1, save_every=2)
    with store.failing("write", least_size=10_000):
        manager.save(4, state(4))
        with pytest.raises(errors.ResourceExhaustedError, match="full"):
            while call == "skipped save":
                manager.save(5, None)
                time.sleep(0.001)
            manager.save(6, state(6)) if call == "save" else getattr(manager, call)()
    manager.close()
    assert manager.steps == steps_on("run://b") == [2]


def test_a_step_that_could_not_be_listed_prunes_nothing(store):
    def refuse_the_list(kind, *details):
        if kind == "write" and details[0].to_bytes().startswith(b"model_checkpoint_path"):
            raise errors.PermissionDeniedError("not yours")

    run("run://b", [1])
    with store.intercepting(refuse_the_list), tq.CheckpointManager("run://b", 1) as manager:
        manager.save(2, state(2))
        with pytest.raises(errors.PermissionDeniedError, match="checkpoint"):
            manager.wait()
        assert (manager.steps, step_of(manager.restore())) == ([1], 1)


class TestDamage:
    @pytest.mark.parametrize("harm", ["flip", "shard", "index"])
    def test_the_error_names_the_step_and_the_newest_good_one(self, tmp_path, harm):
        run(tmp_path, [1, 2, 3])
        flip_a_byte(tmp_path / "ckpt-2.data-00000-of-00001")
        shard, index = sorted(tmp_path.glob("ckpt-3.*"))
        flip_a_byte(shard) if harm == "flip" else {"shard": shard, "index": index}[harm].unlink()
        with tq.CheckpointManager(tmp_path) as manager:
            with pytest.raises(errors.DataLossError, match=r"step 3 .* good step is 1"):
                manager.restore()
            manager.save(3, state(3))
            assert step_of(manager.restore()) == 3

    def test_a_step_that_was_removed_by_hand_is_forgotten(self, tmp_path):
        run(tmp_path, [1, 2])
        for file in tmp_path.glob("ckpt-2.*"):
            file.unlink()
        assert run(tmp_path, []).steps == [1]
        assert step_of(tq.load(tmp_path)) == 1

    @pytest.mark.parametrize("text", ["{", '# tensorquay {"version": 1}', "# tensorquay [", "\0"])
    def test_a_damaged_list_is_an_error_and_can_be_deleted(self, tmp_path, text):
        run(tmp_path, [9, 10])
        (tmp_path / "checkpoint").write_text(text)
        with pytest.raises(errors.DataLossError, match="delete it"):
            tq.CheckpointManager(tmp_path)
        (tmp_path / "checkpoint").unlink()
        assert run(tmp_path, []).latest_step == 10

    def test_a_list_edited_by_hand_rolls_back(self, tmp_path):
        run(tmp_path, [1, 2, 3], keep_every=2)
        text = (tmp_path / "checkpoint").read_text().replace("ckpt-3", "ckpt-1", 1)
        (tmp_path / "checkpoint").write_text("\n  " + text, "utf-8-sig", newline="\r\n")
        assert run(tmp_path, []).latest_step == 1
        assert run(tmp_path, [4], max_to_keep=2).steps == [1, 2, 4]


class TestEvaluator:
    def test_it_follows_each_new_step(self, store_url):
        reader = tq.CheckpointManager(store_url, read_only=True)
        assert reader.steps == []
        run(store_url, [1, 2])
        steps = reader.follow(timeout=0)
        assert next(steps) == 2
        run(store_url, [3, 4])
        assert [next(steps), next(steps)] == [3, 4]
        run(store_url, [4, 5, 6, 7, 8, 9], keep_every=5)
        assert list(steps) == reader.steps == [5, 7, 8, 9]
        with pytest.raises(errors.FailedPreconditionError, match="read-only"):
            reader.save(10, state(10))

    def test_it_waits_for_the_first_step_and_sees_one_saved_again(self, tmp_path):
        steps = tq.CheckpointManager(tmp_path / "run", read_only=True).follow()
        writer = threading.Timer(0.05, run, (tmp_path / "run", [1]))
        writer.start()
        assert next(steps) == 1
        writer.join()
        run(tmp_path / "run", [1])
        assert next(steps) == 1

    @pytest.mark.parametrize("step", [1, None])
    def test_a_step_pruned_under_it(self, store, step):
        run("run://b", [1])
        reader, once = tq.CheckpointManager("run://b", read_only=True), itertools.count()

        def prune_after_the_index_is_opened(kind, *_):
            if kind == "read" and next(once) == 0:
                run("run://b", [2], max_to_keep=1)

        with store.intercepting(prune_after_the_index_is_opened):
            if step is None:
                assert step_of(reader.restore()) == 2
            else:
                with pytest.raises(errors.NotFoundError, match="pruned"):
                    reader.restore(step)

    def test_it_never_sees_damage_beside_a_busy_writer(self, store_url):
        writer = threading.Thread(
            target=run, args=(store_url, range(12)), kwargs={"max_to_keep": 1}
        )
        writer.start()
        restored = []
        while writer.is_alive() or not restored:
            reader = tq.CheckpointManager(store_url, read_only=True)
            for step in reader.steps:
                try:
                    restored.append(step_of(reader.restore(step)) == step)
                except errors.NotFoundError:
                    continue
        assert all(restored)

    def test_it_follows_tensorflow(self, tf, tmp_path):
        theirs = tensorflow_run(tf, tmp_path, [1, 2], max_to_keep=2)
        reader = tq.CheckpointManager(tmp_path, read_only=True)
        theirs.save(3)
        assert reader.steps == [2, 3]

    def test_it_follows_a_writer_that_records_no_times(self, tf, tmp_path):
        steps = tq.CheckpointManager(tmp_path, read_only=True).follow(timeout=0)
        prefixes = []
        for step in (8, 9, 10, 11):
            prefixes.append(tq.save(tmp_path / f"model.ckpt-{step}", state(step)))
            tf.compat.v1.train.update_checkpoint_state(str(tmp_path), prefixes[-1], prefixes[-2:])
            assert next(steps) == step
        assert list(steps) == []


class TestTensorFlowsDirectories:
    def test_each_side_takes_over_from_the_other(self, tf, tmp_path):
        tensorflow_run(tf, tmp_path, [1, 2, 3], max_to_keep=3, checkpoint_name="modèle")
        with tq.CheckpointManager(tmp_path) as manager:
            assert manager.restore()["w"] == 3
            manager.save(4, {"w": np.float32(4), "save_counter": np.int64(4)})
        assert manager.steps == steps_on(tmp_path) == [2, 3, 4]
        theirs = tensorflow_run(tf, tmp_path, [], max_to_keep=2)
        theirs.checkpoint.restore(theirs.latest_checkpoint).assert_consumed()
        assert theirs.checkpoint.w.numpy() == 4
        theirs.save(5)
        assert run(tmp_path, []).steps == steps_on(tmp_path) == [4, 5]

    def test_what_tensorflow_would_not_delete_is_kept(self, tf, tmp_path):
        options = {"max_to_keep": 1, "keep_checkpoint_every_n_hours": 1e-9}
        tensorflow_run(tf, tmp_path / "hours", [1, 2], **options)
        assert run(tmp_path / "hours", [3, 4], max_to_keep=1).steps == [1, 4]
        checkpoint = tf.train.Checkpoint(w=tf.Variable(0.0))
        for _ in range(2):
            checkpoint.save(str(tmp_path / "plain" / "model"))
        assert run(tmp_path / "plain", [3, 4], max_to_keep=1).steps == [1, 2, 4]

    def test_a_copied_run_with_absolute_paths_stays_in_its_new_place(self, tf, tmp_path, s3_url):
        old = tmp_path / "old"
        theirs = tensorflow_run(tf, old, [1, 2], max_to_keep=2)
        text = (old / "checkpoint").read_text().replace('"ckpt', f'"{old}/ckpt')
        (old / "checkpoint").write_text(text)
        shutil.copytree(old, tmp_path / "new", copy_function=shutil.copyfile)
        tq.gfile.copytree(old, f"{s3_url}/new")
        for new in (tmp_path / "new", f"{s3_url}/new"):
            manager = run(new, [])
            assert (manager.restore()["w"], manager.prefix()) == (2, f"{new}/ckpt-2")
            assert run(new, [3, 4]).steps == steps_on(new) == [2, 3, 4]
        assert steps_on(old) == [1, 2]
        assert len(theirs.checkpoints) == 2


def test_our_own_run_moves_between_bucket_and_disk(s3_url, tmp_path):
    run(s3_url, [1, 2, 2, 3], keep_every=2)
    tq.gfile.copytree(s3_url, tmp_path / "run")
    before = files_in(tmp_path / "run")
    manager = run(tmp_path / "run", [])
    assert [step_of(manager.restore(step)) for step in manager.steps] == [1, 2, 3]
    assert files_in(tmp_path / "run") == before


def test_two_managers_lose_none_of_each_others_steps(store_url):
    writers = [
        threading.Thread(target=run, args=(store_url, range(at, 16, 2)), kwargs={"max_to_keep": 99})
        for at in (0, 1)
    ]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert run(store_url, []).steps == steps_on(store_url) == list(range(16))


def test_requests_do_not_grow_with_the_number_of_steps(store):
    def requests(directory, count):
        for step in range(count):
            store.put(f"{directory}/ckpt-{step}.index", b"", None)
        store.counts.clear()
        reader = tq.CheckpointManager(f"run://{directory}", read_only=True)
        run(f"run://{directory}", range(count, count + 5))
        assert reader.steps == [*range(count), *range(count + 2, count + 5)]
        return sum(store.counts[kind] for kind in ("stat", "list", "read", "commit", "delete"))

    assert requests("many", 2000) == requests("few", 3)


@pytest.mark.parametrize(
    "options",
    [
        {"max_to_keep": 0},
        {"save_every": 0},
        {"keep_every": 2.5},
        {"keep_for": "1h"},
        {"best": "loss"},
        {"best": ("loss", "lowest")},
        {"best": ("loss", "min", 0)},
        {"sharding": 5},
    ],
)
def test_bad_options_are_refused(tmp_path, options):
    with pytest.raises(errors.InvalidArgumentError, match=next(iter(options))):
        tq.CheckpointManager(tmp_path, **options)


def test_bad_calls_are_refused(tmp_path):
    with tq.CheckpointManager(tmp_path, best=("loss", "min")) as manager:
        for step in (-1, 1.5, "3", 10**18):
            with pytest.raises(errors.InvalidArgumentError, match="step"):
                manager.save(step, state(1))
        for metrics in ({"los": 1.0}, {"loss": "low"}, 0.5):
            with pytest.raises(errors.InvalidArgumentError, match="metrics"):
                manager.save(1, state(1), metrics)
        manager.save(1, state(1))
        with pytest.raises(errors.NotFoundError, match=r"no step 2\. The last are 1"):
            manager.restore(2)
    with pytest.raises(errors.FailedPreconditionError, match="closed"):
        manager.save(2, state(2))


def test_saving_the_current_step_again_keeps_its_metrics(tmp_path):
    options = {"max_to_keep": 1, "best": ("loss", "min")}
    with tq.CheckpointManager(tmp_path, **options) as manager:
        manager.save(1, state(1), {"loss": 0.1})
        manager.save(1, state(1), force=True)
    with tq.CheckpointManager(tmp_path, **options) as manager:
        manager.save(1, manager.restore(), force=True)
        manager.save(2, state(2), {"loss": 0.5})
        manager.wait()
        assert (manager.steps, manager.best_step) == ([1, 2], 1)
        manager.restore(1)
        manager.save(2, state(2))  # Other weights, after a rollback.
        manager.wait()
        assert manager.metrics(2) == {}


def test_a_relative_directory_stays_put(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    with tq.CheckpointManager("run") as manager:
        manager.save(1, state(1))
        manager.wait()
        with tq.open("run") as reader:
            future = tq.save_async("alone", state(3))
            monkeypatch.chdir("elsewhere")
            manager.save(2, state(2))
            assert reader["w"][0] == 1
    assert steps_on(tmp_path / "run") == [1, 2]
    assert future.result() == str(tmp_path / "alone")
    assert not files_in(tmp_path / "elsewhere")


def test_a_latest_checkpoint_in_a_subdirectory_is_not_taken_for_an_empty_run(tmp_path):
    tq.save(tmp_path / "5" / "ckpt-5", state(5))
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "5/ckpt-5"')
    with pytest.raises(errors.FailedPreconditionError, match=r"5/ckpt-5.*tq\.load"):
        tq.CheckpointManager(tmp_path)
    assert step_of(tq.load(tmp_path)) == 5


@pytest.mark.parametrize("line_end", ["\r\n", "\r", " \n\n"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_an_edited_list_keeps_its_steps_and_metrics(tmp_path, line_end, encoding):
    with tq.CheckpointManager(tmp_path) as manager:
        for step in (1, 2):
            manager.save(step, state(step), {"loss": step})
    file = tmp_path / "checkpoint"
    text = f"# A note.\n{file.read_text()}".replace('-2"', '-2.index"', 1)
    file.write_bytes(text.replace("\n", line_end).encode(encoding))
    assert tq.CheckpointManager(tmp_path, best=("loss", "min"), read_only=True).best_step == 1
    assert step_of(tq.load(tmp_path)) == 2


@pytest.mark.parametrize("duration", [0, np.float32(0), np.int64(0), datetime.timedelta(0)])
def test_a_duration_is_a_timedelta_or_any_number(tmp_path, duration):
    with tq.CheckpointManager(tmp_path, max_to_keep=1, keep_for=duration) as manager:
        for step in (1, 2):
            manager.save(step, {"step": step})
    assert list(manager.follow(duration)) == manager.steps == [2]
    with pytest.raises(tq.errors.InvalidArgumentError, match="timeout must be"):
        next(manager.follow("10s"))
