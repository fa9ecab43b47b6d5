"""fsspec and pyarrow as backends, and our schemes in fsspec and pyarrow."""

import functools
import http.server
import json
import os
import pickle
import posixpath
import threading
import traceback
import zipfile

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.fs
import pytest
from fsspec.tests import abstract

import tensorquay as tq
from support import servers
from support.watched_store import WatchedStore
from tensorquay_fs import Ability, errors, gfile, locate, to_fsspec, to_pyarrow
from tensorquay_fs.conformance import BackendConformance

FRAME = pd.DataFrame({"n": range(1000), "group": [0, 1] * 500, "text": "ü"})


@pytest.fixture(params=["s3fs", "pyarrow-s3", "fsspec-disk", "pyarrow-disk", "fsspec-memory"])
def foreign_url(request, monkeypatch, tmp_path):
    """An empty directory on a scheme that variables alone hand to another library."""
    library, options, path = "fsspec", {"protocol": "file"}, str(tmp_path)
    if "s3" in request.param:
        server = request.getfixturevalue("s3_server")
        options, path = (
            {"protocol": "s3", **server.options},
            f"{foreign_bucket(server)}/{tmp_path.name}",
        )
    if request.param == "pyarrow-s3":
        options = {"protocol": "s3", "endpoint_override": server.endpoint, "region": "us-east-1"}
        options |= {"access_key": server.key, "secret_key": server.secret}
    if request.param == "fsspec-memory":
        options = {"protocol": "memory"}
    if "pyarrow" in request.param:
        library = "pyarrow"
    monkeypatch.setenv("TENSORQUAY_FS_OTHER", library)
    monkeypatch.setenv("TENSORQUAY_FS_OTHER_OPTIONS", json.dumps(options))
    return f"other://{path}"


@functools.cache
def foreign_bucket(server):
    return server.new_bucket()


class TestForeign(BackendConformance):
    @pytest.fixture
    def root(self, foreign_url):
        return locate(foreign_url)

    def test_an_abort_keeps_the_old_file_and_leaves_no_new_one(self, root):
        (root / "old").write(b"old")
        for name in ("old", "new"):
            with pytest.raises(ZeroDivisionError), gfile.GFile(root / name, "wb") as file:
                file.write(bytes(9 << 20))
                raise ZeroDivisionError
        assert (gfile.listdir(root), (root / "old").read()[0]) == (["old"], b"old")

    def test_a_replaced_file_is_never_blended(self, root):
        (root / "file").write(b"old")
        with (root / "file").open() as file, pytest.raises(errors.AbortedError):
            (root / "file").write(b"newer")
            file.read_into(0, memoryview(bytearray(3)))

    def test_trees_come_and_go(self, root, tmp_path_factory):
        source = tmp_path_factory.mktemp("source")
        (source / "a/b").mkdir(parents=True)
        (source / "a/b/file.gz").write_bytes(b"not compressed")
        gfile.copytree(source, root / "tree")
        gfile.rename(root / "tree", root / "moved")
        assert gfile.glob(f"{root}/*/*/b/*") == [f"{root}/moved/a/b/file.gz"]
        assert gfile.stat(root / "moved/a/b/file.gz").length == 14
        gfile.rmtree(root / "moved")
        assert not gfile.exists(root / "moved")

    def test_a_save_never_destroys_the_last_good_checkpoint(self, root):
        prefix, expected = f"{root}/checkpoint", 2
        tq.save(prefix, {"w": np.full(3, 1)})
        if root.can(Ability.ATOMIC_COMMIT):
            tq.save(prefix, {"w": np.full(3, 2)})
        else:
            expected = 1
            with pytest.raises(errors.OpError, match="cannot replace"):
                tq.save(prefix, {"w": np.full(3, 2)})
        assert tq.load(prefix)["w"].tolist() == [expected] * 3


class TestFallback:
    def test_an_unknown_scheme_falls_to_fsspec(self, tmp_path, monkeypatch):
        with zipfile.ZipFile(tmp_path / "archive.zip", "w") as archive:
            archive.writestr("folder/file", "inside")
        options = json.dumps({"fo": str(tmp_path / "archive.zip")})
        monkeypatch.setenv("TENSORQUAY_FS_ZIP_OPTIONS", options)
        assert gfile.glob("zip://*/f*") == ["zip://folder/file"]
        assert gfile.GFile("zip://folder/file").read() == "inside"

    def test_http_tells_missing_from_unreachable(self, tmp_path):
        (tmp_path / "file").write_text("served")
        handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
        with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
            threading.Thread(target=server.serve_forever).start()
            try:
                root = f"http://127.0.0.1:{server.server_port}"
                assert gfile.GFile(f"{root}/file").read() == "served"
                assert not gfile.exists(f"{root}/missing")
            finally:
                server.shutdown()
        with pytest.raises(errors.OpError):
            gfile.exists(f"http://127.0.0.1:{servers.free_port()}/file")

    def test_a_missing_library_is_named(self):
        with pytest.raises(errors.UnimplementedError, match="dropbox"):
            locate("dropbox://file")

    def test_a_filesystem_that_is_built_can_be_registered(self, register, tmp_path):
        inside = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
        register("one", "pyarrow", filesystem=inside)
        register("two", "fsspec", filesystem=fsspec.filesystem("dir", path=str(tmp_path)))
        locate("one://folder/file").write(b"shared")
        assert locate("two://folder/file").read()[0] == b"shared"


class Exported(abstract.AbstractFixtures):
    @pytest.fixture(params=["local", "memory", pytest.param("s3", marks=pytest.mark.slow)])
    def url(self, request, tmp_path_factory):
        if request.param == "local":
            return f"file://{tmp_path_factory.mktemp('exported')}"
        return request.getfixturevalue(f"{request.param}_url")

    @pytest.fixture
    def fs(self, url):
        return to_fsspec(url.partition("://")[0])

    @pytest.fixture
    def fs_path(self, url):
        return url.partition("://")[2]

    @pytest.fixture
    def fs_join(self):
        return posixpath.join

    @pytest.fixture
    def supports_empty_directories(self, url, request):
        # On an object store a directory outlives its files only if it was made.
        never_made = "same_name_prefix" in request.node.name
        return locate(url).can(Ability.DIRECTORIES if never_made else Ability.MKDIR)


class TestFsspecSuite(
    abstract.AbstractCopyTests,
    abstract.AbstractGetTests,
    abstract.AbstractPutTests,
    abstract.AbstractOpenTests,
    abstract.AbstractPipeTests,
    Exported,
):
    pass


class TestExports:
    def test_pandas_reaches_a_registered_scheme_by_url(self, s3_server, register):
        register("base", "s3", **s3_server.options)
        filesystem, root = to_fsspec("base", register=True), f"base://{s3_server.new_bucket()}"
        FRAME.to_csv(f"{root}/table.csv.gz", index=False)
        FRAME.to_parquet(f"{root}/table.parquet")
        pd.testing.assert_frame_equal(pd.read_csv(f"{root}/table.csv.gz"), FRAME)
        pd.testing.assert_frame_equal(pd.read_parquet(f"{root}/table.parquet"), FRAME)
        assert len(pickle.loads(pickle.dumps(filesystem)).ls(root)) == 2

    def test_parquet_datasets(self, store_url):
        scheme, _, path = store_url.rpartition("://")
        filesystem, table = to_pyarrow(scheme or "file"), pa.Table.from_pandas(FRAME)
        where = {"filesystem": filesystem, "format": "parquet"}
        layout = {"partitioning": ["group"], "partitioning_flavor": "hive"}
        for _ in range(2):
            replace = {"existing_data_behavior": "delete_matching"}
            ds.write_dataset(table, f"{path}/data", **where, **layout, **replace)
        filesystem.move(f"{path}/data", f"{path}/[moved]")
        dataset = ds.dataset(f"{path}/[moved]", partitioning="hive", **where)
        odd = dataset.to_table(filter=ds.field("group") == 1)
        assert odd["n"].to_pylist() == list(range(1, 1000, 2))
        filesystem.delete_dir(f"{path}/[moved]")
        assert gfile.listdir(store_url) == []

    @pytest.mark.parametrize("seed", range(5))
    def test_arrow_reads_scattered_ranges_in_few_requests(self, register, seed):
        store, rng = register("watched", WatchedStore()), np.random.default_rng(seed)
        store.put("file", data := rng.bytes(3 << 20), None)
        with to_pyarrow("watched").open_input_file("file") as file:
            for start, size in rng.integers(0, [len(data), 400_000], (40, 2)).tolist():
                file.seek(start)
                assert file.read_buffer(size).to_pybytes() == data[start : start + size]
                assert file.read(9) == data[start + size : start + size + 9]
                assert file.read_at(size, start // 2) == data[start // 2 :][:size]
        assert store.counts["read"] < 20

    def test_arrow_foresees_only_a_few_files_that_are_read_alike(self, register):
        def fetched(*starts):
            store.counts.clear()
            with filesystem.open_input_file("file") as file:
                assert [file.read_at(9, at) for at in starts] == [data[at:][:9] for at in starts]
            return store.counts["read bytes"] >= len(data)

        store, filesystem = register("watched", WatchedStore()), to_pyarrow("watched")
        store.put("file", data := np.random.default_rng(0).bytes(8 << 20), None)
        assert not fetched(7 << 20, 1 << 20)
        assert fetched(7 << 20, 1 << 20, 3 << 20)
        assert [fetched(7 << 20) for _ in range(6)] == [True] * 4 + [False] * 2

    def test_a_callback_follows_copies_that_run_together(self, register, tmp_path):
        class Counting(fsspec.callbacks.Callback):
            def branched(self, source, target):
                return branches.setdefault(posixpath.basename(source), fsspec.callbacks.Callback())

        store, branches = register("watched", WatchedStore()), {}
        sizes = {"a": 1, "b": 2000, "c": 30_000}
        for name, size in sizes.items():
            store.put(f"top/{name}", bytes(size), None)
        together = threading.Barrier(3, timeout=30)
        store.before = lambda kind, *_: kind == "read" and together.wait()
        to_fsspec("watched").get("top", f"{tmp_path}/top", True, callback := Counting())
        assert callback.value == callback.size == 4
        assert {name: (x.value, x.size) for name, x in branches.items()} == {
            name: (size, size) for name, size in sizes.items()
        }
        to_fsspec("watched").put_file(f"{tmp_path}/top/c", "again", callback := Counting())
        assert callback.value == callback.size == sizes["c"]

    def test_arrow_fetches_little_for_a_parquet_schema(self, register):
        store = register("watched", WatchedStore())
        filesystem, table = to_pyarrow("watched"), pa.table({"x": np.arange(1e6)})
        ds.write_dataset(table, "data", filesystem=filesystem, format="parquet")
        assert ds.dataset("data", filesystem=filesystem).count_rows() == len(table)
        assert store.counts["read bytes"] < store.counts["write bytes"] / 4

    @pytest.mark.parametrize("recursive", [False, True])
    def test_arrow_lists_as_it_does_on_disk(self, store_url, tmp_path_factory, recursive):
        def listing(filesystem, root, name):
            try:
                found = filesystem.get_file_info(
                    pa.fs.FileSelector(f"{root}/{name}", recursive=recursive)
                )
            except OSError as error:
                return type(error)
            return {(info.path.removeprefix(root), info.type, info.size) for info in found}

        scheme, _, path = store_url.rpartition("://")
        ours = to_pyarrow(scheme or "file"), path
        theirs = pa.fs.LocalFileSystem(), str(tmp_path_factory.mktemp("arrow"))
        for filesystem, root in (ours, theirs):
            for name in ("top/a/b", "top/empty"):
                filesystem.create_dir(f"{root}/{name}")
            with filesystem.open_output_stream(f"{root}/top/a/file") as file:
                file.write(b"x")
        for name in ("top", "top/a", "top/empty", "top/a/file", "missing"):
            assert listing(*ours, name) == listing(*theirs, name), name

    @pytest.mark.parametrize("mode", ["w", "wb"])
    def test_a_block_that_raises_leaves_the_old_contents(self, memory_url, mode):
        filesystem, url = to_fsspec("memory"), f"{memory_url}/file"
        filesystem.write_text(url, "old")
        with pytest.raises(ZeroDivisionError), filesystem.open(url, mode) as file:
            file.write("new")
            file.flush()
            raise ZeroDivisionError
        assert filesystem.cat(url) == b"old"

    @pytest.mark.parametrize("withdirs", [False, True])
    def test_find_agrees_with_a_walk(self, store_url, withdirs):
        for name in ("top/a", "top/b/c/d", "top-2/e"):
            (file := locate(f"{store_url}/{name}")).parent.make_directories()
            file.write(b"x")
        gfile.mkdir(f"{store_url}/top/empty")
        filesystem = to_fsspec(file.scheme or "file")
        find = functools.partial(filesystem.find, withdirs=withdirs)
        for url in (store_url + name for name in ("", "/top", "/top/a", "/top/empty", "/missing")):
            assert find(url) == find(url, maxdepth=9)
            assert find(url, maxdepth=1) == find(url, maxdepth=1, on_error="omit")
            if file.can(Ability.DIRECTORIES):
                assert find(url, detail=True) == find(url, maxdepth=9, detail=True)

    @pytest.mark.parametrize(("source", "recursive"), [("top", True), ("top/*", False)])
    def test_a_download_asks_nothing_that_its_listings_said(
        self, register, tmp_path, source, recursive
    ):
        store = register("watched", WatchedStore())
        for name in ("top/a", "top/b"):
            store.put(name, b"x", None)
        to_fsspec("watched").get(source, f"{tmp_path}/copy/", recursive)
        assert sorted(os.listdir(tmp_path / "copy")) == ["a", "b"]
        assert (store.counts["list"], store.counts["stat"]) == (1, 0)

    def test_a_download_does_not_drop_a_file_that_is_a_directory_too(self, gcs_url, tmp_path):
        for name in ("top/a", "top/a/b"):
            locate(f"{gcs_url}/{name}").write(b"x")
        with pytest.raises(errors.FailedPreconditionError, match="directory"):
            to_fsspec("gs").get(f"{gcs_url}/top", f"{tmp_path}/copy", recursive=True)

    def test_find_does_not_name_a_root_that_has_no_name(self, register):
        register("watched", WatchedStore()).put("a/b", b"x", None)
        assert to_fsspec("watched").find("", withdirs=True) == ["a", "a/b"]

    @pytest.mark.parametrize("maxdepth", [None, 2])
    def test_a_trailing_slash_spares_files(self, memory_url, maxdepth):
        for name in ("file", "directory/file"):
            locate(f"{memory_url}/{name}").write(b"x")
        to_fsspec("memory").rm(f"{memory_url}/*/", recursive=True, maxdepth=maxdepth)
        assert gfile.listdir(memory_url) == ["file"]

    def test_transactions(self, memory_url):
        filesystem = to_fsspec("memory")
        with filesystem.transaction:
            filesystem.pipe(f"{memory_url}/kept", b"0123")
            assert not filesystem.exists(f"{memory_url}/kept")
        with pytest.raises(ZeroDivisionError), filesystem.transaction:
            filesystem.write_text(f"{memory_url}/lost", "x")
            raise ZeroDivisionError
        assert gfile.listdir(memory_url) == ["kept"]
        assert filesystem.cat_file(f"{memory_url}/kept", -3, 9) == b"123"

    @pytest.mark.parametrize("method", ["exists", "isdir", "isfile", "find", "glob", "ls"])
    def test_a_refusal_is_never_taken_for_absence(self, register, method):
        def refuse(*request):
            raise errors.PermissionDeniedError("refused")

        register("watched", WatchedStore()).before = refuse
        with pytest.raises(PermissionError):
            getattr(to_fsspec("watched"), method)("directory")

    @pytest.mark.parametrize("recursive", [False, True])
    def test_what_a_listing_said_is_not_asked_again(self, register, tmp_path, recursive):
        store, filesystem = register("watched", WatchedStore()), to_fsspec("watched")
        names = [f"{number:02}.bin" for number in range(40)]
        for name in names:
            store.put(f"top/{name}", b"x", None)
        filesystem.get("top/*.bin", f"{tmp_path}/", recursive=recursive)
        filesystem.copy("top/*.bin", "copies/", recursive=recursive)
        filesystem.rm("top/*.bin", recursive=recursive)
        assert store.counts["stat"] < 20
        assert sorted(os.listdir(tmp_path)) == gfile.listdir("watched://copies") == names
        assert not filesystem.exists("top/00.bin")

    def test_listed_names_cannot_lead_outside_the_target(self, register, tmp_path):
        register("watched", WatchedStore()).put("top/../../escaped", b"x", None)
        with pytest.raises(errors.InvalidArgumentError, match="not a safe name"):
            to_fsspec("watched").get("top", str(tmp_path / "a/b"), recursive=True)
        assert os.listdir(tmp_path) == []


class TestMoving:
    FILES = ("top/a", "top/sub/a", "top/sub/deep/b")

    @pytest.fixture
    def move(self, store_url):
        """Plants `FILES`, each holding its name, and gives `mv` for names relative to them."""
        for name in self.FILES:
            gfile.makedirs(f"{store_url}/{posixpath.dirname(name)}")
            locate(f"{store_url}/{name}").write(name.encode())

        def full(names):
            return f"{store_url}/{names}" if isinstance(names, str) else list(map(full, names))

        filesystem = to_fsspec(locate(store_url).scheme or "file")
        return lambda source, target, **how: filesystem.mv(full(source), full(target), **how)

    def contents(self, url):
        files = [f"{top}/{name}" for top, _, names in gfile.walk(url) for name in names]
        return {file.removeprefix(f"{url}/"): gfile.GFile(file).read() for file in files}

    def test_onto_or_into_itself_changes_nothing(self, move, store_url):
        for source, target in [("top/a", "top"), ("top/sub", "top/"), ("top/*", "top")]:
            move(source, target, recursive=True)
        for source, target in [
            ("top", "top/sub"),
            ("top/*", "top/sub/"),
            (["top/a", "top/sub/a"], "new/"),
            (["top/a", "top/sub/a"], ["top/sub/a", "new"]),
        ]:
            with pytest.raises(errors.InvalidArgumentError):
                move(source, target, recursive=True)
        with pytest.raises(errors.FailedPreconditionError, match="recursive"):
            move("top", "new")
        assert self.contents(store_url) == {name: name for name in self.FILES}

    def test_only_what_was_copied_is_deleted(self, move, store_url):
        move("top", "new/", recursive=True, maxdepth=1)
        move(["top/sub"], ["other"], recursive=True)
        expected = {name: name for name in self.FILES[1:]} | {"new/a": "top/a"}
        assert self.contents(store_url) == expected

    @pytest.mark.parametrize("source", ["top", "top/*"])
    @pytest.mark.parametrize("contents", [b"", b"a file too"])
    def test_a_key_that_is_also_a_prefix_moves_with_what_is_below(self, gcs_url, source, contents):
        for name, data in {"top/a": contents, "top/a/x": b"x", "top/b": b"b"}.items():
            locate(f"{gcs_url}/{name}").write(data)
        to_fsspec("gs").mv(f"{gcs_url}/{source}", f"{gcs_url}/new", recursive=True)
        assert gfile.listdir(gcs_url) == ["new"]
        assert gfile.GFile(f"{gcs_url}/new/a/x").read() == "x"
        assert gfile.stat(f"{gcs_url}/new/a").length == len(contents)

    def test_a_whole_tree(self, move, store_url):
        move("top", "new", recursive=True)
        assert self.contents(store_url) == {f"new{name[3:]}": name for name in self.FILES}
        assert not gfile.exists(f"{store_url}/top")


@pytest.mark.parametrize("compression", ["gzip", "bz2", "xz", "zip", "infer"])
@pytest.mark.parametrize(("mode", "data"), [("b", b"contents"), ("t", "é\n")])
def test_a_compressed_file_is_published_whole_or_not_at_all(memory_url, compression, mode, data):
    filesystem, url = to_fsspec("memory"), f"{memory_url}/file.gz"
    with filesystem.open(url, f"w{mode}", compression=compression) as file:
        file.write(data)
    failing = filesystem.open(url, f"w{mode}", compression=compression)
    with pytest.raises(ZeroDivisionError), failing:
        failing.write(data * 2)
        raise ZeroDivisionError
    with filesystem.open(url, f"r{mode}", compression=compression) as file:
        assert file.read() == data


class TestSecretsInUrls:
    def assert_hidden(self, url):
        for action in (gfile.stat, gfile.listdir, lambda url: gfile.GFile(url).read(), tq.load):
            with pytest.raises(errors.OpError) as caught:
                action(url)
            shown = [*traceback.format_exception(caught.value), repr(gfile.GFile(url))]
            assert "hunter2" not in f"{shown} {caught.value.url}"

    @pytest.mark.parametrize("start", ["s3://", "s3:/", "gs://", "hdfs://", "ftp://", "unknown://"])
    @pytest.mark.parametrize("password", ["hunter2", "a/b+hunter2", "a@'hunter2"])
    def test_a_password(self, start, password):
        url = f"{start}me:{password}@127.0.0.1/file"
        with pytest.raises(errors.InvalidArgumentError, match="holds a password"):
            locate(url)
        self.assert_hidden(url)
        assert "hunter2" not in repr(errors.NotFoundError(f"no {url!r}"))

    def test_a_signed_query_is_sent_and_never_shown(self, s3_server, s3_url):
        locate(f"{s3_url}/file").write(b"signed")
        wanted = {"Bucket": s3_url.removeprefix("s3://"), "Key": "file"}
        signed = s3_server.client().generate_presigned_url("get_object", wanted)
        assert gfile.GFile(signed).read() == "signed"
        for server in (s3_server.endpoint, f"http://127.0.0.1:{servers.free_port()}"):
            self.assert_hidden(f"{server}/bucket/missing?Expires=1&Signature=a/hunter2")
        self.assert_hidden(f"{s3_url}/missing?X-Amz-Signature=hunter2")

    @pytest.mark.parametrize("url", ["hdfs://host:8020/a@b", "abfs://a@b/c", "s3://bucket/a?.txt"])
    def test_other_urls_are_shown_as_they_are(self, url):
        assert str(errors.NotFoundError(f"no {url!r}")) == f"no {url!r}"
