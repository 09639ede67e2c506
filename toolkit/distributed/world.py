"""The processes of one job: how they meet, agree and end together."""

import atexit
import os
import socket
import sys
import traceback
import uuid
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState

from toolkit import liveness
from toolkit.console import log, printable
from toolkit.distributed import internals, launcher, process
from toolkit.distributed.exit_barrier import ExitBarrier
from toolkit.distributed.job_watchdog import JobWatchdog
from toolkit.distributed.meeting import Meeting, launcher_has_store, spans_nodes
from toolkit.distributed.network import BLOCK
from toolkit.distributed.peers import ANSWER_SECONDS, Peers, choose_port, connect
from toolkit.distributed.reaper import Orders
from toolkit.distributed.watchdog import Watchdog
from toolkit.errors import TrainingError, UsageError

T = TypeVar("T")
Result = TypeVar("Result")

# Waiting for a peer that prepares data, or writes a large model, is no fault. The watchdog ends a wait that is one.
PATIENT = timedelta(days=7)
LOADING_MINUTES = 30.0


@dataclass
class World:
    """Small collectives on the CPU, which do not wait for the device. Only the watchdog ends one that hangs."""

    rank: int
    size: int
    device: torch.device
    groups: Sequence[Any] = ()
    """That of this rank's block. If there are several blocks, the first rank of each is in a second, with the rest."""
    store: Any = None
    background: "World | None" = None
    """The same processes on groups of their own, for the thread that writes checkpoints."""
    watchdog: Watchdog = field(default_factory=lambda: Watchdog(30))
    secret: bytes = field(default=b"", repr=False)
    """Known to all ranks, and never put into the store."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def barrier(self) -> None:
        self.any([False])

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. Each then pays for all, so prefer `combine` for what recurs."""
        return self._from_main(self.gather_to_main(value))

    def combine(self, value: T, merge: Callable[[list[T]], Result]) -> Result:
        """The main process merges every rank's value, given in their order. Every rank gets the result."""
        values = self.gather_to_main(value)
        return self.on_main(lambda: merge(values))

    def first_problem(self, own: str | None) -> str | None:
        """That of the lowest rank which has one, on every rank."""
        return self.combine(own, lambda problems: next(filter(None, problems), None))

    def gather_to_main(self, value: T) -> list[T]:
        """Every rank's value, on the main process. The others get nothing."""
        values = [value]
        for group in self.groups:
            parts: list[Any] = [None] * group.size() if group.rank() == 0 else []
            dist.gather_object(values, parts or None, group=group, group_dst=0)
            values = [each for part in parts for each in part]
        return values

    def any(self, flags: Sequence[bool]) -> list[bool]:
        """For each flag, whether any rank has it set."""
        if self.size == 1:
            return list(flags)
        counts = torch.tensor(flags, dtype=torch.int32)
        for group in self.groups:
            dist.all_reduce(counts, group=group)
        if self.size > BLOCK:
            dist.broadcast(counts, group=self.groups[0], group_src=0)
        return [count > 0 for count in counts.tolist()]

    def broadcast(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """The main process's tensor, on this device. The others give one of its shape, which may be on `meta`."""
        if self.is_main:
            tensor = tensor.to(self.device).contiguous()
        else:
            tensor = torch.empty(tensor.shape, dtype=dtype, device=self.device)
        dist.broadcast(tensor, src=0)
        return tensor

    def scatter(self, values: Sequence[T] | None) -> T:
        """This rank's entry of the main process's list."""
        held = list(values or ())
        for level, group in reversed(list(enumerate(self.groups))):
            ranks_each = BLOCK if level else 1
            parts = [held[first : first + ranks_each] for first in range(0, len(held), ranks_each)]
            received: list[Any] = [None]
            dist.scatter_object_list(received, parts or None, group=group, group_src=0)
            held = received[0]
        return held[0]

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on the main process. Every rank gets its result, or its error."""
        outcome: Any = None
        if self.is_main:
            try:
                with liveness.working("working for all ranks"):
                    outcome = action()
            except (UsageError, TrainingError, OSError) as error:
                outcome = error
        outcome = self._from_main(outcome)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _from_main(self, value: T) -> T:
        box = [value]
        for group in reversed(self.groups):
            dist.broadcast_object_list(box, group=group, group_src=0)
        return box[0]

    def leave(self) -> None:
        """At the end of a program, together."""
        if dist.is_initialized():
            has_begun = isinstance(self.watchdog, JobWatchdog) and self.watchdog.has_begun
            with self.watchdog.watching() if has_begun else nullcontext():
                self.barrier()
                dist.destroy_process_group()

    def is_first(self, claim: str) -> bool:
        """True on one rank of those that ask, without waiting for any. Without the store, on one rank of each node."""
        if self.store is None:
            return True
        count = liveness.within(ANSWER_SECONDS, lambda: self.store.add(claim, 1))
        return os.environ.get("LOCAL_RANK") == "0" if count is None else count == 1

    def report_failure(self, message: str, status: int) -> None:
        """Tell the user and the other ranks, which then exit. Only the job's first failure is printed."""
        if isinstance(self.watchdog, JobWatchdog):
            self.watchdog.fail(message, status)
        print(message, file=sys.stderr, flush=True)


_worlds: dict[int, World] = {}


def joined() -> World | None:
    return _worlds.get(os.getpid())


def join(timeout_minutes: float = 30) -> World:
    """Meet the other processes of this launch. Later calls return the same world."""
    known = joined()
    if known and (known.size == 1 or dist.is_initialized()) and internals.has_state():
        return known
    if known and isinstance(known.watchdog, JobWatchdog):
        known.watchdog.close()
    launcher.refuse_unsupported()
    process.allow_open_files()
    expected = int(os.environ.get("WORLD_SIZE", "1"))
    found = torch.accelerator.current_accelerator(check_available=True)
    # Apple's GPU has no collectives, so a rehearsal there runs on the CPU.
    cpu = launcher.is_set("ACCELERATE_USE_CPU") or found is None or (found.type == "mps" and expected > 1)

    store, timeout = None, timedelta(minutes=timeout_minutes)
    if "LOCAL_RANK" in os.environ and not dist.is_initialized() and not internals.has_state():
        backend = "gloo" if cpu or not found else dist.get_default_backend_for_device(found)
        meeting = _meet(backend, timeout)
        store, limit = meeting.store, before_training(timeout_minutes)
        dist.init_process_group(backend, store=store, rank=meeting.rank, world_size=meeting.size, timeout=limit)
    elif dist.is_initialized() and launcher_has_store() and spans_nodes():
        _meet("gloo", PATIENT)  # The program has made the default group, and ours need a network too.
    # Accelerate refuses its own mesh on a CPU and beside transformers' tensor parallel, so Layout builds the mesh.
    os.environ["ACCELERATE_USE_PARALLELISM_CONFIG"] = "false"
    if cpu and store is not None and "OMP_NUM_THREADS" not in os.environ:  # From notebook_launcher, which forks.
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)
    state = PartialState(cpu=cpu)
    if state.num_processes != expected and "WORLD_SIZE" in os.environ:
        raise UsageError(
            f"The launcher started {expected} processes, but each sees {state.num_processes} and would act as rank 0. "
            "Let the Trainer make the Accelerator, or on a CPU make yours with Accelerator(cpu=True)."
        )

    world = World(state.process_index, state.num_processes, state.device, store=store)
    if world.size > 1:
        world.groups = _new_groups(world)
        world.background = World(world.rank, world.size, world.device, _new_groups(world))
        world.secret = world.on_main(lambda: os.urandom(32))
    if world.device.type == "cpu":
        launcher.use_cores(world.gather(socket.gethostname()).count(socket.gethostname()))
        if found is None and torch.backends.cuda.is_built() and world.size > 1:
            log.warning("No GPU is visible, so all %d processes run on CPUs.", world.size)
    if world.size > 1:
        world.watchdog = _watch_together(world, timeout_minutes)
    _worlds[os.getpid()] = world
    return world


def _new_groups(world: World) -> list[Any]:
    firsts = range(0, world.size, BLOCK)
    members = [range(first, min(first + BLOCK, world.size)) for first in firsts]
    if len(firsts) > 1:
        members.append(firsts)
    return cpu_groups(world, members)


def cpu_groups(world: World, members: Sequence[Sequence[int]]) -> list[Any]:
    """Every rank takes part in making each group, and keeps those that it is in."""
    # Where a program has bound its NCCL group to a device, the ranks outside a new group would split that one, and
    # wait for those inside, which do not.
    default: Any = dist.group.WORLD
    device, default.bound_device_id = default.bound_device_id, None
    try:
        groups = [dist.new_group(list(ranks), backend="gloo", timeout=PATIENT) for ranks in members]
    finally:
        default.bound_device_id = device
    return [group for group, ranks in zip(groups, members, strict=True) if world.rank in ranks]


def before_training(timeout_minutes: float) -> timedelta:
    """The limit of a device's collective while no watchdog runs. A short one would cut the loading of a model off."""
    return timedelta(minutes=max(timeout_minutes, LOADING_MINUTES))


def _meet(backend: str, timeout: timedelta) -> Meeting:
    try:
        meeting = Meeting(timeout)
        meeting.hold(backend)
    except dist.DistError as error:
        cause = str(error).partition("\n")[0]
        raise TrainingError(f"The first node's launcher does not answer ({cause}). Its output may say why.") from None
    atexit.register(ExitBarrier(meeting.launchers_store, meeting.rank, meeting.size).leave)
    return meeting


def _watch_together(world: World, timeout_minutes: float) -> JobWatchdog:
    """From here on, a failure of any rank ends them all, even those that are stuck in a collective."""
    # A store may outlive a job, and a reaper the job's store.
    prefix, first_host = world.on_main(lambda: (f"watchdog-{uuid.uuid4().hex}", socket.gethostname()))
    pid, orders = os.getpid(), None
    if world.store is not None or launcher_has_store():
        port = world.on_main(lambda: choose_port(in_launcher=process.launcher_can_watch(world.size)))
        peers = connect(port, prefix, world.rank, world.size, timedelta(minutes=max(timeout_minutes, 1)))
        orders = Orders(world.rank, world.size, pid, os.getppid(), 0, port, prefix, world.device.type != "cpu")
    else:  # The program has made the default group, on a store of its own choice.
        store: Any = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
        peers = Peers(dist.PrefixStore(prefix, store.clone()), world.rank, world.size)
    own_names = [group.group_name for group in (world.background or world).groups]
    save_groups = world.combine(own_names, lambda ranks: {name for names in ranks for name in names})
    watchdog, earlier_hook = JobWatchdog(timeout_minutes, peers, first_host, save_groups, orders), sys.excepthook

    def report(*error: Any) -> None:
        if os.getpid() == pid:
            world.report_failure(printable("".join(traceback.format_exception(*error)).rstrip()), 1)
        else:  # A loader's worker. It shares this rank's connection, and its error may only follow from the rank's.
            earlier_hook(*error)

    sys.excepthook = report  # For scripts that do not go through `launch`.
    watchdog.start()
    return watchdog
