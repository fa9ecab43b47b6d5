"""Compiles the numeric parts of a program with XLA, through JAX.

The program is already specialized for its inputs' shapes, so its shape arithmetic is constant. What
remains is split into segments that XLA compiles, and steps between them that stay on the host:
state, strings, and ops whose output shapes depend on data.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorquay_core import devices, dtypes
from tensorquay_core.devices import Device
from tensorquay_core.lazy import lazy
from tensorquay_core.ops import shapes
from tensorquay_core.ops.call import KERNEL_ERRORS
from tensorquay_core.ops.shapes import Static
from tensorquay_core.ops.table import Kernel, OpDef
from tensorquay_core.runtime.program import Program, Step
from tensorquay_fs.errors import FailedPreconditionError

try:
    import jax
except ImportError as error:
    raise FailedPreconditionError(
        'compiling with XLA needs the `xla` extra: pip install "tensorquay[xla]"'
    ) from error

from tensorquay_core.runtime.xla_images import trace_in_groups
from tensorquay_core.runtime.xla_kernels import LIST_OPS, trace, watched

_MAX_EMBEDDED = 256  # Larger constants are passed as arguments, which compiles much faster.
_MAX_SHAPES = 32  # A segment whose shapes depend on data stops compiling new ones here.
# JAX 0.10 also hands convolutions to YNNPACK. With AVX-512 that is its quickest routine for
# inference. The other one is quicker with AVX2, and in a training step.
_HAS_AVX512 = not {"X86_V4", "AVX512F"}.isdisjoint(
    np.show_config("dicts")["SIMD Extensions"].get("found", ())
)
_CPU_OPTIONS = {
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
    )
}
_LAUNCH = OpDef(
    "XlaLaunch(args: *Targs) -> results: *Tresults",
    "",
    Kernel(lambda xp, args, *, segment: segment.run(*args), is_factory=False),
    anywhere=True,
)


def _is_compilable(step: Step, with_loops: bool) -> bool:
    call = step.call
    if step.stateful or call.host_only:
        return False
    if any(step.inputs[at].value is None for at in call.static_inputs):
        return False
    if step.programs:
        inner = (each for program in step.subprograms() for each in program.steps)
        return with_loops and all(_is_compilable(each, with_loops) for each in inner)
    types = {*call.input_dtypes, *call.output_dtypes}
    if dtypes.variant in types:
        return with_loops and call.op.name in LIST_OPS
    return dtypes.resource not in types


def _stages(program: Program, with_loops: bool) -> list[list[Step]]:
    """Group the steps, each as early as it can be. Even stages are the host's, odd ones XLA's."""
    stages: list[list[Step]] = []
    made_in: dict[Static, int] = {}
    touched_in: dict[int, int] = {}  # By the id of a resource.
    barrier = 0
    for step in program.steps:
        at = max((made_in.get(x, 0) for x in step.inputs), default=0)
        at += (at + _is_compilable(step, with_loops)) % 2
        if step.stateful:
            # Ops on known resources keep their order for each. Others keep their place among all.
            handles = [id(x.value) for x in step.inputs if x.dtype is dtypes.resource]
            is_local = id(None) not in handles if handles else "seed" in step.call.attrs
            is_local &= not step.programs
            others = [touched_in.get(key, 0) for key in (handles if is_local else touched_in)]
            at = max(at, barrier, *others)
            touched_in.update(dict.fromkeys(handles, at))
            barrier = barrier if is_local else at
        stages += [[] for _ in range(at + 1 - len(stages))]
        stages[at].append(step)
        made_in.update(dict.fromkeys(step.outputs, at))
    return stages


class Compiler:
    """Compiles programs for one device, on which it keeps one copy of their large constants."""

    def __init__(self, device: Device) -> None:
        self.device = device
        try:
            self.target = jax.devices(device.kind.lower())[device.index]
        except (RuntimeError, IndexError) as error:
            raise FailedPreconditionError(
                f"JAX does not see {device.name}; install its CUDA build: pip install 'jax[cuda12]'"
            ) from error
        self._constants: dict[int, tuple[Any, Any]] = {}

    def options_for(self, program: Program) -> dict[str, str] | None:
        is_tuned = self.device is devices.CPU and jax.__version_info__[:2] == (0, 10)
        trains = any(step.call.op.name == "Conv2DBackpropFilter" for step in program.steps)
        return _CPU_OPTIONS if is_tuned and (trains or not _HAS_AVX512) else None

    def compile(self, program: Program, with_loops: bool = True) -> Program:
        """Return `program` with its numeric steps replaced by launches.

        Without `with_loops`, branches, loops and lists stay on the host around compiled bodies.
        """
        stages = _stages(program, with_loops)
        used_later = set(program.outputs)
        for at in reversed(range(len(stages))):
            steps = stages[at]
            if at % 2 and steps:
                part = Program.of(steps, used_later)
                if any(x.dtype.numpy.hasobject for x in (*part.inputs, *part.outputs)):
                    return self.compile(program, with_loops=False)
                stages[at] = [part.as_step(_LAUNCH, self.device, {"segment": _Segment(self, part)})]
            else:
                stages[at] = [self._with_compiled_bodies(step) for step in steps]
            used_later.update(x for step in steps for x in step.inputs)
        return Program(program.inputs, [s for steps in stages for s in steps], program.outputs)

    def _with_compiled_bodies(self, step: Step) -> Step:
        programs = {
            name: list(map(self.compile, value)) if isinstance(value, list) else self.compile(value)
            for name, value in step.programs.items()
            if name != "cond"  # Comparing a counter is quicker than a launch.
        }
        parts = step.inputs, step.outputs, step.name, step.device, step.resources
        return Step(step.call, *parts, {**step.programs, **programs})

    def put(self, array: Any) -> Any:
        if devices.holding(array) is not devices.CPU:
            array = jax.dlpack.from_dlpack(array.copy(order="C"))
        return jax.device_put(array, self.target)

    def get(self, array: Any) -> Any:
        return (
            np.asarray(array) if self.device is devices.CPU else self.device.xp.from_dlpack(array)
        )

    def constant(self, array: Any) -> Any:
        if id(array) not in self._constants:
            self._constants[id(array)] = array, self.put(array)
        return self._constants[id(array)][1]


def _large_constants(program: Program) -> dict[Static, None]:
    found: dict[Static, None] = {}
    for step in program.steps:
        for arg, x in zip(step.call.input_args, step.inputs, strict=True):
            if not arg.is_static and getattr(x.value, "size", 0) > _MAX_EMBEDDED:
                found[x] = None
    return found


class _Segment:
    """A program of compilable steps, compiled on its first run."""

    def __init__(self, compiler: Compiler, program: Program) -> None:
        self._compiler, self._program, self.steps = compiler, program, program.steps
        self._large = list(_large_constants(program))
        self._compiled = jax.jit(self._trace, compiler_options=compiler.options_for(program))
        self._is_fixed = all(shapes.is_known(x.shape) for x in program.inputs)
        self._shapes: set[tuple[Any, ...]] = set()
        self._fallback: Program | None = None

    def _trace(self, constants: Sequence[Any], *inputs: Any) -> Any:
        large = dict(zip(self._large, constants, strict=True))
        tracer = trace_in_groups if self._compiler.device is devices.CPU else trace
        return watched(tracer, self._program, inputs, large)

    @lazy
    def _constants(self) -> list[Any]:
        return [self._compiler.constant(x.value) for x in self._large]

    def run(self, *inputs: Any) -> Sequence[Any]:
        if self._fallback:
            return self._fallback.run(*inputs)
        if not self._is_fixed and (key := tuple(x.shape for x in inputs)) not in self._shapes:
            if len(self._shapes) >= _MAX_SHAPES:
                return self._program.run(*inputs)
            self._shapes.add(key)
        compiler = self._compiler
        try:
            with jax.enable_x64(True), jax.default_device(compiler.target):
                arrays = inputs if not devices.gpus else map(compiler.put, inputs)
                results, failed = self._compiled(self._constants, *arrays)
                if failed is None or not np.asarray(failed):
                    return list(map(compiler.get, results))
        except KERNEL_ERRORS as error:
            return self._run_otherwise(inputs, error)
        return self._program.run(*inputs)  # Compiled code cannot raise, but this can.

    def _run_otherwise(self, inputs: Sequence[Any], error: BaseException) -> Sequence[Any]:
        """Cope with what only tracing shows, such as a loop whose shapes change."""
        if all(_is_compilable(step, with_loops=False) for step in self.steps):
            results = self._program.run(*inputs)  # Raises if the inputs are to blame.
            warnings.warn(f"XLA could not compile part of a graph: {error}", stacklevel=1)
            self._fallback = self._program
            return results
        self._fallback = self._compiler.compile(self._program, with_loops=False)
        return self._fallback.run(*inputs)
