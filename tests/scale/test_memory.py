"""The host memory of a save, a resume and a rollback. On a CPU `.cpu()` copies nothing, so stand-ins are used."""

import threading
import weakref
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from tests.support import final_weights, trainer
from toolkit import Hook
from toolkit.checkpoint import tensor_file
from toolkit.checkpoint.contents import Trained
from toolkit.checkpoint.saved import Saved
from toolkit.checkpoint.staging import Staging

WIDTH, BLOCK = 128, 2**13


class Host:
    """Counts the bytes of the tensors that are made on the CPU, or brought to it, for as long as they live."""

    def __init__(self):
        self.bytes = self.peak = 0
        self._lock = threading.RLock()

    def holding(self, tensor):
        if tensor.is_cpu and tensor.numel():
            self._add(tensor.nbytes)
            weakref.finalize(tensor.untyped_storage(), self._add, -tensor.nbytes)
        return tensor

    def _add(self, number):
        with self._lock:
            self.bytes += number
            self.peak = max(self.peak, self.bytes)


@pytest.fixture
def host(monkeypatch):
    host, empty, to = Host(), torch.empty, Tensor.to

    def moved(tensor, *arguments, **options):
        if "cpu" in arguments or options.get("device") == "cpu":
            return host.holding(to(tensor, *arguments, **options | {"copy": True}))
        return to(tensor, *arguments, **options)

    monkeypatch.setattr(torch, "empty", lambda *arguments, **options: host.holding(empty(*arguments, **options)))
    monkeypatch.setattr(Tensor, "to", moved)
    monkeypatch.setattr(Tensor, "cpu", lambda tensor: moved(tensor, "cpu"))
    monkeypatch.setattr(tensor_file, "BLOCK_BYTES", BLOCK)
    return host


def deep(device="cpu"):
    torch.manual_seed(0)
    widths = [6, *[WIDTH] * 9, 4]
    return nn.Sequential(*(nn.Linear(*pair, device=device) for pair in pairwise(widths)))


MODEL = deep()
WEIGHTS = sum(each.nbytes for each in MODEL.parameters())
SHARE = 3 * WEIGHTS  # With AdamW's two moments.


class AtTheEnd(Hook):
    """Where the export is made."""

    def __init__(self, host):
        self.host = host

    def on_run_start(self, trainer):
        self.before = self.host.peak = self.host.bytes

    def on_run_end(self, trainer):
        self.held, self.peak = self.host.bytes - self.before, self.host.peak - self.before


@pytest.mark.parametrize(
    ("settings", "copies"),
    [
        ({"checkpoint.every": 2}, 1),
        ({"checkpoint.every": 2, "stop_after": 5}, 1),
        ({"checkpoint.every": 2, "checkpoint.background": False}, 0),
        ({"checkpoint.every": 6}, 0),  # Its only save after the start is the last.
    ],
)
def test_only_a_background_save_takes_a_copy_and_the_end_has_none(tmp_path, host, settings, copies):
    end = AtTheEnd(host)
    ours = trainer({"output_dir": tmp_path, **settings}, deep(), hooks=[end])
    ours.fit()
    assert copies * SHARE + BLOCK <= end.peak <= copies * SHARE + 2 * BLOCK and end.held < BLOCK
    weights = ours.model.state_dict()
    assert torch.equal(final_weights(tmp_path), torch.cat([weights[name].flatten() for name in sorted(weights)]))


def test_leaving_the_loop_frees_the_copy(tmp_path, host):
    ours = trainer({"output_dir": tmp_path, "checkpoint.every": 2}, deep())
    steps, before = ours.steps(), host.bytes
    assert [next(steps).number for _ in range(3)] == [1, 2, 3] and host.bytes - before >= SHARE
    steps.close()
    assert host.bytes - before < BLOCK


def test_tensors_that_change_their_shapes_still_take_one_copy(host):
    staging = Staging()
    first = staging.take([torch.ones(1000), torch.ones(500)])[0].data_ptr()
    for size in range(501, 510):
        assert staging.take([torch.ones(1000), torch.ones(size)])[0].data_ptr() == first
    assert host.peak == 4 * 1509


@pytest.mark.parametrize("loads", [1, 2], ids=["a resume", "a rollback"])
def test_loading_puts_nothing_large_on_the_host(tmp_path, host, loads):
    trainer({"output_dir": tmp_path}, deep()).fit()
    model = deep("meta")
    trained, host.peak = Trained(model, {}, torch.optim.AdamW(model.parameters())), host.bytes
    before = host.bytes
    for _ in range(loads):
        Saved(tmp_path / "checkpoints/step-00000006").load_trained(trained)
    moments = [state["exp_avg"] for state in trained.optimizer.state.values()]
    assert all(each.is_meta for each in moments) and sum(each.nbytes for each in moments) == WEIGHTS
    assert 0 < host.peak - before < WEIGHTS / 100


@pytest.mark.parametrize("block", [16, 100, 2**20])
def test_safetensors_reads_what_is_written_block_by_block(tmp_path, monkeypatch, block):
    monkeypatch.setattr(tensor_file, "BLOCK_BYTES", block)
    whole = torch.rand(5, 7, 9, generator=torch.Generator().manual_seed(0)) * 3
    views = {"whole": whole, "turned": whole.permute(2, 0, 1), "column": whole[:, 3, 2], "one": whole[1:2, 3, 2]}
    views |= {"number": whole[1, 1, 1], "none": whole[:0], "repeated": whole[0, 0].expand(4, 9), "é": whole[:, :0]}
    tensors = views | {str(dtype): whole[0].to(dtype) for dtype in tensor_file._TYPES}
    tensor_file.save_file(tensors, tmp_path / "file")
    read = load_file(tmp_path / "file")
    assert read.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert (read[name].dtype, read[name].tolist()) == (tensor.dtype, tensor.tolist()), name
