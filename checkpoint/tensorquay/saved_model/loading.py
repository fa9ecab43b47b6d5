"""`tq.saved_model.load`."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from tensorquay.bundle.opening import open_stored
from tensorquay.bundle.stored import Replaced
from tensorquay.saved_model import usage
from tensorquay.saved_model.folder import Folder, Tags
from tensorquay.saved_model.graphs import ModelGraph
from tensorquay.saved_model.restoring import FolderReader, Replacement, Restorer
from tensorquay.saved_model.signatures import Signature
from tensorquay_core import devices, dtypes
from tensorquay_core.devices import Device
from tensorquay_core.eager.scope import thread
from tensorquay_core.graph import importer
from tensorquay_core.graph.graph import Body, SymbolicTensor
from tensorquay_core.ops import files
from tensorquay_core.runtime.plan import Plan
from tensorquay_core.runtime.program import Program
from tensorquay_core.runtime.resources import Resources, Storage
from tensorquay_fs import errors
from tensorquay_fs.registry import PathLike

_RESTARTS = 20


def load(
    directory: PathLike,
    tags: Tags = None,
    jit: bool = False,
    variables: PathLike | None = None,
    *,
    variables_root: str | None = None,
) -> "Model":
    """Load a SavedModel from any URL. It reads only its own folder, and runs no code of its own.

    Only the variables that its signatures use are fetched. A signature that needs ops which are
    not supported raises `UnimplementedError` when it is called; the others still work.

    Args:
        directory: The folder that holds `saved_model.pb` or `saved_model.pbtxt`.
        tags: Which of its graphs to load. By default the only one, or that tagged "serve".
        jit: Compile the numeric parts with XLA, once for each set of input shapes.
        variables: A checkpoint, or a run's directory, to take the values from instead.
        variables_root: The model's path in that checkpoint, if several objects there fit it.
    """
    for _ in range(_RESTARTS):
        folder = Folder(directory)
        try:
            with contextlib.ExitStack() as stack:
                other = None
                if variables is not None:
                    other = Replacement(stack.enter_context(open_stored(variables)), variables_root)
                model = Model(folder, tags, jit, other)
        except Replaced:
            continue
        except errors.OpError:
            if not folder.was_replaced():
                raise
        else:
            # An export removes the old graph before it touches anything else.
            if not folder.was_replaced():
                return model
    raise errors.AbortedError(f"{folder.directory.url!r} keeps being overwritten while it is read")


class _Signatures(dict[str, Signature]):
    def __missing__(self, name: str) -> Signature:
        raise KeyError(f"the model has no signature {name!r}, only {list(self)}")


class Model:
    """A loaded SavedModel. It holds no file open."""

    signatures: Mapping[str, Signature]
    tags: frozenset[str]

    def __init__(self, folder: Folder, tags: Tags, jit: bool, other: Replacement | None) -> None:
        self._url, self._jit = folder.directory.url, jit
        self._graph = graph = ModelGraph(folder.meta_graph(tags))
        self._assets = [(x, folder.asset_path(name)) for x, name in graph.assets]
        self._resources, reader = Resources(), FolderReader(folder)
        self._resources.owned[files.READER] = reader
        self._plans: dict[tuple[str, Device], Plan] = {}
        self._failures: dict[str, errors.OpError] = {}
        device = thread.scope.device or devices.CPU
        self.tags = frozenset(graph.meta_graph.meta_info_def.tags)
        self.signatures = _Signatures(
            (name, Signature(name, graph, partial(self._plan, name), device))
            for name in graph.signatures
        )

        init, is_whole = self._plan_init()
        programs = self._plan_signatures(device, check_first=not is_whole)
        needed = usage.touched(step for program in programs for step in program.steps)
        changing = set().union(*map(usage.changed, programs))
        for storage in changing:
            if isinstance(storage, Storage) and storage.dtype is not dtypes.string:
                storage.device = device
        init = usage.serving(init, needed)
        with folder.open_variables() or contextlib.nullcontext() as own:
            restorer = Restorer(folder, graph, self._resources, own)
            restorer.restore(needed | usage.touched(init.steps), self._program, reader, other)
        reader.fetch_files([init])
        init.interpret([])
        reader.fetch_files(programs)  # By the time they run, the folder may hold another export.
        reader.tensors = {}
        for storage in needed - changing:
            if isinstance(storage, Storage) and storage.value is not None:
                storage.frozen = True

    def __repr__(self) -> str:
        return f"<SavedModel {self._url!r} with signatures {list(self.signatures)}>"

    def _program(self, body: Body, bound: Sequence[tuple[SymbolicTensor, Any]] = ()) -> Program:
        return Plan(body, self._resources, bound=[*self._assets, *bound]).program

    def _plan_init(self) -> tuple[Program, bool]:
        """Plan as much of the init op as is supported, and tell whether that is all of it."""
        steps = self._graph.init_steps()
        try:
            return self._program(Body([], [], steps)), True
        except errors.UnimplementedError:
            parts = {step: self._graph.operations(Body([], [], [step])) for step in steps}
            steps = [step for step, ops in parts.items() if not importer.unsupported_ops(ops)]
            return self._program(Body([], [], steps)), False

    def _plan_signatures(self, device: Device, check_first: bool) -> list[Program]:
        programs = []
        for name in self.signatures:
            try:
                if check_first:
                    importer.require_supported(self._graph.needed_ops(name))
                programs.append(self._plan(name, device).program)
            except (errors.UnimplementedError, errors.InvalidArgumentError) as error:
                self._failures[name] = error
        return programs

    def _plan(self, name: str, device: Device) -> Plan:
        if plan := self._plans.get((name, device)):
            return plan
        if error := self._failures.get(name):
            raise type(error)(f"signature {name!r} cannot run: {error}") from error
        body = self._graph.body(name)
        plan = Plan(body, self._resources, bound=self._assets, device=device, jit=self._jit)
        return self._plans.setdefault((name, device), plan)
