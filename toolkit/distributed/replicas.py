"""Average gradients over the replicas of a model that is split, which DDP refuses to wrap.

FSDP2 can replicate by itself, but then crosses the slow links after every micro-batch. Its way to put that off loses
the gradient of a weight that the last micro-batch does not use, and keeps that of a step that was given up.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from toolkit.distributed.mesh import Mesh
from toolkit.distributed.pieces import local


class Replicas:
    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self.group = mesh, mesh.along("replicate").get_group()
        self.count = self.group.size()
        self._is_accumulating = False
        self._averaged: set[Tensor] = set()

    def overlap_with_backward(self, sharded: Iterable[Tensor]) -> None:
        """FSDP2 calls these hooks on its own stream, so a block is averaged while the next is computed."""
        for parameter in sharded:
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(self._on_gradient)

    def _on_gradient(self, parameter: Tensor) -> None:
        if self._is_accumulating:
            self._averaged.discard(parameter)
        else:  # What was averaged before is equal on all replicas, and stays as it is.
            dist.all_reduce(self._share(parameter), group=self.group)
            self._averaged.add(parameter)

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        self._is_accumulating = True
        try:
            yield
        finally:
            self._is_accumulating = False

    def finish(self, parameters: list[Tensor]) -> None:
        """Average those that backward has not."""
        left = [parameter for parameter in parameters if parameter not in self._averaged]
        self._averaged.clear()
        used = self.mesh.any_replica([parameter.grad is not None for parameter in left]) if left else []
        pending = [
            dist.all_reduce(self._share(parameter), group=self.group, async_op=True)
            for parameter, is_used in zip(left, used, strict=True)
            if is_used
        ]
        for work in pending:
            work.wait()

    def _share(self, parameter: Tensor) -> Tensor:
        """This replica's part of the mean, in the gradient's own memory."""
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        return local(parameter.grad).div_(self.count)
