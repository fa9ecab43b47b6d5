"""A save leaves the old checkpoint or the new one, whatever happens to it."""

import dataclasses
import errno
import itertools
import os
import threading
import time
from contextlib import nullcontext

import numpy as np
import pytest

import tensorquay as tq
from support.intercepted import Crash, DiesAfter, intercept
from support.trees import assert_same, fingerprint
from tensorquay.bundle.commit import write_checkpoint
from tensorquay.bundle.shards import Piece
from tensorquay.bundle.sources import array_source
from tensorquay_fs import Ability, errors, locate

CONDITIONS = Ability.CREATE_IF_ABSENT | Ability.REPLACE_IF_UNCHANGED
OLD, OTHER = {"w": np.zeros(5), "step": 1}, {"w": np.full(7, 3.0), "step": 3}
NEW = {"w": np.arange(700_000.0), "step": 2}  # Two parts on S3, several on disk.


def leftovers(url):
    """Count the files and the open uploads in a directory."""
    return len(locate(url).children("ckpt")), len(locate(url).open_uploads())


def outcome(prefix):
    try:
        return fingerprint(tq.load(prefix))
    except errors.NotFoundError:
        return None


def once_at(call, suffix, action):
    """Return a hook that runs `action(proceed)` in place of the first such call."""
    pending = [action]

    def hook(name, arguments, proceed):
        if name == call and suffix in arguments[0] and pending:
            return pending.pop()(proceed)
        return proceed()

    return hook


@pytest.mark.parametrize("without", [None, CONDITIONS], ids=["conditional", "unconditional"])
@pytest.mark.parametrize("old", [None, OLD], ids=["first save", "overwrite"])
def test_dying_at_each_storage_call(store_url, old, without):
    seen = set()
    for calls in itertools.count():
        directory = f"{store_url}/{calls}"
        prefix = f"{directory}/ckpt"
        if old:
            tq.save(prefix, old)
        hook = DiesAfter(calls)
        try:
            tq.save(intercept(prefix, hook, without), NEW)
        except Crash:
            seen.add([old and fingerprint(old), fingerprint(NEW)].index(outcome(prefix)))
        else:
            break
        assert_same(tq.load(tq.save(prefix, OTHER)), OTHER)
        assert leftovers(directory) == (2, 0)
    assert seen == ({0, 1} if old else {0})
    assert calls > 7
    assert_same(tq.load(prefix), NEW)


def test_a_killed_process(store_url, python):
    prefix = tq.save(f"{store_url}/ckpt", OLD)
    program = """
        import os, signal, sys, numpy as np, tensorquay as tq
        from tensorquay_fs.transfer import progress
        with progress.watch(lambda done, total: done and os.kill(os.getpid(), signal.SIGKILL)):
            tq.save(sys.argv[1], np.ones(5_000_000))
    """
    assert python(program, prefix).returncode == -9
    assert leftovers(store_url) == (2, 1)
    assert_same(tq.load(prefix), OLD)
    assert_same(tq.load(tq.save(prefix, NEW)), NEW)
    assert leftovers(store_url) == (2, 0)


def test_an_empty_prefix_gets_the_usual_names_and_neighbours_are_left_alone(tmp_path):
    neighbours = ["ckpt.meta", "ckpt.data-notes", "ckpt.x.data-00000-of-00001", "ckpt2.index"]
    for name in neighbours:
        (tmp_path / name).touch()
    tq.save(tmp_path / "ckpt", OLD)
    assert {*os.listdir(tmp_path)} == {*neighbours, "ckpt.index", "ckpt.data-00000-of-00001"}
    tq.save(tmp_path / "ckpt", NEW)
    (shard,) = {*os.listdir(tmp_path)} - {*neighbours, "ckpt.index"}
    assert shard != "ckpt.data-00000-of-00001"
    assert len(os.listdir(tmp_path)) == len(neighbours) + 2


@pytest.mark.parametrize("old", [None, OLD], ids=["first save", "overwrite"])
@pytest.mark.parametrize(
    "moment", [("create", ".data"), ("commit", ".data"), ("commit", ".index")], ids=str
)
def test_the_loser_of_a_race_is_aborted(store_url, old, moment):
    prefix = f"{store_url}/ckpt"
    if old:
        tq.save(prefix, old)
    hook = once_at(*moment, lambda proceed: (tq.save(prefix, OTHER), proceed())[1])
    with pytest.raises(errors.AbortedError, match="another writer saved"):
        tq.save(intercept(prefix, hook), NEW)
    assert_same(tq.load(prefix), OTHER)
    assert leftovers(store_url) == (2, 0)


def test_a_shard_is_never_overwritten(store_url):
    squatter = locate(f"{store_url}/ckpt.data-00000-of-00001")
    hook = once_at("create", ".data", lambda proceed: (squatter.write(b"theirs"), proceed())[1])
    tq.save(intercept(f"{store_url}/ckpt", hook), NEW)
    assert_same(tq.load(f"{store_url}/ckpt"), NEW)
    assert squatter.read()[0] == b"theirs"


@pytest.mark.parametrize("patience", ["0", "5"])
def test_a_commit_whose_answer_was_lost_succeeds(memory_url, patience, monkeypatch):
    def lose_answer(proceed):
        proceed()
        raise errors.UnavailableError("reset")

    monkeypatch.setenv("TENSORQUAY_RETRY_SECONDS", patience)
    prefix = tq.save(f"{memory_url}/ckpt", OLD)
    tq.save(intercept(prefix, once_at("commit", ".index", lose_answer)), NEW)
    assert_same(tq.load(prefix), NEW)
    assert leftovers(memory_url) == (2, 0)


def test_a_commit_that_lands_late_finds_its_shards(memory_url, no_retries):
    delayed = []

    def hook(name, arguments, proceed):
        if name in ("commit", "abort") and arguments[0].endswith(".index"):
            delayed.append(proceed)
            raise errors.DeadlineExceededError("no answer")
        return proceed()

    prefix = tq.save(f"{memory_url}/ckpt", OLD)
    with pytest.raises(errors.DeadlineExceededError):
        tq.save(intercept(prefix, hook), NEW)
    delayed[0]()
    assert_same(tq.load(prefix), NEW)


@pytest.mark.parametrize("suffix", [".data", ".index"])
@pytest.mark.parametrize(
    ("failure", "raised"),
    [
        (OSError(errno.ENOSPC, "No space left"), errors.ResourceExhaustedError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
    ids=["full", "interrupted"],
)
def test_a_failed_save_keeps_the_old_and_aborts_its_uploads(store_url, suffix, failure, raised):
    def fail(name, arguments, proceed):
        result = proceed()
        if name == "write" and suffix in arguments[0]:
            raise failure
        return result

    prefix = tq.save(f"{store_url}/ckpt", OLD)
    with pytest.raises(raised):
        tq.save(intercept(prefix, fail), NEW)
    assert_same(tq.load(prefix), OLD)
    # An interrupt while the index is committed could have come too late, so the shard has to stay.
    committing = suffix == ".index" and not locate(store_url).backend.limits.remote
    assert leftovers(store_url) == (2 + (raised is KeyboardInterrupt and committing), 0)


@pytest.mark.parametrize("denied", ["delete", "list"])
def test_missing_permissions_do_not_fail_a_save(store_url, denied):
    def hook(name, arguments, proceed):
        if name.startswith(denied):
            raise PermissionError
        return proceed()

    for tree in (OLD, NEW):
        assert_same(tq.load(tq.save(intercept(f"{store_url}/ckpt", hook), tree)), tree)
    assert leftovers(store_url) == (2 + (denied == "delete"), 0)


def test_without_conditions_only_replaced_and_old_shards_go(tmp_path):
    prefix = intercept(tmp_path / "ckpt", DiesAfter(1000), without=CONDITIONS)
    tq.save(prefix, OLD)
    fresh, stale = tmp_path / "ckpt.data-00001-of-00007", tmp_path / "ckpt.data-00002-of-00007"
    fresh.touch()
    stale.touch()
    os.utime(stale, (time.time() - 2 * 86400,) * 2)
    tq.save(prefix, NEW)
    assert (fresh.exists(), stale.exists(), leftovers(tmp_path)) == (True, False, (3, 0))


def test_a_store_that_cannot_replace_atomically_refuses_to_overwrite(memory_url):
    prefix = intercept(f"{memory_url}/ckpt", DiesAfter(1000), CONDITIONS | Ability.ATOMIC_COMMIT)
    (prefix + ".index").write(b"cut short by a crash")
    tq.save(prefix, OLD)
    with pytest.raises(errors.FailedPreconditionError, match="atomically"):
        tq.save(prefix, NEW)
    assert_same(tq.load(prefix), OLD)


def test_a_store_without_parallel_parts_gets_several_shards(memory_url):
    prefix = intercept(f"{memory_url}/ckpt", DiesAfter(1000), Ability.PARALLEL_PARTS)
    prefix.backend.limits = dataclasses.replace(prefix.backend.limits, concurrency=4)
    tree = [np.full(20 << 20, number, np.uint8) for number in range(5)]
    assert_same(tq.load(tq.save(prefix, tree)), tree)
    assert leftovers(memory_url) == (4, 0)
    for holder, files in (("f4", 4), ("f2", 1)):  # TensorFlow cannot rejoin float16.
        one = np.arange(130 << 18, dtype=np.uint32).view(holder).reshape(130, -1)
        assert_same(tq.load(tq.save(prefix, [one])), [one])
        with tq.open(prefix) as reader:
            assert len(reader.info("0").shards) == files


@pytest.mark.parametrize("call", ["open", "stream"])
def test_a_load_that_is_overtaken_gives_one_whole_checkpoint(store_url, call):
    prefix = tq.save(f"{store_url}/ckpt", NEW)
    hook = once_at(call, ".data", lambda proceed: (tq.save(prefix, OTHER), proceed())[1])
    still_open = call == "stream" and "://" not in prefix  # A deleted file stays readable.
    assert_same(tq.load(intercept(prefix, hook)), NEW if still_open else OTHER)


def test_an_overtaken_load_does_not_claim_that_nothing_was_loaded(memory_url):
    prefix = tq.save(f"{memory_url}/ckpt", NEW)
    hook = once_at("open", ".data", lambda proceed: (tq.save(prefix, OTHER), proceed())[1])
    with pytest.raises(errors.AbortedError, match=r"overwritten .* the new one does not fit$"):
        tq.load(intercept(prefix, hook), into={"w": np.zeros_like(NEW["w"])})


def test_a_reader_tells_replacement_and_deletion_from_damage(store_url):
    prefix = tq.save(f"{store_url}/ckpt", OLD)
    with tq.open(prefix) as reader:
        tq.save(prefix, NEW)
        with pytest.raises(errors.AbortedError, match="overwritten"):
            reader["w"]
        locate(f"{prefix}.index").delete()
        with pytest.raises(errors.NotFoundError, match="deleted"):
            reader["w"]


@pytest.mark.parametrize("ending", ["commits", "fails"])
def test_a_remote_index_is_sent_unseen_while_its_shard_is_finished(hdfs_url, ending):
    prefix, index_sent = tq.save(f"{hdfs_url}/ckpt", OLD), threading.Event()

    def hook(name, arguments, proceed):
        if name == "commit" and ".data" in arguments[0]:
            assert index_sent.wait(60)
            assert_same(tq.load(prefix), OLD)
            if ending == "fails":
                raise errors.ResourceExhaustedError("over the quota")
        result = proceed()
        if name == "write" and ".index" in arguments[0]:
            index_sent.set()
        return result

    with pytest.raises(errors.ResourceExhaustedError) if ending == "fails" else nullcontext():
        tq.save(intercept(prefix, hook), NEW)
    assert_same(tq.load(prefix), OLD if ending == "fails" else NEW)
    assert leftovers(hdfs_url) == (2, 0)


@pytest.mark.parametrize("refusals", [1, 2])
def test_an_index_that_could_not_be_sent_early_is_sent_in_its_turn(s3_url, refusals):
    def hook(name, arguments, proceed):
        if name == "write" and ".index" in arguments[0] and next(tries) < refusals:
            raise errors.PermissionDeniedError("refused")
        return proceed()

    prefix, tries = tq.save(f"{s3_url}/ckpt", OLD), itertools.count()
    with pytest.raises(PermissionError) if refusals == 2 else nullcontext():
        tq.save(intercept(prefix, hook), NEW)
    assert_same(tq.load(prefix), OLD if refusals == 2 else NEW)
    assert leftovers(s3_url) == (2, 0)


def as_remote(prefix):
    prefix.backend.limits = dataclasses.replace(
        prefix.backend.limits, remote=True, concurrency=1, part_size=1 << 20, min_part_size=1 << 20
    )
    return prefix


def test_a_backend_may_read_any_range_of_a_part_again(memory_url):
    def hook(name, arguments, proceed):
        if name == "write" and ".data" in arguments[0]:
            part, others = arguments[1], set(threading.enumerate())
            for skipped in (0, part.size // 2):
                list(part.chunks(part.offset + skipped, part.offset + part.size))
            for started in set(threading.enumerate()) - others:
                started.join()
        return proceed()

    values = np.arange(3 << 18, dtype=np.float32)
    prefix = as_remote(intercept(f"{memory_url}/ckpt", hook))
    write_checkpoint(prefix, [[Piece("w", array_source(values))]])
    assert_same(tq.load(prefix), {"w": values})


@pytest.mark.parametrize("place", [lambda prefix: prefix, as_remote], ids=["local", "remote"])
def test_an_index_over_the_limit_leaves_no_shards(memory_url, place, monkeypatch):
    prefix = tq.save(f"{memory_url}/ckpt", OLD)
    monkeypatch.setattr("tensorquay.bundle.index.MAX_INDEX_SIZE", 10_000)
    with pytest.raises(errors.ResourceExhaustedError, match="the index would take"):
        tq.save(place(intercept(prefix, DiesAfter(1000))), NEW | {"notes": "x" * 10_000})
    assert_same(tq.load(prefix), OLD)
    assert leftovers(memory_url) == (2, 0)
