"""One rank's disk fails, the store fails, and a copy is damaged. The ranks must stay in step through all of it."""

import errno
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.checkpoint.stores import flip, run
from tests.support import flat
from toolkit import TrainingError
from toolkit.checkpoint import client, saver
from toolkit.distributed.world import join

world, far, describe_file = join(), Path("far").resolve(), saver.describe_file
client.PAUSES = (0,)


def full_on_rank_1(path):
    if world.rank == 1 and "00000002" in str(path):
        raise OSError(errno.ENOSPC, "No space left on device")
    return describe_file(path)


def take_down():
    far.rename("away")
    far.touch()


def bring_back():
    far.unlink()
    Path("away").rename(far)


saver.describe_file = full_on_rank_1
unbroken = flat(run(None).model)
run("run", str(far), stop_after=5)
world.on_main(take_down)
with pytest.raises(TrainingError, match="not uploaded"):
    run("run", str(far), stop_after=1)
world.on_main(bring_back)
world.on_main(partial(shutil.rmtree, "run"))
world.on_main(partial(flip, far / "checkpoints/step-00000005/weights-0.safetensors"))
assert torch.equal(flat(run("run", str(far)).model), unbroken)
world.leave()
