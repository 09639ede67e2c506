"""One process plays one rank of a large job, through the product's own code, on torch's fake process group.

The main process goes first. It hears from every other rank what it says itself, except at a save, where each one's
part is worked out by the same code. What it sends is kept, and the last rank then plays the same launch from that.
The other ranks' files are sparse, and no device's collective does anything, so the losses mean nothing.
"""

import math
import os
import pickle
import resource
import sys
import time
import traceback
from collections import Counter, defaultdict, deque
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from pathlib import Path
from unittest import mock

import torch
import torch._dynamo  # Or each fork would import it.
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed import fake_pg  # noqa: F401

from toolkit.checkpoint import tensor_file, tensors, writers
from toolkit.checkpoint.index import file_name, unpacked
from toolkit.checkpoint.saver import Saver
from toolkit.checkpoint.snapshot import Snapshot, Written
from toolkit.checkpoint.store import describe_file
from toolkit.core.step import TrainStep
from toolkit.core.trainer import Trainer
from toolkit.distributed import once, world
from toolkit.distributed.mesh import Mesh
from toolkit.distributed.pieces import Piece
from toolkit.distributed.watchdog import Watchdog
from toolkit.distributed.world import World
from toolkit.evaluation.evaluator import Evaluator
from toolkit.experiment import sharing
from toolkit.recovery.checkpointer import Checkpointer
from toolkit.recovery.resume import Resume

OPEN_FILES = 1024
TIMED = {
    "step": (TrainStep, "take"),
    "log": (Trainer, "_log"),
    "evaluation": (Evaluator, "evaluate"),
    "save": (Checkpointer, "save"),
    "resume": (Resume, "run"),
}


def simulate(program, ranks, replicas=1, plays_last=True):
    """Two launches in the present folder, of which the second resumes. `program(rank)` makes one, as a `Rank`.

    Returns the counts of each launch and each of its phases, for "main" and for "last".
    """
    found = defaultdict(list)
    for _ in range(2):
        counts, sent = _forked(Rank(0, ranks, replicas, defaultdict(deque)).play, program)
        found["main"].append(counts)
        if plays_last:
            found["last"].append(_forked(Rank(ranks - 1, ranks, replicas, sent).play, program)[0])
    return found


def _forked(function, argument):
    result = Path("result.pickle").resolve()
    if not (child := os.fork()):
        try:
            result.write_bytes(pickle.dumps(function(argument)))
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    return pickle.loads(result.read_bytes())


class Rank:
    def __init__(self, rank, size, replicas, sent):
        self.rank, self.size, self.replicas, self.sent = rank, size, replicas, sent
        self.counts, self._phase = {}, None
        self._saving = None

    def play(self, program):
        resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
        os.environ.pop("ACCELERATE_USE_CPU", None)
        os.environ.update(RANK=str(self.rank), WORLD_SIZE=str(self.size), LOCAL_RANK=str(self.rank % 8))
        os.environ.update(LOCAL_WORLD_SIZE="8", ACCELERATE_USE_CPU="true", ACCELERATE_USE_FSDP="true", FSDP_VERSION="2")
        os.environ.update(PARALLELISM_CONFIG_DP_REPLICATE_SIZE=str(self.replicas), OMP_NUM_THREADS="1")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # Accelerate asks for them. Nothing connects.
        dist.init_process_group("fake", rank=self.rank, world_size=self.size, store=dist.HashStore())
        sys.addaudithook(lambda event, arguments: event == "open" and self._opened(arguments[0]))
        new_group = dist.new_group
        replaced = [
            (dist, "new_group", lambda ranks=None, **options: new_group(ranks)),
            (Mesh, "_set_timeout", lambda *arguments: None),
            (world, "_watch_together", lambda *arguments: Watchdog(30)),
            (sharing, "PATIENCE", 0),
            (once, "HEAD_START", 0),
            (World, "gather_to_main", _method(self._gather_to_main)),
            (World, "_from_main", _method(self._from_main)),
            (World, "scatter", _method(self._scatter)),
            (Saver, "start", _before(Saver.start, self._note_save)),
            (tensor_file, "save_file", partial(_sparse_if_empty, tensor_file.save_file)),
            (tensors, "safe_open", _before(tensors.safe_open, lambda path, kind: self._opened(path))),
            (Piece, "overlaps", _before(Piece.overlaps, lambda *pieces: self.count("pieces"))),
            *((owner, name, self._timed(phase, getattr(owner, name))) for phase, (owner, name) in TIMED.items()),
        ]
        with ExitStack() as stack:
            for owner, name, value in replaced:
                stack.enter_context(mock.patch.object(owner, name, value))
            program(self)
        groups = [*world.join().groups, *world.join().background.groups]
        return self.counts | {"gloo": Counter(connections=sum(group.size() for group in groups))}, self.sent

    # Counting

    @contextmanager
    def phase(self, name):
        """Its last time counts."""
        self._phase = self.counts[name] = Counter()
        began = time.process_time()
        try:
            yield
        finally:
            self.count("seconds", time.process_time() - began)
            self._phase = None

    def count(self, what, number=1):
        if self._phase is not None:
            self._phase[what] += number

    def _timed(self, phase, method):
        @wraps(method)
        def timed(*arguments, **options):
            with self.phase(phase):
                return method(*arguments, **options)

        return timed

    def _opened(self, path):
        if "step-" in str(path):
            self.count("files")

    @contextmanager
    def _for_another_rank(self):
        phase, self._phase, began = self._phase, None, time.process_time()
        try:
            yield
        finally:
            self._phase = phase
            self.count("seconds", began - time.process_time())

    # The collectives of `World`

    def _receive(self, data):
        self.count("bytes", len(data))
        return pickle.loads(data)

    def _gather_to_main(self, group, value):
        own = pickle.dumps(value)
        if not group.is_main:
            return []
        with self._for_another_rank():
            is_save = isinstance(value, Written)
            others = [pickle.dumps(self._write_as(rank)) if is_save else own for rank in range(1, self.size)]
        return [self._receive(data) for data in (own, *others)]

    def _from_main(self, group, value):
        sent = self.sent["save" if world.joined() and group is world.join().background else "loop"]
        if not group.is_main:
            return self._receive(sent.popleft())
        sent.append(pickle.dumps(value))
        return value

    def _scatter(self, group, values):
        last = self._from_main(group, values[-1] if group.is_main else None)
        return values[0] if group.is_main else last

    # The other ranks' part of a save

    def _note_save(self, saver, manifest, *others):
        lengths = {len(each) for each in saver.trained.model.parameters()}
        self._saving = saver, saver.store.draft(manifest.step), lengths, {}

    def _write_as(self, rank):
        saver, draft, lengths, known = self._saving
        mesh = Mesh(World(rank, self.size, torch.device("cpu")), saver.layout.mesh.sizes)
        shard, shards = mesh.place["shard"], mesh.sizes["shard"]

        def rows_of(shape):
            rows = math.ceil(shape[0] / shards)
            first = min(shape[0], rows * shard)
            return Piece.rows(shape, first, first + rows)

        def piece_of(tensor):
            return rows_of(tensor.shape) if isinstance(tensor, DTensor) else Piece.whole(tensor.shape)

        def local(tensor):
            return torch.empty(piece_of(tensor).sizes, dtype=tensor.dtype, device="meta")

        alike = mesh.place["replicate"], shard == 0, repr([rows_of([length]).sizes for length in lengths])
        if alike not in known:
            with mock.patch.multiple(writers, piece_of=piece_of, local=local):
                known[alike] = rank, Snapshot(saver.trained, {}, writers.Writer.among_replicas(mesh)).write(draft, rank)
        written = _moved(*known[alike], rank, shards, draft)
        generators = draft / f"random_states_{rank}.pkl"
        generators.write_bytes((draft / "random_states_0.pkl").read_bytes())
        written.files[generators.name] = describe_file(generators)
        return written


def _moved(earlier, written, rank, shards, draft):
    """What an earlier rank of the replica wrote, for one whose pieces are as large and lie further down."""
    files, contents = {}, {}
    for kind, held in written.contents.items():
        files[file_name(kind, rank)] = written.files[file_name(kind, earlier)]
        if rank == earlier:
            contents[kind] = held
            continue
        (draft / file_name(kind, rank)).hardlink_to(draft / file_name(kind, earlier))
        runs = []
        for (_, shape), (rows, *others) in zip(unpacked(held.names)[0], held.runs, strict=True):
            shift = (rank - earlier) * math.ceil(shape[0] / shards)
            runs.append([[(start + shift, stop + shift) for start, stop in rows], *others])
        contents[kind] = held._replace(runs=runs)
    return written._replace(files=files, contents=contents)


def _method(bound):
    return lambda *arguments: bound(*arguments)


def _before(function, note):
    def noted(*arguments):
        note(*arguments)
        return function(*arguments)

    return noted


def _sparse_if_empty(save_file, values, path):
    if any(each.is_meta for each in values.values()):
        save_sparse(save_file, values, path)
    else:
        save_file(values, path)


def save_sparse(save_file, values, path):
    """The real header, and a hole for the values."""
    with mock.patch.object(tensor_file, "_blocks", lambda tensor: ()):
        save_file(values, path)
    with path.open("r+b") as file:
        header = int.from_bytes(file.read(8), "little")
        file.truncate(8 + header + sum(each.nbytes for each in values.values()))
