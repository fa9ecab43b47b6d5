"""What each call from TensorFlow does. Arguments are integers, most of them addresses."""

import itertools
from collections.abc import Sequence

from tensorquay_fs import Location, errors, gfile, locate
from tensorquay_fs.transfer import trees
from tensorquay_fs.transfer.read_ahead import ReadAhead
from tensorquay_tensorflow import _shim, abi, shards
from tensorquay_tensorflow.files import GrowingFile, Output, open_reader
from tensorquay_tensorflow.walking import Walk

_DONE = (0, 0, b"")


def _named(address: int) -> Location:
    return locate(abi.text(address))


def _at(address: int) -> Location:
    return shards.settled(_named(address))


class Slots:
    """Thread-safe. A method has the name of its slot, and gets the slot's arguments."""

    def __init__(self, set_status: int) -> None:
        self.new_schemes: Sequence[str] = ()
        """What the next loading of the shim registers."""
        self.outputs: dict[int, Output] = {}
        self._readers: dict[int, ReadAhead | GrowingFile] = {}
        self._handles = itertools.count(1)
        self._walk = Walk()
        self._gifts = abi.Gifts(_shim.connect_to(self._dispatch, set_status))

    def _dispatch(self, slot: str, a: int, b: int, c: int, d: int) -> tuple[int, int, bytes]:
        try:
            value = getattr(self, slot)(a, b, c, d)
        except Exception as error:
            ours = error if isinstance(error, errors.OpError) else errors.UnknownError(repr(error))
            message = str(ours).replace("\0", "\\0").encode(errors="backslashreplace")
            return -1, ours.error_code, message
        if slot == "read" and value < c:
            return value, errors.OutOfRangeError.error_code, b"the file ends there"
        return _DONE if value is None else (value, 0, b"")

    def describe_plugin(self, plugin: int, *_: int) -> None:
        self._gifts.describe_plugin(plugin, self.new_schemes)

    # Reading.

    def new_reader(self, filesystem: int, url: int, file: int, _: int) -> None:
        reader = open_reader(_at(url))
        handle = abi.integer(file).value = next(self._handles)
        self._readers[handle] = reader

    def read(self, file: int, offset: int, size: int, buffer: int) -> int:
        return self._readers[abi.integer(file).value].read_into(offset, abi.borrow(buffer, size))

    def drop_reader(self, file: int, *_: int) -> None:
        self._readers.pop(abi.integer(file).value).close()

    # Writing.

    def new_writer(self, filesystem: int, url: int, file: int, _: int) -> None:
        self._keep(file, shards.open_output(_at(url), file))

    def new_appender(self, filesystem: int, url: int, file: int, _: int) -> None:
        self._keep(file, Output(_at(url), file, append=True))

    def append(self, file: int, buffer: int, size: int, _: int) -> None:
        self._output(file).writer.write(abi.borrow(buffer, size))

    def tell(self, file: int, *_: int) -> int:
        return self._output(file).writer.position

    def flush(self, file: int, *_: int) -> None:
        self._output(file).flush()

    def close(self, file: int, *_: int) -> None:
        self._output(file).close()

    def drop_writer(self, file: int, *_: int) -> None:
        self.outputs.pop(abs(abi.integer(file).value)).drop()

    def _keep(self, file: int, output: Output) -> None:
        handle = abi.integer(file).value = next(self._handles)
        self.outputs[handle] = output

    def _output(self, file: int) -> Output:
        return self.outputs[abs(abi.integer(file).value)]

    # Names.

    def create_dir(self, filesystem: int, url: int, *_: int) -> None:
        if (directory := _at(url)).find():
            raise errors.AlreadyExistsError(f"{directory.url!r} already exists")
        gfile.mkdir(directory)

    def create_dirs(self, filesystem: int, url: int, *_: int) -> None:
        gfile.makedirs(_at(url))

    def delete_file(self, filesystem: int, url: int, *_: int) -> None:
        shards.delete(_named(url))

    def delete_dir(self, filesystem: int, url: int, *_: int) -> None:
        trees.delete_empty_directory(_at(url))

    def delete_tree(
        self, filesystem: int, url: int, files_left: int, directories_left: int
    ) -> None:
        abi.integer(files_left).value, abi.integer(directories_left).value = 0, 1
        gfile.rmtree(_at(url))
        abi.integer(directories_left).value = 0

    def rename(self, filesystem: int, source: int, target: int, _: int) -> None:
        shards.rename(_named(source), _named(target))

    def copy(self, filesystem: int, source: int, target: int, _: int) -> None:
        gfile.copy(_at(source), _at(target), overwrite=True)

    def path_exists(self, filesystem: int, url: int, *_: int) -> None:
        _at(url).stat()

    def stat(self, filesystem: int, url: int, statistics: int, _: int) -> None:
        out = abi.Statistics.from_address(statistics)
        out.length, out.mtime_nsec, out.is_directory = gfile.stat(_at(url))

    def is_directory(self, filesystem: int, url: int, *_: int) -> int:
        known = self._walk.is_directory(place := _at(url))
        if not (gfile.stat(place).is_directory if known is None else known):
            raise errors.FailedPreconditionError(f"{place.url!r} is not a directory")
        return True

    def get_children(self, filesystem: int, url: int, out: int, _: int) -> int:
        return self._give(list(dict(self._walk.children(_at(url)))), out)

    def get_matching_paths(self, filesystem: int, pattern: int, out: int, _: int) -> int:
        return self._give(gfile.glob(abi.text(pattern)), out)

    def _give(self, names: Sequence[str], out: int) -> int:
        abi.integer(out).value = self._gifts.names(names)
        return len(names)
