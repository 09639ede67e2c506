"""Format 2's index, and `save_state` in a loop of one's own."""

import gc
import json
import weakref

import pytest
import torch
from accelerate import Accelerator
from safetensors.torch import save_file
from torch import nn

from tests.scripts import contract
from tests.support import ROOT, flat, network, trainer
from toolkit import Engine, UsageError
from toolkit.checkpoint import tensors
from toolkit.checkpoint.contents import Trained
from toolkit.checkpoint.index import Contents, Held, Index
from toolkit.checkpoint.saved import Saved
from toolkit.checkpoint.snapshot import Snapshot, write_shared
from toolkit.checkpoint.store import Manifest
from toolkit.checkpoint.writers import Writer
from toolkit.distributed.pieces import Piece


@pytest.mark.parametrize("kind", ["schedules", "torch scheduler", "schedule-free", "scaler"])
def test_save_state_and_load_state_carry_an_engine_on_bit_for_bit(kind, tmp_path):
    whole = contract.own_loop(kind, range(8))
    contract.own_loop(kind, range(3)).accelerator.save_state(str(tmp_path))
    resumed = contract.own_loop(kind, range(3, 8), tmp_path)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert not torch.equal(flat(contract.own_loop(kind, range(3, 8)).model), flat(whole.model))
    if kind == "scaler":
        assert resumed.accelerator.scaler.get_scale() == whole.accelerator.scaler.get_scale() != 2.0**10


def test_a_rank_opens_only_the_files_that_hold_its_piece(tmp_path, monkeypatch):
    whole, files = {name: torch.randn(128, 3) for name in "abc"}, []
    for rank in range(64):
        piece = Piece([128, 3], [[(2 * rank, 2 * rank + 2)], [(0, 3)]])
        own = {name: each[2 * rank : 2 * rank + 2].clone() for name, each in whole.items()}
        save_file(own, tmp_path / f"weights-{rank}.safetensors")
        files.append((rank, Contents.of(dict.fromkeys(whole, Held("float32", piece)))))
    index = Index.from_json(Index.of("weights", files).to_json().encode())
    assert len(index.layouts) == 1

    opened, safe_open = [], tensors.safe_open
    monkeypatch.setattr(tensors, "safe_open", lambda path, kind: opened.append(path.name) or safe_open(path, kind))
    monkeypatch.setattr(tensors, "piece_of", lambda target: Piece([128, 3], [[(9, 13)], [(0, 3)]]))
    reader = tensors.Reader(tmp_path, index)
    assert all(torch.equal(reader.fill(name, torch.empty(4, 3)), each[9:13]) for name, each in whole.items())
    assert opened == [f"weights-{rank}.safetensors" for rank in (4, 5, 6)]


def test_ranks_may_hold_different_names_and_quantised_state(tmp_path):
    """As two pipeline stages with a tied weight would. The checkpoint opens in the whole model."""

    def trained(layers):
        model = nn.ModuleDict(layers)
        return Trained(model, {}, torch.optim.SGD(model.parameters(), 0.1))

    layers = {name: nn.Linear(3, 3) for name in ("first", "tied", "last")}
    states, ranks = {}, []
    for name, parameter in nn.ModuleDict(layers).named_parameters():
        codes = torch.randint(256, parameter.shape, dtype=torch.uint8)
        states[name] = {"codes": codes, "scales": torch.rand(2, dtype=torch.float16)}
    for rank, names in enumerate([("first", "tied"), ("tied", "last")]):
        stage = trained({name: layers[name] for name in names})
        stage.optimizer.state.update({each: states[name] for each, name in stage.parameter_names().items()})
        ranks.append(Snapshot(stage, {"rank": rank}, Writer(owns=lambda tensor: True)).write(tmp_path, rank))
    (tmp_path / "manifest.json").write_text(Manifest(0, files=write_shared(tmp_path, ranks)).to_json())

    saved, whole = Saved(tmp_path), trained({name: nn.Linear(3, 3) for name in layers})
    saved.load_weights(whole.model), saved.load_optimizer(whole)
    assert saved.mismatch(whole.model) is None and saved.state == {"rank": 0}
    assert torch.equal(flat(whole.model), flat(nn.ModuleDict(layers)))
    loaded = {name: whole.optimizer.state[each] for each, name in whole.parameter_names().items()}
    torch.testing.assert_close(loaded, states, rtol=0, atol=0)


def sgd_engine(model, **options):
    return Engine(model, torch.optim.SGD(model.parameters(), 0.1), **options)


def test_two_engines_and_the_users_own_objects_share_an_accelerator(tmp_path):
    def build(seed):
        accelerator = Accelerator(cpu=True)
        models = [network(seed=seed + number) for number in range(4)]
        engines = [sgd_engine(model, accelerator=accelerator) for model in models[:2]]
        accelerator.prepare(models[2]), accelerator.register_for_checkpointing(models[3])
        return engines[0].accelerator, models

    (first, saved), (second, loaded) = build(0), build(10)
    first.save_state(str(tmp_path)), second.load_state(str(tmp_path))
    assert torch.equal(flat(nn.ModuleList(saved)), flat(nn.ModuleList(loaded)))


def test_load_state_refuses_what_does_not_fit_before_it_changes_anything(tmp_path):
    sgd_engine(network(seed=1)).accelerator.save_state(str(tmp_path))
    with pytest.raises(UsageError, match="of another model"):
        sgd_engine(nn.Linear(2, 2)).accelerator.load_state(str(tmp_path))
    weights = tmp_path / "engine/weights-0.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4])
    with pytest.raises(UsageError, match="weights-0.safetensors has"):
        sgd_engine(model := network()).accelerator.load_state(str(tmp_path))
    assert torch.equal(flat(model), flat(network()))


def test_a_trainers_checkpoint_has_registered_objects_and_its_weights_once(tmp_path):
    def run(seed, **more):
        ours, other = trainer({"output_dir": tmp_path, **more}), network(seed=seed)
        ours.accelerator.register_for_checkpointing(other)
        ours.fit()
        return other

    assert torch.equal(flat(run(1, stop_after=2)), flat(run(2)))
    files = json.loads((tmp_path / "checkpoints/step-00000006/manifest.json").read_text())["files"]
    kinds = {name.partition("-")[0] for name in files}
    assert kinds == {"weights", "optimizer", "state.json", "random_states_0.pkl", "custom_checkpoint_0.pkl"}


def test_a_state_that_the_release_saved_gives_its_weights(said):
    """Its `save_state` wrote the model alone."""
    engine = sgd_engine(network(seed=1))
    engine.accelerator.load_state(str(ROOT / "tests/checkpoint/format-1/state"))
    assert torch.equal(flat(engine.model), flat(network(seed=7))) and "no state of the Engine's optimizer" in said()


def test_an_engine_is_freed_when_it_is_dropped_or_by_free_memory(tmp_path):
    sgd_engine(network())  # What a first call imports may keep its frames.
    gc.disable()
    try:
        optimizer = weakref.ref(sgd_engine(network()).optimizer)
        assert optimizer() is None
    finally:
        gc.enable()
    accelerator = Accelerator(cpu=True)
    optimizer = weakref.ref(sgd_engine(network(seed=1), accelerator=accelerator).optimizer)
    accelerator.save_state(str(tmp_path))
    accelerator.free_memory()
    assert optimizer() is None
    sgd_engine(model := network(), accelerator=accelerator).accelerator.load_state(str(tmp_path))
    assert torch.equal(flat(model), flat(network(seed=1)))
