"""Give every rank its pieces of a sharded model's weights."""

import torch
from torch import Tensor, nn

from toolkit import liveness
from toolkit.distributed import deferred
from toolkit.distributed.pieces import fill_from_whole, local, piece_of
from toolkit.distributed.world import World


class TakenWeights:
    """Takes the weights out of a module, which is left on `meta` to be sharded, and fills them back in afterwards.

    Each rank reads its own pieces of a deferred weight. The main process hands out the weights that it holds, and the
    others may have those on `meta` from the start.
    """

    def __init__(self, module: nn.Module, world: World) -> None:
        self.module, self.world = module, world
        tensors = {**dict(module.named_parameters()), **dict(module.named_buffers())}
        on_meta = world.on_main(lambda: [name for name, tensor in tensors.items() if tensor.is_meta])
        sources = deferred.Sources(module)
        self._sources = {name: sources[tensors[name]] for name in on_meta}
        deferred.forget_sources(module)
        self._whole = {name: each.detach() for name, each in module.named_parameters(remove_duplicate=False)}
        self._buffers = dict(module.named_buffers(remove_duplicate=False))
        # Loading can untie weights or keep some in fp32, which a rank that only built the model has not seen.
        self._aliases = world.on_main(lambda: _aliases(module))
        self._dtypes = world.on_main(lambda: {name: t.dtype for name, t in (self._whole | self._buffers).items()})
        for name in dict.fromkeys(self._aliases.values()):
            empty = torch.empty_like(self._whole[name], device="meta", dtype=self._dtypes[name])
            assign(module, name, nn.Parameter(empty, module.get_parameter(name).requires_grad))
        self.tie()

    def tie(self) -> None:
        """Make the names that shared a parameter share one again."""
        held = dict(self.module.named_parameters(remove_duplicate=False))
        for alias, name in self._aliases.items():
            if alias in held and self.module.get_parameter(alias) is not self.module.get_parameter(name):
                assign(self.module, alias, self.module.get_parameter(name))

    @torch.no_grad()
    def fill(self) -> None:
        """One tensor at a time. A pipeline's stage has dropped some, and passes over those."""
        self.module.to_empty(device=self.world.device)
        self.tie()
        held = dict(self.module.named_parameters())
        for name in dict.fromkeys(self._aliases.values()):
            liveness.progress()
            whole, parameter = self._whole.pop(name), held.get(name)
            if name not in self._sources:
                whole = self.world.broadcast(whole, self._dtypes[name])
                if parameter is not None:
                    fill_from_whole(parameter, whole)
            elif parameter is not None and local(parameter).numel():
                local(parameter).copy_(self._sources[name](piece_of(parameter)))
        held_buffers = dict(self.module.named_buffers(remove_duplicate=False))
        for name, buffer in self._buffers.items():
            if name in self._sources:
                buffer = self._sources[name](piece_of(buffer)).to(buffer.dtype, copy=True)
            buffer = self.world.broadcast(buffer, self._dtypes[name])
            if name in held_buffers:
                assign(self.module, name, buffer)


@torch.no_grad()
def copy_from_main(module: nn.Module, world: World) -> None:
    """For a whole module on each process, as DDP does for the one that it wraps."""
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.copy_(world.broadcast(tensor.detach(), tensor.dtype))


def _aliases(module: nn.Module) -> dict[str, str]:
    """Each parameter's name, and the first name of the same parameter."""
    first_names = {parameter: name for name, parameter in module.named_parameters()}
    return {name: first_names[parameter] for name, parameter in module.named_parameters(remove_duplicate=False)}


def assign(module: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(module.get_submodule(owner), attribute, tensor)
