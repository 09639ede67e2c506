"""Refuse a weight that is unfrozen too late to be trained."""

from torch import nn
from torch.optim import Optimizer

from toolkit.errors import UsageError


class FrozenWeights:
    """Those that were frozen when the model was placed. No rank averages their gradients."""

    def __init__(self, root: nn.Module, has_peers: bool) -> None:
        self._names = {each: name for name, each in root.named_parameters() if not each.requires_grad}
        self._has_peers = has_peers

    def refuse_unfrozen(self, optimizer: Optimizer) -> None:
        unfrozen = [each for each in self._names if each.requires_grad]
        if unfrozen and not self._has_peers:  # One process trains whatever the user's own optimizer has.
            optimized = {each for group in optimizer.param_groups for each in group["params"]}
            unfrozen = [each for each in unfrozen if each not in optimized]
        if unfrozen:
            raise UsageError(
                f"{self._names[unfrozen[0]].partition('.')[2]} was unfrozen too late to be trained. It must be "
                "unfrozen before the Trainer or Engine is made. To hold it still for the first steps, set its .grad "
                "to None in a hook's on_gradients, or in an Engine's handler."
            )
