"""Tensors as sources and as targets."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from tensorquay.bundle import boxes
from tensorquay.bundle.boxes import Box
from tensorquay.bundle.sources import Source, array_source
from tensorquay.bundle.stored import Want
from tensorquay.frameworks.torch.memory import as_numpy, our_dtype
from tensorquay.frameworks.torch.streaming import StreamedDestination, StreamedSource, identity_of
from tensorquay.trees.description import Ref
from tensorquay.trees.kinds import Memory, Scattered, Target
from tensorquay_fs.errors import InvalidArgumentError

_NO_DISPATCH = torch.Tensor.__torch_dispatch__


def is_distributed(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def _local_part(tensor: Any) -> tuple[Any, Box | None]:
    """Return the plain tensor that this process holds and, unless that is all of it, its box."""
    box = None
    if is_distributed(tensor):
        if any(placement.is_partial() for placement in tensor.placements):
            raise InvalidArgumentError("it is a DTensor whose partial sums have not been reduced")
        whole, local = boxes.whole(tuple(tensor.shape)), tensor.detach().to_local()
        if tensor.device_mesh.get_coordinate() is None:
            return local, tuple(range(0) for _ in whole)
        (chunk,) = tensor.__create_chunk_list__()
        box = tuple(range(at, at + n) for at, n in zip(chunk.offsets, chunk.sizes, strict=True))
        tensor, box = local, None if box == whole else box
    _check_plain(tensor)
    return tensor, box


def _check_plain(tensor: Any) -> None:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise InvalidArgumentError(
            "it has no memory: it is lazy or on the meta device. Run the module, or call to_empty"
        )
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise InvalidArgumentError("it is sparse or nested. Make it dense first")
    if type(tensor).__torch_dispatch__ is not _NO_DISPATCH:
        raise InvalidArgumentError(f"a {type(tensor).__qualname__} has no plain memory")
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise InvalidArgumentError("its memory has been freed")


def _is_direct(tensor: Any) -> bool:
    return bool(tensor.is_cpu and not tensor.is_conj() and not tensor.is_neg())


def _plain_source(tensor: Any) -> Source:
    return array_source(as_numpy(tensor)) if _is_direct(tensor) else StreamedSource(tensor)


def source(tensor: Any) -> Source | Scattered:
    local, box = _local_part(tensor)
    if box is None:
        return _plain_source(local)
    if not tensor.numel():
        return _plain_source(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"))
    return Scattered(tuple(tensor.shape), [(box, _plain_source(local))] if local.numel() else [])


class InTensor(Target):
    """Loads in place. Of a DTensor, only this process's part is read."""

    __slots__ = ("_box", "_local", "_tensor")

    def __init__(self, tensor: Any) -> None:
        self._tensor, (self._local, self._box) = tensor, _local_part(tensor)
        self.dtype, self.shape = our_dtype(tensor), tuple(tensor.shape)

    def wants(self, ref: Ref) -> Sequence[Want]:
        local = self._local
        if not local.numel():
            return ()
        out = as_numpy(local) if _is_direct(local) else StreamedDestination(local)
        return (Want(ref.key, out, self._box),)

    def finish(self) -> Any:
        torch.autograd.graph.increment_version(self._local)  # As any write in place does.
        return self._tensor

    def identity(self) -> Hashable:
        return identity_of(self._local) if self._local.numel() else id(self._tensor)

    def allocation(self) -> None:
        """Tensors over one NumPy array have different storages."""

    def memory(self) -> Memory | None:
        local = self._local
        if not (address := local.data_ptr()):
            return None
        size = local.element_size()
        strides = tuple(size * stride for stride in local.stride())
        space = str(local.device)
        if not (local.is_cpu or local.is_cuda):  # An address may be a handle and an offset.
            space += f" {local.untyped_storage().data_ptr()}"
        lazy = {np.conjugate: local.is_conj(), np.negative: local.is_neg()}
        flips: list[np.ufunc] = [flip for flip, pending in lazy.items() if pending]
        return Memory(space, address, tuple(local.shape), strides, size, self._box, flips)
