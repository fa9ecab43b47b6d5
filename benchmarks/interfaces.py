"""Every interface on every store, at a small and a large size, beside that store's own clients."""

import contextlib
import functools
import importlib
import itertools
import os
import random
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import clients, savers, workloads
from benchmarks.clients import FOLDERS, MIB
from benchmarks.timing import timed

SIZES = {"small": 4096, "large": 256 * MIB}
TREE_FILES, DAYS, ROWS = 200, 16, 2_000_000
ENOUGH_SECONDS = 3
"""A job that has taken this long is not repeated."""
QUICK_SECONDS, QUICK_RUNS = 0.2, 11
"""A job that is this quick is timed again, more often."""
LIBRARIES = {"fsspec peer": "PeerFsspec", "pyarrow peer": "PeerArrow"}
INTERFACES = {
    "gfile": ("Gfile", LIBRARIES),
    "fsspec": ("Fsspec", {"fsspec peer": "PeerFsspec"}),
    "pyarrow": ("Arrow", {"pyarrow peer": "PeerArrow"}),
    "TensorFlow": ("TensorFlow", LIBRARIES),
    "command": ("Command", {"fsspec script": "PeerScript"}),
}
"""Our client in `clients`, and the peers that it is compared with."""


def plant_inputs(folder):
    for name, count, size in (("tree", TREE_FILES, 4096), ("large", 1, SIZES["large"])):
        for number in range(count):
            file = Path(folder, name, str(number % FOLDERS), f"{number}.bin")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(os.urandom(size))


class Trial:
    """One client's runs. Each writes to a new name, and reads what the last one wrote."""

    def __init__(self, root, inputs, repeat, *, is_peer=False):
        self.gfile = importlib.import_module("tensorquay").gfile
        self.root, self.inputs, self.repeat, self.is_peer = root, inputs, repeat, is_peer
        self.serials, self.figures = itertools.count(), {}

    def making(self, job, action, parent=None):
        """Time `action(url)`. A peer does not sync what it puts on disk, so that is added."""
        made = []

        def before():
            while made:
                self.gfile.rmtree(made.pop())
            made.append(f"{parent or self.root}/{next(self.serials)}")
            self.gfile.makedirs(made[0])
            os.sync()

        def run():
            action(f"{made[0]}/it")
            if self.is_peer:
                savers.sync(f"{made[0]}/it")

        self.time(job, run, before)
        return f"{made[0]}/it"

    def reading(self, job, action, expected=None):
        def run():
            result = action()
            assert expected is None or result == expected, result

        self.time(job, run)

    def time(self, job, action, before=None):
        self.figures[job] = timed(action, self.repeat, before, enough=ENOUGH_SECONDS)
        if self.figures[job]["seconds"] < QUICK_SECONDS:
            self.figures[job] = timed(action, QUICK_RUNS, before, enough=ENOUGH_SECONDS)


def streams(trial, client):
    for name, size in SIZES.items():
        pieces = [random.randbytes(min(size, MIB)) for _ in range(-(-size // MIB))]
        url = trial.making(f"write {name}", functools.partial(client.write, pieces=pieces))
        trial.reading(f"read {name}", functools.partial(client.read, url), size)


def folders(trial, client):
    for name in ("large", "tree"):
        source = f"{trial.inputs}/{name}"
        upload = functools.partial(client.upload or trial.gfile.copytree, source)
        url = trial.making(f"upload {name}", upload)
        if client.download:
            with tempfile.TemporaryDirectory(dir=trial.inputs) as folder:
                trial.making(f"download {name}", functools.partial(client.download, url), folder)
        else:
            del trial.figures[f"upload {name}"]
    trial.reading("list tree", lambda: client.count(url), TREE_FILES)
    if hasattr(client, "walk"):
        trial.reading("walk tree", lambda: client.walk(url), TREE_FILES)

    def plant():
        trial.gfile.makedirs(url)  # pyarrow cannot delete a directory that GCS only implies.
        trial.gfile.copytree(source, url, overwrite=True)

    url += "-planted"
    trial.time("delete tree", lambda: client.delete(url), plant)


def patterns(trial, client):
    def plant():
        for number in range(FOLDERS):
            trial.gfile.copytree(f"{trial.inputs}/tree/{number}", url, overwrite=True)

    url = f"{trial.root}/flat"
    plant()
    with tempfile.TemporaryDirectory(dir=trial.inputs) as folder:
        download = functools.partial(client.download_matches, f"{url}/*.bin")
        trial.making("download matches", download, folder)
    # The peers for disk and HDFS take no pattern in `rm`.
    if not trial.is_peer or clients.scheme_of(url) in ("s3", "gs"):
        trial.time("delete matches", lambda: client.delete(f"{url}/*.bin"), plant)


def datasets(trial, client):
    rng = np.random.default_rng(0)
    columns = {f"x{n}": rng.random(ROWS) for n in range(8)}
    table = importlib.import_module("pyarrow").table(
        {"day": np.arange(ROWS) * DAYS // ROWS, **columns}
    )
    url = trial.making("write Parquet", functools.partial(client.write_dataset, table=table))
    trial.reading("read Parquet", lambda: client.read_dataset(url, ["x1", "x5"]), ROWS)


def time_files(class_name, root, inputs, repeat):
    client = getattr(clients, class_name)(root)
    trial = Trial(root, inputs, repeat, is_peer=class_name.startswith("Peer"))
    needs = {
        streams: "open",
        folders: "upload",
        patterns: "download_matches",
        datasets: "read_dataset",
    }
    for jobs, method in needs.items():
        if hasattr(client, method):
            jobs(trial, client)
    trial.gfile.rmtree(root)
    return trial.figures


def time_state(interface, root, inputs, repeat):
    """Checkpoints and SavedModels of each size, in a few tensors."""
    trial = Trial(root, inputs, repeat)
    for name, size in SIZES.items():
        tree = {f"w{n}": workloads.filled(size // 32, n) for n in range(8)}
        {"API": by_api, "command": by_command, "TensorFlow": by_tensorflow}[interface](
            trial, name, tree
        )
    trial.gfile.rmtree(root)
    return trial.figures


def model_of(tree, tf):
    model = tf.Module()
    model.weights = [tf.Variable(array) for array in tree.values()]
    model.serve = tf.function(
        lambda at: {"sum": sum(tf.gather(weight, at) for weight in model.weights)},
        input_signature=[tf.TensorSpec([None], tf.int64)],
    )
    return model


def by_api(trial, size, tree):
    import tensorquay as tq

    def save_step(url):
        with tq.CheckpointManager(url) as manager:
            manager.save(1, tree)

    def restore():
        with tq.CheckpointManager(run, read_only=True) as manager:
            return len(manager.restore())

    prefix = trial.making(f"save {size}", lambda url: tq.save(url, tree))
    trial.reading(f"load {size}", lambda: len(tq.load(prefix)), len(tree))
    run = trial.making(f"save step {size}", save_step)
    trial.reading(f"load step {size}", restore, len(tree))
    model = model_of(tree, tq.core)
    url = trial.making(
        f"save model {size}", lambda url: tq.saved_model.save(model, url, model.serve)
    )
    serve = lambda: tq.saved_model.load(url).signatures["serving_default"](at=[0])  # noqa: E731
    trial.reading(f"load model {size}", serve)


def by_command(trial, size, tree):
    import tensorquay as tq

    run, model = clients.Command(trial.root).run, model_of(tree, tq.core)
    prefix, exported = tq.save(f"{trial.root}/{size}/ckpt", tree), f"{trial.root}/{size}/model"
    tq.saved_model.save(model, exported, model.serve)
    trial.reading(f"inspect {size}", lambda: run("inspect", prefix))
    trial.reading(f"verify {size}", lambda: run("verify", prefix))
    trial.reading(f"run {size}", lambda: run("run", exported, "at=[0]"))
    copy = trial.making(f"convert {size}", lambda url: run("convert", prefix, url))
    trial.reading(f"diff {size}", lambda: run("diff", prefix, copy))
    trial.making(f"strip {size}", lambda url: run("strip", "--drop", "w0", prefix, url))


def by_tensorflow(trial, size, tree):
    clients.TensorFlow(trial.root)
    saver = savers.TensorFlow(tree)
    prefix = trial.making(f"save {size}", saver.save)
    trial.reading(f"load {size}", lambda: saver.load_into(prefix))


def warm_up(root, inputs):
    """Hadoop's servers are slow until Java has compiled them, which would cost whoever is first."""
    client = clients.Gfile(root)
    client.upload(f"{inputs}/tree", root)
    for _ in range(3000):
        client.read(f"{root}/0/0.bin")
        client.gfile.listdir(f"{root}/0")
    client.delete(root)


def yardstick(job):
    """Return the file jobs that move as many bytes as a job on a checkpoint or a model."""
    verb, *_, size = job.split()
    if verb in ("save", "load"):
        return [f"{'write' if verb == 'save' else 'read'} {size} by gfile"]
    if verb == "inspect" or size == "small":
        return ["list tree by command"]
    second = {"convert": ["upload"], "strip": ["upload"], "diff": ["download"]}.get(verb, [])
    return [f"{move} large by command" for move in ("download", *second)]


def compare(bench, name, store, inputs):
    from benchmarks.harness import OURS

    scheme, _, path = store.url.partition("://")
    environment = {**store.environment, "TENSORQUAY_FS_STORE": scheme} if path else {}

    @functools.cache
    def measure(function, who):
        root = f"store://{path}" if who == "TensorFlow" else store.url
        arguments = who, f"{root}/{who}", inputs, bench.repeat
        return bench.call(function, *arguments, environment=environment)

    if scheme == "hdfs":
        bench.call(warm_up, f"{store.url}/warm", inputs, environment=environment)
    # Local paths never reach the TensorFlow plugin.
    wanted = [each for each in ("API", *INTERFACES) if path or each != "TensorFlow"]
    for interface, (ours, peers) in INTERFACES.items():
        if interface in wanted and bench.wants(group := f"{name} files by {interface}"):
            for job, figures in measure(time_files, ours).items():
                bench.record(case := f"{name} {job} by {interface}", OURS, figures)
                for peer, kind in peers.items():
                    if bench.wants(group, peer) and job in measure(time_files, kind):
                        bench.record(case, peer, measure(time_files, kind)[job])
                bench.faster(case, 1)
    for interface in ("API", "command", "TensorFlow"):
        if interface in wanted and bench.wants(f"{name} state by {interface}"):
            for job, figures in measure(time_state, interface).items():
                bench.record(case := f"{name} {job} by {interface}", OURS, figures)
                seconds = sum(bench.seconds(f"{name} {like}") for like in yardstick(job))
                if seconds == seconds:
                    bench.record(case, "plain files", {"seconds": seconds})


def run(bench):
    from benchmarks.harness import Store, plain_hdfs, scratch, shaped_gcs, shaped_s3

    with scratch() as inputs, scratch() as disk:
        plant_inputs(inputs)
        stores = {
            "disk": lambda: contextlib.nullcontext(Store(disk, {})),
            "s3": shaped_s3,
            "gcs": shaped_gcs,
            "hdfs": plain_hdfs,
        }
        groups = list(itertools.product(("files", "state"), ("API", *INTERFACES)))
        for name, start in stores.items():
            if any(bench.wants(f"{name} {what} by {interface}") for what, interface in groups):
                with start() as store:
                    compare(bench, name, store, inputs)
