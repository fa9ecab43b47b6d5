"""`tf.io.gfile`'s names, for every scheme in the registry."""

from tensorquay_fs.gfile.file import GFile
from tensorquay_fs.gfile.operations import (
    FileStatistics,
    copy,
    copytree,
    exists,
    get_registered_schemes,
    isdir,
    join,
    makedirs,
    mkdir,
    remove,
    rename,
    rmtree,
    stat,
)
from tensorquay_fs.gfile.patterns import glob
from tensorquay_fs.gfile.walking import listdir, walk

__all__ = [
    "FileStatistics",
    "GFile",
    "copy",
    "copytree",
    "exists",
    "get_registered_schemes",
    "glob",
    "isdir",
    "join",
    "listdir",
    "makedirs",
    "mkdir",
    "remove",
    "rename",
    "rmtree",
    "stat",
    "walk",
]
