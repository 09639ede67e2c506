"""Replicas share the writing, and the index finds every piece again."""

import itertools
import random
import statistics
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from toolkit import TrainingError, migration
from toolkit.checkpoint import tensors, values, writers
from toolkit.checkpoint.contents import Trained
from toolkit.checkpoint.index import Contents, Held, Index
from toolkit.checkpoint.saved import Saved
from toolkit.checkpoint.snapshot import Snapshot, write_shared
from toolkit.checkpoint.store import Manifest
from toolkit.checkpoint.writers import Writer
from toolkit.distributed.pieces import Piece
from toolkit.hooks import speed
from toolkit.metrics.recorder import Recorder, merged, stacked, unstacked


def everything(tensor):
    return True


def stepped(layers):
    model = nn.ModuleDict(layers)
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        moments = {"exp_avg": parameter.detach() + 1, "exp_avg_sq": parameter.detach() + 2}
        optimizer.state[parameter] = {"step": torch.tensor(3.0), **moments}
    return Trained(model, {}, optimizer)


def save(folder, stages, replicas):
    """Each stage is a list of what its replicas train."""
    places = [(stage[replica], replica) for stage in stages for replica in range(replicas)]
    ranks = [
        Snapshot(trained, {}, Writer(everything, replica, replicas)).write(folder, rank)
        for rank, (trained, replica) in enumerate(places)
    ]
    (folder / "manifest.json").write_text(Manifest(0, files=write_shared(folder, ranks)).to_json())


@pytest.mark.parametrize("replicas", [2, 5])
def test_replicas_of_stages_with_different_names_write_even_parts_of_one_model(tmp_path, replicas):
    sizes = {"first": 200, "tied": 31, "last": 7}
    layers = {name: nn.Linear(4, size) for name, size in sizes.items()}
    stages = [stepped({name: layers[name] for name in names}) for names in (("first", "tied"), ("tied", "last"))]
    save(tmp_path, [[stage] * replicas for stage in stages], replicas)
    for kind, (first, rows) in itertools.product(("weights", "optimizer"), ((0, 231), (replicas, 38))):
        files = [load_file(tmp_path / f"{kind}-{first + replica}.safetensors") for replica in range(replicas)]
        counts = [sum(each.numel() for each in file.values() if each.ndim) for file in files]
        assert sum(counts) == rows * 5 * (1 if kind == "weights" else 2) and max(counts) - min(counts) <= 2 * 4

    expected, loaded = stepped(layers), stepped({name: nn.Linear(4, size) for name, size in sizes.items()})
    Saved(tmp_path).load_trained(loaded)
    torch.testing.assert_close(loaded.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0)
    states = [each.optimizer.state_dict()["state"] for each in (loaded, expected)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_replicas_that_would_leave_gaps_make_no_checkpoint(tmp_path):
    first, second = (stepped({"layer": nn.Linear(4, 4)}) for _ in range(2))
    del second.optimizer.state[second.model["layer"].bias]
    with pytest.raises(TrainingError, match="replica 1 trains other tensors"):
        save(tmp_path, [[first, second]], 2)


@pytest.mark.parametrize("replicas", [1, 3, 64, 65, 100, 512])
def test_no_more_than_64_replicas_write_and_they_are_spread_out(replicas):
    whole = torch.arange(1000)
    parts = [Writer(everything, each, replicas).parts({"a": whole}, everything)[0] for each in range(replicas)]
    writing = [replica for replica, own in enumerate(parts) if own]
    assert torch.equal(torch.cat([parts[replica]["a"].values for replica in writing]), whole)
    assert len(writing) == min(replicas, 64) and max(np.diff([*writing, replicas])) < replicas / len(writing) + 1


def random_division(rng, size):
    """Of range(size) among some ranks: in even blocks, in uneven ones, or interleaved as stacked matrices are."""
    ranks, indices = rng.randint(1, 6), np.arange(size)
    if (way := rng.randrange(3)) == 0:
        return np.array_split(indices, ranks)
    if way == 1:
        return np.split(indices, sorted(rng.choices(range(size + 1), k=ranks - 1)))
    halves = [np.array_split(half, ranks) for half in np.array_split(indices, 2)]
    return [np.concatenate(parts) for parts in zip(*halves, strict=True)]


def piece(shape, *indices):
    runs = (np.split(each, np.flatnonzero(np.diff(each) != 1) + 1) for each in indices)
    return Piece(shape, [[(int(run[0]), int(run[-1]) + 1) for run in along if len(run)] for along in runs])


def test_any_piece_is_read_from_any_division_among_shards_and_replicas(monkeypatch):
    rng = random.Random(0)
    for _ in range(100):
        shape, replicas = [rng.randint(1, 36), rng.randint(1, 6)], rng.randint(1, 3)
        whole = torch.arange(shape[0] * shape[1]).view(shape)
        holders = list(itertools.product(range(replicas), *(random_division(rng, size) for size in shape)))
        if rng.random() < 0.3:
            rng.shuffle(holders)
        files, ranks = {}, []
        for rank, (replica, rows, columns) in enumerate(holders):
            held = piece(shape, rows, columns)
            monkeypatch.setattr(writers, "piece_of", lambda tensor, held=held: held)
            own, _ = Writer(everything, replica, replicas).parts({"a": whole[rows][:, columns]}, everything)
            if own:
                files[f"weights-{rank}.safetensors"] = SimpleNamespace(get_tensor={"a": own["a"].values}.get)
                ranks.append((rank, Contents.of({"a": Held("int64", own["a"].piece)})))
        monkeypatch.setattr(tensors, "safe_open", lambda path, kind, files=files: files[path.name])
        reader = tensors.Reader(Path(), Index.from_json(Index.of("weights", ranks).to_json().encode()))
        assert torch.equal(reader.read("a"), whole)
        rows, columns = (rng.choice(random_division(rng, size)) for size in shape)
        assert torch.equal(reader.read("a", piece(shape, rows, columns)), whole[rows][:, columns])


@pytest.mark.parametrize(("replicas", "tensor"), [(1, 1), (4, 1), (1, 4)])
def test_the_index_does_not_grow_with_the_shards(replicas, tensor):
    def length(shards):
        rows, ranks = 1600, []
        for rank, (replica, shard, part) in enumerate(np.ndindex(replicas, shards, tensor)):
            first = (part * shards + shard) * rows
            first, end = (first + rows * each * each // replicas**2 for each in (replica, replica + 1))
            held = Held("float32", Piece.rows([shards * tensor * rows, 3], first, end))
            ranks.append((rank, Contents.of({"a": held})))
        return sum(map(len, Index.of("weights", ranks).layouts))

    assert length(8) == length(128) == replicas * tensor


def test_one_process_reads_the_headers_of_a_checkpoint_that_has_no_index(tmp_path, monkeypatch):
    """`once` stands for the job: here it answers a question that was asked before from memory."""
    answers, whole = {}, torch.arange(16.0)
    for rank in range(8):
        pieces = f'{{"a": [[16], [[[{2 * rank}, {2 * rank + 2}]]]]}}'
        own = {"a": whole[2 * rank : 2 * rank + 2].clone()}
        save_file(own, tmp_path / f"weights-{rank}.safetensors", {"pieces": pieces})
    manifest = Manifest(0, files={path.name: {"sha256": path.name} for path in tmp_path.iterdir()}, format=1)
    monkeypatch.setattr(
        tensors, "once", lambda key, make: answers.get(repr(key)) or answers.setdefault(repr(key), make())
    )
    with mock.patch.object(migration.weights, "safe_open", wraps=migration.weights.safe_open) as opened:
        for _ in range(8):
            assert torch.equal(
                tensors.Reader(tmp_path, tensors.read_index(tmp_path, manifest, "weights")).read("a"), whole
            )
    assert opened.call_count == 8


@pytest.mark.parametrize("later", [1, 3, 5, 8])
def test_the_totals_of_a_log_go_through_a_checkpoint_to_any_number_of_ranks(later):
    def add(recorder, rank):
        recorder.record("mean", torch.tensor(0.1 * 7.0**rank), weight=rank + 1.0)
        recorder.record("largest", torch.tensor(-rank), "max")
        if rank % 2:
            recorder.record("some", torch.tensor(rank), "sum")
            recorder.absorb({("metric", "dropped", "listed"): [(rank, [f"row {rank}"])]})
        return recorder

    before, stored = [add(Recorder(), rank) for rank in range(5)], {}
    document = values.encode(stacked([each.on_host() for each in before]), stored)
    after = [Recorder() for _ in range(later)]
    for rank, recorder in enumerate(after):
        for totals in unstacked(values.decode(document, stored.__getitem__), rank, later):
            recorder.absorb(totals)
    add(after[0], 6)
    found = after[0].compute(merged(each.on_host() for each in after))
    mean = sum(0.1 * 7.0**rank * (rank + 1) for rank in (0, 1, 2, 3, 4, 6)) / 22
    assert found == {"mean": pytest.approx(mean), "largest": 0, "some": 4} and len(stored) < 10
    assert after[0].listed == {"listed": ["row 1", "row 3"]}


def test_the_median_of_the_other_ranks():
    rng = random.Random(0)
    for count in range(2, 12):
        seconds = rng.choices([0.5, 1.0, 1.5, 4.0, 9.0], k=count)
        for rank, own in enumerate(seconds):
            assert speed._median_without(own, sorted(seconds)) == statistics.median(
                seconds[:rank] + seconds[rank + 1 :]
            )
