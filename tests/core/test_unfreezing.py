"""A weight that is unfrozen during a run is trained as in a plain loop, or the run is refused."""

import pytest
import torch

from tests.scripts import unfreezing
from tests.scripts.unfreezing import HoldStill, Unfreeze, plain_loop, trained
from tests.support import finish, network, start_launcher, trainer
from toolkit import UsageError


def test_a_weight_that_the_optimizer_lacks_is_refused():
    model = network()
    model[0].requires_grad_(False)
    run = trainer({"max_steps": 4}, model, hooks=[Unfreeze()])
    with pytest.raises(UsageError, match=r"^0\.weight was unfrozen too late.*on_gradients"):
        run.fit()
    assert run.step == 2


@pytest.mark.parametrize(("hook", "frozen"), [(Unfreeze, True), (Unfreeze, False), (HoldStill, False)])
def test_one_process_trains_a_weight_that_its_optimizer_has(hook, frozen):
    torch.testing.assert_close(trained(hook(), frozen), plain_loop())


@pytest.mark.slow
@pytest.mark.matrix
@pytest.mark.parametrize("config", ["cpu_ddp", "cpu_fsdp"])
def test_several_ranks_refuse_it_and_take_the_advised_way(config):
    assert "0.weight was unfrozen too late" in finish(start_launcher(config, unfreezing.__file__))
