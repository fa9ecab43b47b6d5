"""Copying and deleting files and trees."""

import errno
import os
import random
import stat
from pathlib import Path

import pytest
from fsspec.implementations.dirfs import DirFileSystem

from support.watched_store import WatchedStore
from tensorquay_fs import Ability, Stat, errors, gfile, locate, to_fsspec
from tensorquay_fs.backend import MIB
from tensorquay_fs.transfer import progress
from tensorquay_fs.transfer.listing import list_tree

FILES = {
    "empty": b"",
    "a b/ü#?[1]": b"odd",
    "a b/deep/er/file": b"deep",
    "medium": random.Random(1).randbytes(300_000),
    "large": random.Random(2).randbytes(17 * MIB),
}


def plant(root):
    for name, data in FILES.items():
        file = locate(f"{root}/{name}")
        file.parent.make_directories()
        file.write(data)
    gfile.makedirs(f"{root}/nothing/here")
    return root


def harvest(root):
    assert gfile.listdir(f"{root}/nothing/here") == []
    return {
        f"{top}/{name}".removeprefix(f"{root}/"): locate(f"{top}/{name}").read()[0]
        for top, _, names in gfile.walk(root)
        for name in names
    }


def test_a_tree_survives_a_trip_through_every_kind_of_store(
    local_url, s3_url, memory_url, register
):
    register("serial", WatchedStore(without=Ability.PARALLEL_PARTS))
    stops = [plant(f"{local_url}/a"), f"{s3_url}/b", f"{s3_url}/c", "serial://d", memory_url]
    stops.append(f"{local_url}/new/e")
    for source, target in zip(stops, stops[1:], strict=False):  # noqa: RUF007
        seen = []
        with progress.watch(lambda done, total, seen=seen: seen.append((done, total))):
            gfile.copytree(source, target)
        assert seen[-1] == (sum(map(len, FILES.values())),) * 2
        gfile.rmtree(source)
        assert not gfile.exists(source)
    assert harvest(stops[-1]) == FILES


def test_within_a_store_no_bytes_travel(register):
    store = register("watched", WatchedStore())
    plant("watched://a")
    store.counts.clear()
    gfile.copytree("watched://a", "watched://b")
    gfile.copy("watched://a/large", "watched://c")
    assert (store.counts["read"], store.counts["write"]) == (0, 0)
    assert harvest("watched://b") == FILES


def test_a_clash_is_found_before_anything_is_copied(memory_url, tmp_path):
    (tmp_path / "medium").write_bytes(b"kept")
    with pytest.raises(errors.AlreadyExistsError, match="medium"):
        gfile.copytree(plant(memory_url), tmp_path)
    assert os.listdir(tmp_path) == ["medium"]
    gfile.copytree(memory_url, tmp_path, overwrite=True)
    assert harvest(str(tmp_path)) == FILES


def test_a_tree_can_be_copied_into_itself(local_url):
    gfile.copytree(plant(local_url), f"{local_url}/backup")
    assert harvest(f"{local_url}/backup") == FILES


@pytest.mark.parametrize(
    "path", ["top/../escaped", "top/a/../../escaped", "top//tmp/x", "/tmp/x", "other/x", "top/a\0"]
)
def test_listed_names_cannot_lead_outside_the_target(register, tmp_path, path):
    store = register("watched", WatchedStore())
    store.put("top/fine", b"", None)
    store.abilities |= Ability.RECURSIVE_LIST
    store.list_recursive = lambda _: [Stat("top/fine"), Stat(path)]
    with pytest.raises(errors.InvalidArgumentError, match="not a safe name"):
        gfile.copytree("watched://top", tmp_path / "target")
    assert os.listdir(tmp_path) == []


def test_keys_that_no_url_reaches_are_refused_by_copy_and_deleted(moto, register, tmp_path):
    register("moto", "s3", **moto.options)
    bucket = moto.new_bucket()
    for key in ("top/../escaped", "top//doubled", "top/fine", "topic"):
        moto.client().put_object(Bucket=bucket, Key=key, Body=b"x")
    with pytest.raises(errors.InvalidArgumentError, match="not a safe name"):
        gfile.copytree(f"moto://{bucket}/top", tmp_path / "target")
    assert os.listdir(tmp_path) == []
    gfile.rmtree(f"moto://{bucket}/top")
    assert gfile.listdir(f"moto://{bucket}") == ["topic"]


def test_a_copy_follows_links_but_not_in_circles(tmp_path, memory_url):
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/linked").symlink_to(plant(f"{tmp_path}/real"))
    gfile.copytree(tmp_path / "tree", memory_url)
    assert harvest(f"{memory_url}/linked") == FILES
    (tmp_path / "real/back").symlink_to(tmp_path / "tree")
    with pytest.raises(errors.FailedPreconditionError, match="leads to a directory that holds it"):
        gfile.copytree(tmp_path / "tree", f"{memory_url}/again")


def test_deleting_a_tree_clears_hidden_uploads(tmp_path):
    root = locate(plant(f"{tmp_path}/tree"))
    for name in ("crashed", "a b/deep/crashed"):
        root.backend.create((root / name).path, None, None)
    gfile.rmtree(root)
    assert os.listdir(tmp_path) == []


def test_a_failed_deletion_is_reported_and_a_failed_move_keeps_the_source(register):
    def refuse(kind, *details):
        if kind in ("copy", "delete") and details[0].endswith("medium"):
            raise errors.PermissionDeniedError("refused")

    store = register("watched", WatchedStore())
    plant("watched://a")
    store.before = refuse
    with pytest.raises(errors.PermissionDeniedError):
        gfile.rename("watched://a", "watched://b")
    assert harvest("watched://a") == FILES
    with pytest.raises(errors.PermissionDeniedError):
        gfile.rmtree("watched://a")


@pytest.mark.parametrize("url", ["watched://", ".", "..", "inner/.."])
def test_a_root_is_never_deleted(register, tmp_path, monkeypatch, url):
    register("watched", WatchedStore())
    (tmp_path / "a/b/inner").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "a/b")
    with pytest.raises(errors.InvalidArgumentError, match="refusing"):
        gfile.rmtree(url)
    assert Path("inner").is_dir()


@pytest.mark.parametrize("store", ["moto_url", "gcs_url"])
def test_an_empty_object_does_not_hide_the_directory_of_its_name(request, store, tmp_path):
    root = request.getfixturevalue(store)
    for key, data in {"run": b"", "run/a": b"", "run/a/b/c": b"x", "run/empty": b""}.items():
        locate(f"{root}/{key}").write(data)
    assert gfile.isdir(f"{root}/run") and not gfile.isdir(f"{root}/run/empty")
    assert next(gfile.walk(f"{root}/run"))[1:] == (["a"], ["empty"])
    gfile.copytree(root, tmp_path)
    assert (tmp_path / "run/a/b/c").read_bytes() == b"x"
    gfile.rename(f"{root}/run", f"{root}/moved")
    assert gfile.listdir(root) == ["moved"]
    locate(f"{root}/moved").write(b"")
    gfile.rmtree(f"{root}/moved")
    assert gfile.listdir(root) == []


@pytest.mark.parametrize("topdown", [True, False])
def test_a_wide_remote_walk_keeps_its_order_and_each_directorys_own_error(register, topdown):
    def refuse_one(kind, *details):
        if kind == "list" and details == ("top/07/inner",):
            raise errors.PermissionDeniedError("refused")

    store, seen, expected = register("watched", WatchedStore()), [], []
    for number in range(20):
        store.put(f"top/{number:02}/inner/file", b"x", None)
        visits = [f"{number:02}", "refused" if number == 7 else "inner"]
        expected += visits if topdown else visits[::-1]
    store.before = refuse_one
    for top, _, _ in gfile.walk("watched://top", topdown, lambda _: seen.append("refused")):
        seen.append(top.rpartition("/")[2])
    assert seen == (["top", *expected] if topdown else [*expected, "top"])


def test_a_remote_walk_sees_what_its_own_loop_changed(register):
    store, seen = register("watched", WatchedStore()), []
    for name in ("top/a/file", "top/b/old"):
        store.put(name, b"x", None)
    for top, _, names in gfile.walk("watched://top"):
        seen += names
        if top.endswith("/a"):
            gfile.rename("watched://top/b/old", "watched://top/b/new")
    assert seen == ["file", "new"]


@pytest.mark.parametrize("store", ["moto_url", "gcs_url"])
@pytest.mark.parametrize("page", [1000, 4])
def test_a_walk_from_one_listing_agrees_with_one_by_directory(request, monkeypatch, store, page):
    def by_directory(directory):
        names = sorted(name for name in directory.names() if name[0] not in ("", "."))
        inner = [name for name, is_directory in names if is_directory]
        yield directory.url, inner, [name for name, is_directory in names if not is_directory]
        for name in inner:
            yield from by_directory(directory / name)

    root = locate(request.getfixturevalue(store)) / "top"
    keys = ["a/b/c", "a-1", "both", "both/x", "mark/", "mark/in/", "odd//x", "odd/./x", "ü #/?"]
    for key, data in {**dict.fromkeys(keys, b"x"), "a": b"", "a/b/empty": b""}.items():
        (root / key).write(b"" if key.endswith("/") else data)
    expected, scans, scan = list(by_directory(root)), [], root.backend.scan
    monkeypatch.setattr("tensorquay_fs.remote.buckets._PAGE", page)
    monkeypatch.setattr(root.backend, "scan", lambda *a, **k: scans.append(a) or scan(*a, **k))
    assert list(gfile.walk(root)) == expected
    assert len(scans) == (1 if page > len(keys) else 1 + len(expected))
    assert list(gfile.walk(root / "a-1")) == list(gfile.walk(root / "missing")) == []
    assert list(gfile.walk(root / "mark/in")) == [(f"{root}/mark/in", [], [])]


@pytest.mark.parametrize("store", ["moto_url", "gcs_url"])
def test_rmtree_of_a_file_spares_the_directory_of_its_name(request, store):
    root = locate(request.getfixturevalue(store))
    for key in ("both", "both/x"):
        (root / key).write(b"x")
    gfile.makedirs(root / "both/deep/er")
    gfile.rmtree(root / "both")
    assert gfile.listdir(root / "both") == ["deep", "x"]
    gfile.rmtree(root / "both")
    assert list_tree(root) == []
    with pytest.raises(errors.NotFoundError, match="both"):
        gfile.rmtree(root / "both")


def test_a_file_is_no_source_and_no_target_of_a_tree(store_url):
    locate(file := f"{store_url}/file").write(b"x")
    gfile.makedirs(f"{store_url}/empty")
    for ends in [(file, f"{store_url}/new"), (f"{store_url}/empty", file)]:
        for overwrite in (False, True):
            with pytest.raises(errors.FailedPreconditionError, match="file' is a file, not a dir"):
                gfile.copytree(*ends, overwrite)
    with pytest.raises(errors.NotFoundError, match="missing"):
        gfile.copytree(f"{store_url}/missing", f"{store_url}/new")
    assert gfile.listdir(store_url) == ["empty", "file"]


def test_a_copied_tree_is_synced_after_its_last_name_changes(tmp_path, monkeypatch):
    def record(descriptor):
        found = os.fstat(descriptor)
        is_directory = stat.S_ISDIR(found.st_mode)
        synced[found.st_ino] = sorted(os.listdir(descriptor)) if is_directory else found.st_size

    source, synced = plant(f"{tmp_path}/source"), {}
    monkeypatch.setattr(os, "fsync", record)
    gfile.copytree(source, tmp_path / "copy")
    for path in [tmp_path, tmp_path / "copy", *(tmp_path / "copy").rglob("*")]:
        contents = sorted(os.listdir(path)) if path.is_dir() else path.stat().st_size
        assert synced.get(path.stat().st_ino, []) == contents, path


def test_a_copy_defers_only_its_own_syncs_and_reports_their_failure(tmp_path, monkeypatch):
    def write_meanwhile(done, _):
        if done:
            with progress.watch(None):
                locate(tmp_path / "other").write(b"")

    def sync_directory(path):
        synced.append(path)
        if path == str(tmp_path / "target"):
            raise OSError(errno.EIO, "broken")

    for name in ("source", "target"):
        (tmp_path / name).mkdir()
    (tmp_path / "source/file").write_bytes(b"x")
    synced = []
    monkeypatch.setattr("tensorquay_fs.system.sync_directory", sync_directory)
    with (
        progress.watch(write_meanwhile),
        pytest.raises(errors.UnknownError, match=r"target.*broken"),
    ):
        gfile.copytree(tmp_path / "source", tmp_path / "target")
    assert synced == [str(tmp_path), str(tmp_path / "target")]


def test_links_are_followed_behind_a_wrapping_filesystem(tmp_path, register):
    register("inside", "fsspec", filesystem=DirFileSystem(str(tmp_path)))
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/linked").symlink_to(plant(f"{tmp_path}/real"))
    found = to_fsspec("inside").find("tree")
    assert found == sorted(f"tree/linked/{name}" for name in FILES)


@pytest.mark.parametrize("victim", ["000", "070", "119"])
@pytest.mark.parametrize("call", ["replace", "utime"])
def test_a_failure_among_many_small_copies_is_raised_and_leaves_whole_files(
    tmp_path, monkeypatch, memory_url, victim, call
):
    def failing(file, *arguments, **options):
        if f".{victim}." in str(file):
            raise KeyboardInterrupt if call == "utime" else OSError(errno.ENOSPC, "full")
        return real(file, *arguments, **options)

    for name in map("{:03}".format, range(120)):
        locate(f"{memory_url}/{name}").write(name.encode())
    real = getattr(os, call)
    monkeypatch.setattr(os, call, failing)
    with pytest.raises(KeyboardInterrupt if call == "utime" else errors.ResourceExhaustedError):
        gfile.copytree(memory_url, tmp_path)
    assert all(file.read_text() == file.name != victim for file in tmp_path.iterdir())
