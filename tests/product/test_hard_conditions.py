"""A full disk, a read-only directory, Ctrl-C, and names that were made to do harm."""

import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from click.testing import CliRunner

import tensorquay as tq
from support import faulty_proxy
from support.trees import assert_same
from tensorquay import core
from tensorquay.cli import main

OLD = {"w": np.arange(5)}
HOSTILE = ["../../escape", "/tmp/absolute", "\x1b]0;title\x07\x1b[2J", "line\r\nbreak", "\u202egnp"]
# Root ignores permissions, so becomes someone else, once everything has been imported.
RESTRICTED = """
    import os, resource, sys, numpy as np, tensorquay as tq
    from tensorquay.cli import main
    def job(target):
        if sys.argv[2] == "save":
            return tq.save(target + "/ckpt", np.ones(1 << 20))
        if sys.argv[2] == "export":
            return tq.saved_model.save(module, target + "/model", serve, overwrite=True)
        if sys.argv[2] == "run":
            arguments = ["run", "memory://big/model", "-o", target + "/file.npz"]
            return main(arguments, standalone_mode=False)
        name = {"cp": "file", "convert": "ckpt"}[sys.argv[2]]
        flags = ["--overwrite"] * (sys.argv[2] == "convert")
        arguments = [sys.argv[2], *flags, f"memory://big/{name}", f"{target}/{name}"]
        main(arguments, standalone_mode=False)
    tq.save("memory://big/ckpt", np.ones(1 << 20))
    tq.fs.locate("memory://big/file").write(bytes(8 << 20))
    if sys.argv[2] in ("export", "run"):
        module = tq.core.Module()
        module.w = tq.core.Variable(np.ones(1 << 20))
        serve = tq.core.function(lambda: module.w, [])
        tq.saved_model.save(module, "memory://big/model", serve)
    os.chdir(sys.argv[1])
    job("memory://rehearsal")
    if sys.argv[3] == "full":
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    elif os.getuid() == 0:
        os.setuid(65534)
    job(".")
"""


@pytest.mark.parametrize("job", ["save", "cp", "convert", "export", "run"])
@pytest.mark.parametrize(
    ("condition", "cause"), [("full", "File too large"), ("read-only", "Permission denied")]
)
def test_a_disk_that_takes_no_more_loses_nothing(job, condition, cause, tmp_path, python):
    tq.save(tmp_path / "ckpt", OLD)
    (tmp_path / "file").write_text("old")
    tq.saved_model.save(core.Module(), tmp_path / "model", core.function(lambda: 7, []))
    before = sorted(tmp_path.rglob("*"))
    for path in (tmp_path, *before):
        path.chmod(0o555 if condition == "read-only" else 0o755)
    result = python(RESTRICTED, tmp_path, job, condition)
    assert result.returncode == 1
    assert cause in result.stderr.splitlines()[-1]
    assert sorted(tmp_path.rglob("*")) == before
    assert (tmp_path / "file").read_text() == "old"
    assert_same(tq.load(tmp_path / "ckpt"), OLD)
    assert tq.saved_model.load(tmp_path / "model").signatures["serving_default"]() == {
        "output_0": 7
    }


@pytest.mark.parametrize(
    ("command", "method"),
    [
        ("verify {0}/big", "GET"),
        ("diff {0}/big {0}/big", "GET"),
        ("cat {0}/big.data-00000-of-00001", "GET"),
        ("cp {0}/big.data-00000-of-00001 {1}/copy", "GET"),
        ("cp {1}/big.data-00000-of-00001 {0}/copy", "PUT"),
        ("convert --overwrite {1}/big {0}/old", "PUT"),
        ("convert {0}/big {1}/copy.safetensors", "GET"),
        ("strip --drop b {0}/big {1}/copy", "GET"),
    ],
)
def test_ctrl_c_in_a_stalled_transfer_ends_it_cleanly(command, method, s3_url, s3_proxy, tmp_path):
    for directory in (s3_url, tmp_path):
        tq.save(f"{directory}/big", {"a": np.ones(2 << 20), "b": np.ones(9)})
    tq.save(f"{s3_url}/old", OLD)
    listings = [sorted(tq.gfile.listdir(directory)) for directory in (s3_url, tmp_path)]
    stalled = threading.Event()

    def stall(exchange):
        stalled.set()
        faulty_proxy.stall(exchange)

    def moves_data(request):
        return request.method == method and (".data-" in request.path or "copy" in request.path)

    s3_proxy.inject(stall, moves_data, times=None)
    arguments = [sys.executable, "-m", "tensorquay", *command.format(s3_url, tmp_path).split()]
    # With timeouts of an hour, only the interrupt can end it.
    environment = {**os.environ, "S3_REQUEST_TIMEOUT_MSEC": "3600000"}
    with subprocess.Popen(
        arguments,
        env=environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert stalled.wait(60), process.poll() and process.stderr.read()
            process.send_signal(signal.SIGINT)
            message = process.communicate(timeout=40)[1]
        finally:
            process.kill()
    s3_proxy.heal()
    assert (process.returncode, message.split()) == (130, ["tensorquay:", "interrupted"])
    assert [sorted(tq.gfile.listdir(directory)) for directory in (s3_url, tmp_path)] == listings
    assert tq.fs.locate(s3_url).open_uploads() == tq.fs.locate(tmp_path).open_uploads() == []
    assert_same(tq.load(f"{s3_url}/old"), OLD)


@pytest.mark.parametrize(("flags", "status"), [([], 130), (["--jit"], -signal.SIGINT)])
def test_ctrl_c_ends_a_model_that_loops_for_ever(flags, status, tmp_path, python):
    @core.function(input_signature=[core.TensorSpec([])])
    def spin(x):
        return core.while_loop(lambda y: y < 2, lambda y: [core.sin(y)], [x])

    # Only the loop uses this much processor time once the imports are done.
    program = """
        import os, signal, threading, time, jax, tensorquay.cli.running
        from tensorquay.cli import main
        def interrupt(after):
            while time.process_time() < after:
                time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt, args=[time.process_time() + 1.5], daemon=True).start()
        main()
    """
    model = tq.saved_model.save(core.Module(), tmp_path, spin)
    assert python(program, "run", model, "1", *flags).returncode == status


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path, python):
    prefix = tq.save(tmp_path / "ckpt", {"重み": np.zeros(2)})
    result = python("-m", "tensorquay", "inspect", prefix, PYTHONIOENCODING="cp1252")
    assert r"\u91cd\u307f" in result.stdout, result.stderr


@pytest.mark.parametrize("name", HOSTILE[:2])
def test_an_npz_gets_no_member_that_unzips_elsewhere(name, tmp_path):
    prefix = tq.save(tmp_path / "ckpt", {name: np.zeros(2)})
    result = CliRunner().invoke(main, ["convert", prefix, str(tmp_path / "copy.npz")])
    assert result.exit_code == 1
    assert "cannot hold a tensor named" in result.output
    assert not (tmp_path / "copy.npz").exists()


@pytest.mark.parametrize("target", ["copy", "copy.safetensors"])
def test_hostile_tensor_names_stay_names(target, tmp_path):
    folder = tmp_path / "a" / "b"
    prefix = tq.save(folder / "ckpt", {name: np.full(2, n) for n, name in enumerate(HOSTILE)})
    other = tq.save(folder / "other", {HOSTILE[2]: np.zeros(2, int)})
    outputs = [
        CliRunner().invoke(main, arguments, color=True)
        for arguments in (
            ["convert", prefix, str(folder / target)],
            ["inspect", str(folder / target)],
            ["diff", other, str(folder / target)],
            ["strip", "--drop", "\x1b[2Jabsent", prefix, str(folder / "stripped")],
        )
    ]
    assert [result.exit_code for result in outputs] == [0, 0, 1, 1], outputs[0].output
    assert all(result.output.replace("\n", "").isprintable() for result in outputs)
    assert {path.parent for path in tmp_path.rglob("*") if path.is_file()} == {folder}
    assert sorted(array[0] for array in tq.load(folder / target).values()) == list(range(5))


def test_a_tensor_gets_only_one_new_name(tmp_path):
    arguments = [tq.save(tmp_path / "ckpt", OLD), str(tmp_path / "copy.npz")]
    result = CliRunner().invoke(main, ["convert", *arguments, "--rename=w=a", "--rename=w=b"])
    assert (result.exit_code, "two new ones" in result.output) == (2, True)
