"""Reading ahead and writing behind."""

import os
import random
import signal
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.watched_store import KIB, WatchedStore
from tensorquay_fs import Ability, Limits, Location, errors, gfile, locate
from tensorquay_fs.backend import MIB
from tensorquay_fs.gfile import GFile
from tensorquay_fs.transfer import part_stream, read_ahead
from tensorquay_fs.transfer.background import Task
from tensorquay_fs.transfer.parallel import parallel_map
from tensorquay_fs.transfer.part_stream import streamed_part_size
from tensorquay_fs.transfer.read_ahead import BufferedFile, ReadAhead
from tensorquay_fs.transfer.writer import Writer

DATA = random.Random(0).randbytes(24 * MIB)
KINDS_OF_STORE = [
    Ability.NONE,
    Ability.APPEND,
    Ability.APPEND | Ability.COPY_PARTS,
    Ability.APPEND | Ability.COPY_PARTS | Ability.PARALLEL_PARTS | Ability.REPLACE_IF_UNCHANGED,
]


def stored(data=None, **options):
    store = WatchedStore(**options)
    if data is not None:
        store.put("file", data, None)
    return store, Location(store, "watched", "file")


def read(reader, offset, size):
    out = bytearray(size)
    return out[: reader.read_into(offset, memoryview(out))]


def fail(kind, error, times=1):
    left = iter(range(times))

    def before(request, *details):
        if request == kind and next(left, None) is not None:
            raise error

    return before


class TestReadAhead:
    sizes = st.sampled_from([0, 1, 1000, 70_000, 256 * KIB, 300_000, 3 * MIB])
    jumps = st.sampled_from([0, 0, 0, 0, 10, -10, -200_000, MIB, -MIB, 20 * MIB, -20 * MIB])

    @given(st.lists(st.tuples(jumps, sizes), max_size=30))
    def test_any_reads_give_the_right_bytes(self, steps):
        reader, offset = ReadAhead(stored(DATA)[1]), 0
        for jump, size in steps:
            offset = max(offset + jump, 0)
            assert read(reader, offset, size) == DATA[offset : offset + size]
            offset += size
        reader.close()

    def test_threads_can_share_a_reader(self):
        reader = ReadAhead(stored(DATA)[1])
        offsets = range(0, len(DATA), 100_000)
        assert b"".join(parallel_map(lambda at: read(reader, at, 100_000), offsets, 6)) == DATA

    def test_small_reads_in_sequence_become_few_parallel_requests(self):
        store, file = stored(DATA)
        together = threading.Barrier(2, timeout=20)
        turns = iter(range(2))
        store.before = lambda kind, at: at > 0 and next(turns, None) is not None and together.wait()
        with BufferedFile(file) as reader:
            assert b"".join(iter(lambda: reader.read(5000), b"")) == DATA
        assert store.counts["read bytes"] == len(DATA)
        assert store.counts["read"] <= 26

    @pytest.mark.parametrize("size", [100, 300_000])
    def test_scattered_reads_fetch_little(self, size):
        store, file = stored(DATA)
        reader = ReadAhead(file)
        for offset in (20 * MIB, 0, 10 * MIB):
            read(reader, offset, size)
        reader.close()
        assert store.counts["read bytes"] == 3 * max(size, read_ahead.LEAST_FETCH)

    def test_open_files_share_one_budget(self, monkeypatch):
        monkeypatch.setattr(read_ahead, "_PROCESS_BUDGET", 8 * MIB)
        store, file = stored(DATA)
        readers = [ReadAhead(file) for _ in range(4)]
        for offset in range(0, 12 * MIB, MIB):
            for reader in readers:
                read(reader, offset, MIB)
        assert 48 * MIB < store.counts["read bytes"] <= (48 + 8 + 4) * MIB

    def test_a_failed_read_can_be_tried_again(self):
        store, file = stored(DATA)
        reader = ReadAhead(file)
        store.before = fail("read", errors.PermissionDeniedError("expired"))
        with pytest.raises(errors.PermissionDeniedError):
            read(reader, 0, 10)
        assert read(reader, 0, 10) == DATA[:10]

    def test_a_child_reads_on_where_its_parent_was_fetching(self, s3_url, python):
        locate(f"{s3_url}/file").write(DATA)
        result = python(
            """
            import os, random, sys
            from tensorquay_fs.gfile import GFile

            data, file = random.Random(0).randbytes(24 << 20), GFile(sys.argv[1], "rb")
            start = file.read(1 << 20) + file.read(1 << 20)
            child = os.fork()
            assert start + b"".join(iter(lambda: file.read(9999), b"")) == data
            file.close()
            assert not child or os.wait()[1] == 0
            """,
            f"{s3_url}/file",
        )
        assert result.returncode == 0, result.stderr

    def test_a_reader_left_open_at_exit_is_silent(self, tmp_path, python):
        (tmp_path / "file").write_text("x")
        program = """
            import sys
            from tensorquay_fs import gfile

            gfile.left_open = sys.file = gfile.GFile(sys.argv[1])
            sys.file.read()
            sys.late = list(sys.modules.values())
        """
        assert python(program, tmp_path / "file").stderr == ""


class TestWriter:
    @given(
        st.sampled_from(KINDS_OF_STORE),
        st.sampled_from([None, b"", b"old", DATA[: 40 * KIB]]),
        st.booleans(),
        st.lists(st.sampled_from(["flush", 0, 1, 5000, 32 * KIB, 64 * KIB, 300_000]), max_size=12),
    )
    def test_the_file_is_always_as_last_flushed(self, without, old, append, steps):
        store, file = stored(old, without=without)
        parts = []
        store.before = lambda kind, *details: kind == "write" and parts.extend(details)
        output, expected = Writer(file, append=append), (old or b"") if append else b""
        for step in steps:
            if step == "flush":
                output.flush()
                assert file.read()[0] == expected
                assert all(part.size >= 32 * KIB for part in parts if part.number + 1 < len(parts))
                parts.clear()
            else:
                data = bytearray(DATA[len(expected) : len(expected) + step])
                output.write(data)
                expected, data[:] = expected + data, bytes(step)  # The caller may reuse its buffer.
            assert output.position == len(expected)
        output.close()
        assert file.read()[0] == expected

    @pytest.mark.parametrize("without", KINDS_OF_STORE[:2])
    def test_flushing_often_does_not_upload_the_file_again(self, without):
        store, file = stored(without=without)
        output = Writer(file)
        for offset in range(0, 2 * MIB, 16 * KIB):
            output.write(DATA[offset : offset + 16 * KIB])
            output.flush()
        output.close()
        assert store.counts["write bytes"] + store.counts["read bytes"] < 2.1 * MIB
        assert file.read()[0] == DATA[: 2 * MIB]

    def test_flush_and_append_on_real_stores(self, store_url):
        url, size = f"{store_url}/log", 0
        for mode in ("wb", "ab"):
            with GFile(url, mode) as file:
                for step in (10, 6 * MIB, 10, 0):
                    size += file.write(DATA[size : size + step])
                    file.flush()
                    assert locate(url).read()[0] == DATA[:size]

    def test_an_append_never_undoes_anothers(self):
        store, file = stored(b"start")
        output = Writer(file, append=True)
        output.write(b" mine")
        store.before = lambda kind, *_: (
            kind == "commit" and store.put("file", b"start theirs", None)
        )
        with pytest.raises(errors.AbortedError):
            output.close()
        assert file.read()[0] == b"start theirs"

    def test_parts_are_sent_at_once_within_a_budget(self, monkeypatch):
        monkeypatch.setattr(part_stream, "BUDGET", 4 * MIB)
        store, file = stored(part_size=2 * MIB)
        together, buffers = threading.Barrier(3, timeout=20), []

        class Sink:
            commit = abort = staticmethod(lambda: None)

            def write(part):
                buffers.extend(chunk.obj for chunk in part)
                if part.number < 3:
                    together.wait()

        store.create = lambda *_: Sink
        output = Writer(file)
        output.write(bytearray(DATA))
        output.close()
        assert sum({id(buffer): len(buffer) for buffer in buffers}.values()) <= 4 * MIB

    def test_bytes_that_are_kept_and_bytes_that_are_copied_stay_in_order(self):
        store, file = stored(part_size=2 * MIB)
        store.before = fail("write", errors.UnavailableError("busy"), times=2)
        output, sizes = Writer(file), random.Random(1)
        while output.position < len(DATA):
            data = DATA[output.position : output.position + sizes.choice([7, 300_000, 3 * MIB])]
            output.write(data if sizes.random() < 0.5 else (data := bytearray(data)))
            if isinstance(data, bytearray):
                data[:] = bytes(len(data))
        output.close()
        assert file.read()[0] == DATA

    def test_a_slow_part_does_not_hold_up_the_others(self):
        store, file = stored(part_size=2 * MIB)
        last_sent = threading.Event()

        class Sink:
            commit = abort = staticmethod(lambda: None)

            def write(part):
                if part.offset + part.size == len(DATA):
                    last_sent.set()
                assert part.number or last_sent.wait(20)

        store.create = lambda *_: Sink
        output = Writer(file)
        output.write(DATA)
        output.close()

    def test_part_sizes_reach_the_largest_objects(self):
        s3 = Limits(min_part_size=5 * MIB, max_part_size=5 << 30, max_parts=10_000)
        sizes = [streamed_part_size(number, s3) for number in range(s3.max_parts)]
        assert (sizes[0], max(sizes)) == (8 * MIB, 4 << 30)
        assert sum(sizes) > 7.5 * (1 << 40)

    def test_a_passing_failure_is_retried(self):
        store, file = stored()
        store.before = fail("write", errors.UnavailableError("busy"), times=2)
        output = Writer(file)
        output.write(DATA[:MIB])
        output.close()
        assert file.read()[0] == DATA[:MIB]

    @pytest.mark.parametrize("without", KINDS_OF_STORE)
    @pytest.mark.parametrize("kind", ["write", "commit"])
    def test_after_a_failure_nothing_is_published(self, without, kind):
        store, file = stored(b"old", without=without)
        store.before = fail(kind, errors.ResourceExhaustedError("full"))
        output = Writer(file)
        with pytest.raises(errors.ResourceExhaustedError):
            output.write(DATA[:MIB])
            output.flush()
        for again in (lambda: output.write(b"more"), output.close):
            with pytest.raises(errors.ResourceExhaustedError):
                again()
        assert (file.read()[0], store.counts["abort"]) == (b"old", 1)

    def test_a_child_does_not_abort_its_parents_upload(self, tmp_path, python):
        result = python(
            """
            import os, sys
            from tensorquay_fs.gfile import GFile

            file = GFile(sys.argv[1], "w")
            file.write("kept")
            if os.fork():
                os.wait()
                file.close()
            """,
            tmp_path / "file",
        )
        assert (result.returncode, result.stderr, os.listdir(tmp_path)) == (0, "", ["file"])


def test_a_large_read_fills_memory_at_any_alignment(tmp_path):
    data = random.Random(0).randbytes(33 << 20)
    (tmp_path / "file").write_bytes(data)
    out = bytearray(len(data) + 2)
    with BufferedFile(locate(tmp_path / "file")) as file:
        assert file.readinto(memoryview(out)[1:-1]) == len(data)
    assert out == b"\0" + data + b"\0"


@pytest.mark.parametrize("how", ["parallel", "task", "stream"])
def test_a_signal_that_interrupts_no_call_still_ends_a_wait(how):
    """Sent to another thread, it only sets a flag, as one does that comes just before a call."""

    def stall(*_):
        if threading.current_thread() is not threading.main_thread() and first.acquire(False):
            time.sleep(0.05)
            signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)
        heard.append(handled.wait(10))

    first, handled, heard = threading.Lock(), threading.Event(), []
    before = signal.signal(signal.SIGUSR1, lambda *_: handled.set())
    try:
        if how == "parallel":
            parallel_map(stall, [1, 2], 2)
        elif how == "task":
            Task(stall).check()
        else:
            store, file = stored(b"")
            store.before = lambda kind, *_: kind == "write" and stall()
            with gfile.GFile(file, "wb") as output:
                output.write(bytes(40_000))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert heard and all(heard)
