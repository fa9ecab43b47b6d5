"""What can crash, hang or lose data when TensorFlow calls Python. Each has a process of its own."""

import re
import textwrap
from pathlib import Path

import pytest

from tensorquay_fs import gfile, locate

START = f"""
import contextlib, os, signal, sys, threading, time
sys.path.append({str(Path(__file__).parents[1])!r})
import pytest
from support.watched_store import WatchedStore
from tensorquay_fs import errors, locate, register

register("watched", store := WatchedStore())
import tensorquay_tensorflow
import tensorflow as tf

root = sys.argv[1]

def write_records(url, count):
    with tf.io.TFRecordWriter(url) as writer:
        for _ in range(count):
            writer.write(bytes(10_000))

def prefetching(url):
    files = tf.data.Dataset.from_tensors(url).repeat()
    records = files.interleave(tf.data.TFRecordDataset, cycle_length=4, num_parallel_calls=4)
    iterator = iter(records.prefetch(100_000))
    next(iterator)
    return iterator
"""


@pytest.fixture
def run(python):
    def run(program, root="watched://root", status=0):
        result = python(START + textwrap.dedent(program), root)
        assert result.returncode == status, result.stderr
        return result

    return run


def test_a_file_can_be_dropped_while_an_exception_unwinds(run):
    run(
        """
        write_records(f"{root}/records", 10)

        def reading():
            iterator = iter(tf.data.TFRecordDataset(f"{root}/records"))
            next(iterator)
            return iterator

        def writing():
            writer = tf.io.TFRecordWriter(f"{root}/other")
            writer.write(b"x")
            return writer

        for make in (reading, writing):
            with pytest.raises(ZeroDivisionError):
                [make(), 1 / 0]
        """
    )


@pytest.mark.parametrize(
    ("store", "runs"),
    [
        ("s3", 1),
        ("hdfs", 1),
        pytest.param("s3", 50, marks=pytest.mark.slow),
        pytest.param("hdfs", 50, marks=pytest.mark.slow),
    ],
)
def test_a_program_can_exit_while_prefetching(run, request, store, runs):
    root = request.getfixturevalue(f"{store}_url")
    for number in range(runs):
        program = f"""
            if {number} == 0:
                write_records(f"{{root}}/records", 500)
            iterator = prefetching(f"{{root}}/records")
            time.sleep({number % 10 / 50})
        """
        run(program, root)


def test_ctrl_c_or_a_fault_in_a_backend_is_never_taken_for_success(run):
    result = run(
        """
        from tensorquay_fs.transfer.writer import Writer

        def raising(error):
            def fail(*_):
                raise error
            return fail

        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        store.put("root/file", b"old", None)
        file, write = tf.io.gfile.GFile(f"{root}/file", "w"), Writer.write
        file.write("first")
        Writer.write = lambda *_: signal.raise_signal(signal.SIGINT)  # Before it takes the bytes.
        with pytest.raises(tf.errors.CancelledError, match="Ctrl-C"):
            file.write("second")
        Writer.write = write
        with pytest.raises(tf.errors.CancelledError):
            file.close()
        assert locate(f"{root}/file").read()[0] == b"old"

        store.before = raising(SystemExit(3))
        with pytest.raises(tf.errors.InternalError):
            tf.io.gfile.exists(f"{root}/file")
        store.before = raising(ZeroDivisionError("a bug"))
        with pytest.raises(tf.errors.UnknownError, match="a bug"):
            tf.io.gfile.exists(f"{root}/file")
        os.environ["TENSORQUAY_RETRY_SECONDS"] = "0"
        for kind in errors.OpError.__subclasses__():
            store.before = raising(kind("because"))
            with pytest.raises(getattr(tf.errors, kind.__name__), match="root/file.*because"):
                tf.io.gfile.stat(f"{root}/file")
        """
    )
    assert "was not written in full" in result.stderr


def test_globbing_with_the_gil_held_does_not_deadlock(run):
    run(
        """
        for name in ("run1", "run[1]", "run2"):
            tf.train.Checkpoint(v=tf.Variable(1)).write(f"{root}/{name}/ckpt")
        reader = tf.train.load_checkpoint(f"{root}/run[1]/ckpt")
        assert reader.get_tensor("v/.ATTRIBUTES/VARIABLE_VALUE") == 1
        """
    )


def test_a_failed_upload_is_never_reported_as_success(run):
    result = run(
        """
        checkpoint = tf.train.Checkpoint(v=tf.Variable(1))
        checkpoint.write(f"{root}/ckpt")
        assert store.counts["copy"] == 2  # The index once, and the shard once, not twice.
        summaries = tf.summary.create_file_writer(f"{root}/logs")
        store.put("root/dropped", b"old", None)

        def full(kind, *_):
            if kind == "commit":
                raise errors.ResourceExhaustedError("the store is full")

        store.before = full
        with pytest.raises(tf.errors.ResourceExhaustedError):
            checkpoint.write(f"{root}/ckpt")
        with pytest.raises(tf.errors.ResourceExhaustedError):
            write_records(f"{root}/records", 100)
        with pytest.raises(tf.errors.ResourceExhaustedError):
            with tf.io.gfile.GFile(f"{root}/file", "w") as file:
                file.write("x")

        # TensorFlow has no way to report these two.
        tf.io.gfile.GFile(f"{root}/dropped", "w").write("x")
        summaries.set_as_default()
        tf.summary.write("loss", 1.0, 0)
        with contextlib.suppress(tf.errors.OpError):
            summaries.close()
        store.before = lambda *_: None
        checkpoint.read(f"{root}/ckpt").assert_consumed()
        assert locate(f"{root}/dropped").read()[0] == b"old"
        """
    )
    assert "root/dropped' was not written in full" in result.stderr
    assert re.search(r"tfevents\S* was not written in full", result.stderr)


def test_a_new_checkpoint_on_s3_is_not_copied_and_an_old_one_is_not_touched_early(run, s3_url):
    program = """
        backend, copies = locate(root).backend, []
        copy = backend.copy
        backend.copy = lambda source, target: copies.append(target) or copy(source, target)
        checkpoint = tf.train.Checkpoint(v=tf.Variable(1))
        checkpoint.write(f"{root}/ckpt")
        assert not any(".data-" in target for target in copies)

        def save_part(prefix, value):
            part = f"{root}/{prefix}.part-00000-of-00001"
            tf.raw_ops.SaveV2(
                prefix=part, tensor_names=["v"], shape_and_slices=[""], tensors=[value]
            )
            return part

        save_part("ckpt", 2)
        checkpoint.read(f"{root}/ckpt").assert_consumed()
        assert checkpoint.v == 1

        # Parts that are never merged, or not as foreseen, are where TensorFlow put them.
        assert tf.train.load_variable(save_part("read", 3), "v") == 3
        merged = f"{root}/merged"
        tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=[save_part("other", 4)], destination_prefix=merged
        )
        assert tf.train.load_variable(merged, "v") == 4
        save_part("left", 5)
        save_part("again", 6)
        checkpoint.read(checkpoint.write(f"{root}/again")).assert_consumed()
        save_part("taken", 7)
        locate(f"{root}/taken.data-00000-of-00001").write(b"another process's")
    """
    run(program, s3_url)
    shards = [name.partition(".data-")[0] for name in gfile.listdir(s3_url) if ".data-" in name]
    parts = [f"{prefix}.part-00000-of-00001" for prefix in ("ckpt", "left", "read")]
    assert sorted(shards) == sorted(["again", "ckpt", "merged", "taken", *parts])


def test_open_writers_are_settled_at_exit(run, s3_url):
    program = """
        summaries = tf.summary.create_file_writer(f"{root}/logs")
        summaries.set_as_default()
        tf.summary.write("the-last-event", 1.0, 0)
        file = tf.io.gfile.GFile(f"{root}/file", "w")
        file.write(sys.argv[1] * 400_000)
    """
    assert "not written" not in run(program, s3_url).stderr
    (events,) = gfile.glob(f"{s3_url}/logs/*")
    assert b"the-last-event" in locate(events).read()[0]
    assert locate(f"{s3_url}/file").read()[0] == s3_url.encode() * 400_000

    # After a crash the events are kept, and a file that may be half written replaces nothing.
    result = run(program.replace("400_000", "500_000") + "    1 / 0", s3_url, status=1)
    assert "never closed" in result.stderr
    logs = [locate(url).read()[0] for url in gfile.glob(f"{s3_url}/logs/*")]
    assert [b"the-last-event" in log for log in logs] == [True, True]
    assert gfile.stat(f"{s3_url}/file").length == len(s3_url) * 400_000
    assert locate(s3_url).open_uploads() == []


def test_a_walk_is_answered_from_its_listings_and_nothing_else_is(run):
    run(
        """
        from tensorquay_fs import gfile
        from tensorquay_tensorflow import walking

        walking._PAUSE_FOR_FILES = walking._PAUSE_FOR_DIRECTORIES = 60
        for name in ("a/x", "a/in/y", "b/x", "b/y", "c/in/er/z", "top"):
            store.put(f"root/{name}", b"x", None)
        for topdown in (True, False):
            expected = list(gfile.walk(root, topdown))
            store.counts.clear()
            assert list(tf.io.gfile.walk(root, topdown)) == expected
            assert (store.counts["stat"], store.counts["list"]) == (1, len(expected))

        # `put` and `delete` on the store stand for another process.
        assert tf.io.gfile.listdir(root) == ["a", "b", "c", "top"]
        assert tf.io.gfile.listdir(f"{root}/a") == ["in", "x"]
        store.put("root/b/z", b"x", None)
        assert tf.io.gfile.listdir(f"{root}/b") == ["x", "y", "z"]
        tf.io.gfile.listdir(root)
        gfile.rmtree(f"{root}/b")
        assert not tf.io.gfile.isdir(f"{root}/b")
        walking._PAUSE_FOR_DIRECTORIES = 0.01
        tf.io.gfile.listdir(root)
        store.delete("root/c/in/er/z")
        for _ in range(20):
            assert tf.io.gfile.isdir(root)
            time.sleep(0.001)
        assert not tf.io.gfile.isdir(f"{root}/c")
        """
    )
