"""`ls`, `cat`, `cp`, `rm` and `doctor`."""

import json
import os
import pty
import subprocess
import sys
import termios

import numpy as np
import pytest
from click.testing import CliRunner

import tensorquay as tq
from support import servers
from support.watched_store import WatchedStore
from tensorquay.cli import main
from tensorquay_fs import errors, gfile, locate


def run(*arguments, fails=None):
    result = CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == (1 if fails else 0), result.output
    if fails:
        assert fails in result.stderr
        assert result.stderr.count("\n") == 1
    return result.stdout


@pytest.fixture
def tree(store_url):
    for name in ("a.txt", "b.txt", "inner/[c].bin"):
        file = locate(f"{store_url}/tree/{name}")
        file.parent.make_directories()
        file.write(name.encode())
    return f"{store_url}/tree"


def files(root):
    listed = json.loads(run("ls", "-r", "--json", root))
    return [item["url"].removeprefix(f"{root}/") for item in listed if not item["is_directory"]]


def test_ls(tree):
    assert run("ls", f"{tree}/").split() == [
        f"{tree}/{name}" for name in ("a.txt", "b.txt", "inner/")
    ]
    assert run("ls", f"{tree}/b*").split() == [f"{tree}/b.txt"]
    assert run("ls", "-r", f"{tree}/b.txt").split() == [f"{tree}/b.txt"]
    run("ls", "-r", f"{tree}/missing", fails="missing")
    assert run("ls", "-l", f"{tree}/a.txt").splitlines()[1].split()[:2] == ["5", "B"]
    assert files(tree) == ["a.txt", "b.txt", "inner/[c].bin"]
    run("ls", f"{tree}/missing*", fails="missing*")


def test_names_cannot_steer_the_terminal(memory_url):
    locate(f"{memory_url}/\x1b[2J\n").write(b"")
    for options in ([], ["-l"], ["--json"]):
        assert "\x1b" not in run("ls", *options, memory_url)
        assert "[2J" in run("ls", *options, memory_url)


def test_cat(tree):
    assert run("cat", f"{tree}/*.txt", f"{tree}/inner/[c].bin") == "a.txtb.txtinner/[c].bin"
    run("cat", f"{tree}/missing", fails="missing")


def test_cp_places_things_as_the_shell_command_does(tree, memory_url):
    run("cp", f"{tree}/a.txt", f"{memory_url}/renamed")
    run("cp", f"{tree}/*.txt", f"{memory_url}/new/")
    run("cp", "-r", f"{tree}/inner", f"{memory_url}/copy")
    run("cp", "-r", f"{tree}/inner/", f"{memory_url}/copy")
    run("cp", "-r", f"{tree}/inner/.", f"{memory_url}/new")
    expected = ["copy/[c].bin", "copy/inner/[c].bin", "new/[c].bin", "new/a.txt", "new/b.txt"]
    assert files(memory_url) == [*expected, "renamed"]


def test_cp_refuses_what_would_lose_a_file(tree):
    run("cp", f"{tree}/inner", f"{tree}/copy", fails="add -r")
    run("cp", f"{tree}/*.txt", f"{tree}/one", fails="not a directory")
    run("cp", f"{tree}/a.txt", f"{tree}/a.txt", f"{tree}/inner", fails="same name")
    run("cp", "-n", f"{tree}/a.txt", f"{tree}/b.txt", fails="already exists")
    run("cp", "-r", f"{tree}/inner", f"{tree}/b.txt", fails="is a file")
    assert run("cat", f"{tree}/b.txt") == "b.txt"


def test_cp_shows_progress_on_a_terminal(tmp_path):
    (tmp_path / "file").write_bytes(bytes(1000))
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    command = [sys.executable, "-m", "tensorquay", "cp", tmp_path / "file", tmp_path / "copy"]
    subprocess.run(
        command, stderr=terminal, check=True, env={**os.environ, "TQDM_MININTERVAL": "0"}
    )
    assert "copying: 100%" in os.read(screen, 10_000).decode()


def test_rm(tree):
    run("rm", tree, fails="add -r")
    run("rm", f"{tree}/missing", fails="missing")
    run("rm", "-f", f"{tree}/missing", f"{tree}/*.txt")
    assert files(tree) == ["inner/[c].bin"]
    run("rm", "-r", tree)
    assert not gfile.exists(tree)


def test_rm_takes_its_arguments_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("real/inner", "other"):
        os.makedirs(name)
    os.symlink("real", "link")
    locate("keep").write(b"x")
    run("rm", "-r", ".", "keep", fails="refusing")
    run("rm", "-r", "link/inner", "link", "other", "missing", fails="missing")
    assert (sorted(os.listdir()), os.listdir("real")) == (["keep", "real"], [])


def test_a_checkpoint_is_copied_between_two_accounts_by_variables_alone(minio, s3_url, python):
    weights = np.arange(3_000_000, dtype=np.float32)
    tq.save(f"{s3_url}/run/model", {"w": weights})
    with servers.minio("otherkey", "othersecret") as other:
        target = f"base://{other.new_bucket()}/run"
        variables = {
            "TENSORQUAY_FS_BASE": "s3",
            "TENSORQUAY_FS_BASE_OPTIONS": json.dumps(other.options),
        }
        result = python("-m", "tensorquay", "cp", "-r", f"{s3_url}/run", target, **variables)
        assert result.returncode == 0, result.stderr
        gfile.rmtree(f"{s3_url}/run")
        program = f"import tensorquay as tq; print(tq.load('{target}/model')['w'].sum(dtype=int))"
        assert int(python(program, **variables).stdout) == weights.sum(dtype=int)


class TestDoctor:
    def test_it_says_what_serves_each_scheme(self, monkeypatch):
        monkeypatch.setenv("TENSORQUAY_FILESYSTEMS", "s3,other")
        monkeypatch.setenv("TENSORQUAY_FS_OTHER", "fsspec")
        monkeypatch.setenv("TENSORQUAY_FS_OTHER_OPTIONS", '{"protocol": "memory"}')
        found = json.loads(run("doctor", "--quick", "--json"))["schemes"]
        assert found["s3"]["served_by"] == f"tensorquay-s3 {tq.__version__}"
        assert found["other"]["served_by"].startswith("fsspec 20")
        assert "TENSORQUAY_FILESYSTEMS lists only" in found["gs"]["reason"]

    @pytest.mark.parametrize(
        ("variable", "value"),
        [
            ("AWS_SECRET_ACCESS_KEY", "hunter2"),
            ("AWS_SESSION_TOKEN", "hunter2"),
            ("AWS_PROFILE", "https://me:hunter2@host/?signature=hunter2"),
            ("TENSORQUAY_FS_S3_OPTIONS", '{"key": "hunter2", "secret": "hunter2"}'),
            ("TENSORQUAY_FS_S3_OPTIONS", '{"dsn": {"odd": ["hunter2"], "pin": "hunter2"}}'),
            ("TENSORQUAY_FS_S3_OPTIONS", '{"endpoint_url": "http://me:hunter2@host"}'),
            ("TENSORQUAY_FS_S3_OPTIONS", '{"secret": "hunter2'),
        ],
    )
    def test_secrets_are_masked(self, monkeypatch, variable, value):
        monkeypatch.setenv(variable, value)
        for options in ([], ["--json"]):
            output = CliRunner().invoke(main, ["doctor", "--quick", *options]).output
            assert variable in output
            assert "hunter2" not in output

    def test_it_tries_a_store_and_leaves_nothing(self, store_url):
        checks = json.loads(run("doctor", "--json", store_url))["checks"]
        assert [check["step"] for check in checks] == ["resolve", "list", "write", "read", "delete"]
        assert gfile.listdir(store_url) == []

    def test_it_says_what_to_fix(self, minio, s3_url, monkeypatch, register):
        def refuse_deletion(kind, *details):
            if kind == "delete":
                raise errors.PermissionDeniedError("refused")

        register("watched", WatchedStore()).before = refuse_deletion
        run("doctor", "watched://folder", fails="need the permission to delete")
        run("doctor", "nonesuch://folder", fails="nothing named 'nonesuch'")
        run("doctor", f"{s3_url}-missing", fails="make the bucket")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        run("doctor", s3_url, fails="Check the credentials")
        monkeypatch.setenv("TENSORQUAY_RETRY_SECONDS", "0")
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{servers.free_port()}")
        run("doctor", s3_url, fails="Check the address")


def test_a_trailing_slash_means_directories(tree):
    run("rm", "-r", f"{tree}/a.txt/", fails="not a directory")
    run("rm", "-r", f"{tree}/*/")
    run("rm", "-r", f"{tree}/*/", fails="*")
    assert files(tree) == ["a.txt", "b.txt"]


def test_a_pattern_never_matches_the_directory_itself(register):
    store = register("watched", WatchedStore())
    for key in ("top/./odd", "top/.hidden", "top/kept"):
        store.put(key, b"x", None)
    run("rm", "-r", "watched://top/.*")
    assert gfile.glob("watched://top/*") == ["watched://top/kept"]
