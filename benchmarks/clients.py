"""The same file jobs, as a user of each interface would write them. Every method takes URLs."""

import importlib
import os
import subprocess
import sys
from urllib.parse import urlsplit

MIB = 1 << 20
FOLDERS = 10
"""The directories of a tree."""


def scheme_of(url):
    return urlsplit(url).scheme or "file"


class Streams:
    """Writes and reads through `open(url, mode)`."""

    def write(self, url, pieces):
        with self.open(url, "wb") as file:
            for piece in pieces:
                file.write(piece)

    def read(self, url):
        with self.open(url, "rb") as file:
            return sum(map(len, iter(lambda: file.read(8 * MIB), b"")))


class Gfile(Streams):
    def __init__(self, root):
        self.gfile = importlib.import_module("tensorquay").gfile

    def open(self, url, mode):
        return self.gfile.GFile(url, mode)

    def upload(self, folder, url):
        self.gfile.copytree(folder, url)

    download = upload

    def walk(self, url):
        return sum(len(files) for _, _, files in self.gfile.walk(url))

    count = walk

    def delete(self, url):
        self.gfile.rmtree(url)


class TensorFlow(Gfile):
    """`tf.io.gfile`, which copies no trees. Our schemes go by an alias, as `gs://` is its own."""

    upload = download = None

    def __init__(self, root):
        self.gfile = importlib.import_module("tensorflow").io.gfile
        importlib.import_module("tensorquay_tensorflow")


class Fsspec(Streams):
    def __init__(self, root):
        self.filesystem = importlib.import_module("tensorquay").fs.to_fsspec(scheme_of(root))

    def open(self, url, mode):
        return self.filesystem.open(url, mode)

    def upload(self, folder, url):
        self.filesystem.put(folder, url, recursive=True)

    def download(self, url, folder):
        self.filesystem.get(url, folder, recursive=True)

    def count(self, url):
        self.filesystem.invalidate_cache()
        return len(self.filesystem.find(url))

    def walk(self, url):
        self.filesystem.invalidate_cache()
        return sum(len(files) for _, _, files in self.filesystem.walk(url))

    def delete(self, url):
        self.filesystem.rm(url, recursive=True)

    def download_matches(self, pattern, folder):
        os.mkdir(folder)
        self.filesystem.get(pattern, f"{folder}/")


class PeerFsspec(Fsspec):
    """fsspec's own local filesystem, s3fs, gcsfs or hdfs-native's."""

    def __init__(self, root):
        scheme = scheme_of(root)
        if scheme == "hdfs":
            self.filesystem = importlib.import_module("hdfs_native.fsspec").HdfsFileSystem()
        else:
            options = {"token": "anon"} if scheme == "gs" else {}
            self.filesystem = importlib.import_module("fsspec").filesystem(scheme, **options)


class Arrow(Streams):
    def __init__(self, root):
        self.arrow = importlib.import_module("pyarrow.fs")
        self.filesystem = self.connect(root)

    def connect(self, root):
        return importlib.import_module("tensorquay").fs.to_pyarrow(scheme_of(root))

    def path(self, url):
        return url.rpartition("://")[2]

    def open(self, url, mode):
        if mode == "rb":
            return self.filesystem.open_input_file(self.path(url))
        return self.filesystem.open_output_stream(self.path(url))

    def upload(self, folder, url):
        self.filesystem.create_dir(self.path(url))
        self.arrow.copy_files(folder, self.path(url), destination_filesystem=self.filesystem)

    def download(self, url, folder):
        for number in range(FOLDERS):  # pyarrow makes none that a store only implies.
            os.makedirs(f"{folder}/{number}")
        self.arrow.copy_files(self.path(url), folder, source_filesystem=self.filesystem)

    def count(self, url):
        selector = self.arrow.FileSelector(self.path(url), recursive=True)
        return sum(info.is_file for info in self.filesystem.get_file_info(selector))

    def delete(self, url):
        self.filesystem.delete_dir(self.path(url))

    def write_dataset(self, url, table):
        importlib.import_module("pyarrow.dataset").write_dataset(
            table,
            self.path(url),
            filesystem=self.filesystem,
            format="parquet",
            partitioning=["day"],
        )

    def read_dataset(self, url, columns):
        dataset = importlib.import_module("pyarrow.dataset").dataset(
            self.path(url), filesystem=self.filesystem
        )
        return dataset.to_table(columns).num_rows


class PeerArrow(Arrow):
    """pyarrow's own filesystems. Its HDFS needs Java, so there it wraps hdfs-native's."""

    def connect(self, root):
        scheme = scheme_of(root)
        if scheme == "s3":
            return self.arrow.S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"])
        if scheme == "gs":
            address = urlsplit(os.environ["STORAGE_EMULATOR_HOST"]).netloc
            return self.arrow.GcsFileSystem(
                anonymous=True, scheme="http", endpoint_override=address
            )
        if scheme == "hdfs":
            return self.arrow.PyFileSystem(self.arrow.FSSpecHandler(PeerFsspec(root).filesystem))
        return self.arrow.LocalFileSystem()

    def path(self, url):
        return urlsplit(url).path if scheme_of(url) == "hdfs" else super().path(url)


class Command:
    """Each job is a new process, and copies between the store and the disk."""

    def __init__(self, root):
        self.root = root

    def run(self, *arguments):
        program = [sys.executable, "-m", "tensorquay", *arguments]
        return subprocess.run(program, stdout=subprocess.PIPE, text=True, check=True).stdout

    def upload(self, source, target):
        self.run("cp", "-r", source, target)

    download = upload

    def download_matches(self, pattern, folder):
        self.run("cp", pattern, f"{folder}/")

    def count(self, url):
        return self.run("ls", "-r", url).count(".bin")

    def delete(self, url):
        self.run("rm", "-r", url)


class PeerScript(Command):
    """`PeerFsspec` in a new process for each job."""

    def run(self, *arguments):
        program = [sys.executable, "-m", "benchmarks.clients", self.root, *arguments]
        return subprocess.run(program, stdout=subprocess.PIPE, text=True, check=True).stdout

    def upload(self, source, target):
        self.run("upload", source, target)

    def download(self, source, target):
        self.run("download", source, target)

    def download_matches(self, pattern, folder):
        self.run("download_matches", pattern, folder)

    def count(self, url):
        return int(self.run("count", url))

    def delete(self, url):
        self.run("delete", url)


if __name__ == "__main__":
    print(getattr(PeerFsspec(sys.argv[1]), sys.argv[2])(*sys.argv[3:]))
