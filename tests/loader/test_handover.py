"""What a worker loads is what the trainer gets, within the usual limit on open files."""

import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from tests.support import ROOT, TINY, finish, prose, records, rows, start, trainer
from toolkit import TrainingError, UsageError
from toolkit.loader import handover
from toolkit.loader.loader import LoaderOptions
from toolkit.loader.opening import Batching
from toolkit.loader.plan import Plan
from toolkit.loader.planner import Budget


class Tagged(torch.Tensor):
    pass


def _tensors(size):
    values = torch.arange(size * 24).reshape(2, 3, 4, size) % 7
    dtypes = [torch.bool, torch.int8, torch.uint16, torch.int64, torch.bfloat16, torch.float8_e4m3fn, torch.complex64]
    floats, named = values.float(), values.clone()
    named.note = "kept"
    return {
        **{str(dtype): values.to(dtype) for dtype in dtypes},
        "channels last": floats.contiguous(memory_format=torch.channels_last),
        "permuted": floats.permute(2, 0, 3, 1),
        "sliced": floats[1, :, 1::2],
        "one of a column": floats[0, 0, :1, 0],
        "expanded": torch.tensor(3).expand(5, size),
        "scalar": torch.tensor(1.5),
        "empty": torch.empty(0, 3),
        "sparse": floats.to_sparse(),
        "conjugate": (floats * 1j).conj(),
        "with a gradient": floats.clone().requires_grad_(),
        "subclass": floats.as_subclass(Tagged),
        "with an attribute": named,
    }


@pytest.mark.parametrize("size", [3, 5001])
def test_tensors_of_every_kind_arrive_as_they_were(size):
    sent = _tensors(size)
    array = np.arange(size * 8)
    got, arrays = handover.unpack(handover.pack((sent, [array, array[::2], np.frombuffer(array.tobytes(), int)])))
    for name, tensor in sent.items():
        assert (type(got[name]), got[name].dtype, got[name].layout) == (type(tensor), tensor.dtype, tensor.layout), name
        assert got[name].requires_grad == tensor.requires_grad
        assert torch.equal(got[name].to_dense().to(torch.complex64), tensor.to_dense().to(torch.complex64)), name
    assert [got[name].stride() for name in ("channels last", "permuted")] == [
        sent[name].stride() for name in ("channels last", "permuted")
    ]
    assert got["with an attribute"].note == "kept"
    assert all(got[name].data_ptr() % 64 == 0 for name in sent if name.startswith("torch."))
    np.testing.assert_equal(arrays, [array, array[::2], array])


def _fit(collate):
    trainer({"max_steps": 2, "workers": 1}, data=rows(), collate=collate).fit()


def _in_a_worker(action):
    def collate(batch):
        extra = action() if torch.utils.data.get_worker_info() else 0
        return {**torch.utils.data.default_collate(batch), "extra": extra}

    return collate


def test_a_batch_that_cannot_be_pickled_is_refused():
    with pytest.raises(UsageError, match=r"^A loader worker cannot hand its batch over: .*lambda.*--workers 0\.$"):
        _fit(_in_a_worker(lambda: lambda: None))


def test_an_error_that_cannot_be_pickled_still_arrives():
    class LocalError(Exception):
        pass

    def fail():
        raise LocalError("no such image")

    with pytest.raises(RuntimeError, match="no such image"):
        _fit(_in_a_worker(fail))


def test_a_lack_of_shared_memory_is_named(monkeypatch):
    def full(tensor):
        raise RuntimeError("No space left on device")

    monkeypatch.setattr(torch.Tensor, "share_memory_", full)
    with pytest.raises(TrainingError, match=r"step of 0\.4 MB: No space left on device.*/dev/shm"):
        _fit(_in_a_worker(lambda: torch.zeros(100_000)))


def test_a_step_of_many_tensors_holds_one_descriptor():
    def collate(batch):
        return {"small": torch.tensor(batch), "large": torch.full([9000], batch[0])}

    ranks = SimpleNamespace(data_rank=0, data_size=1)
    loader = Batching(ranks, collate, len, True).open(range(600), LoaderOptions(Plan(300), 0, workers=1), Budget(1))
    before = psutil.Process().num_fds()
    share = loader.peek()
    loader.stop_workers()
    assert psutil.Process().num_fds() < before + 10
    assert [int(each.batch["large"][-1] + each.batch["small"]) for each in share.micro_batches] == [*range(0, 600, 2)]


LIMITED = """
import resource, runpy, sys, torch
from tests.support import flat, rows, trainer
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))

def collate(batch):
    more = {f"{kind} {n}": torch.ones(n).to(kind) for kind in (torch.bfloat16, torch.bool) for n in (9, 70000)}
    return {**torch.utils.data.default_collate(batch), **more}

settings = {"batch_size": 300, "micro_batch_size": 1, "max_steps": 2}
runs = [trainer({**settings, "workers": n}, data=rows(600), collate=collate) for n in (0, 2)]
for run in runs:
    run.fit()
assert torch.equal(flat(runs[0].model), flat(runs[1].model))
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.matrix
def test_300_micro_batches_fit_in_1024_descriptors(tmp_path):
    (tmp_path / "limited.py").write_text(LIMITED)
    (tmp_path / "prose.txt").write_text(prose(4000))
    flags = f"{TINY} --data.train prose.txt --data.holdout 0 --output_dir run --max_steps 1 --batch_size 300"
    flags += " --micro_batch_size 1 --workers 1 --model.overrides.num_hidden_layers 1"
    finish(start(sys.executable, "limited.py", ROOT / "recipes/pretrain.py", *flags.split(), cwd=tmp_path), timeout=200)
    assert records(tmp_path / "run")[-1]["step"] == 1
