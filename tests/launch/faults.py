"""One run of a real recipe, on a disk, a store and a tracker that can each be broken."""

import errno
import re
import signal
import socket
import subprocess
import uuid
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import fsspec
import psutil
from moto.server import ThreadedMotoServer

from tests.support import ROOT, finish, free_port, kill_tree, saved_steps, start_launcher, wait_for

TIMEOUT = 8  # Seconds, for a silent process.
PATIENCE = 120  # Seconds, for a step, or for the job to end after a fault.
FLAGS = (
    "--model.name student --teacher.name teacher --teacher.top_k 8 --data.train text.txt --data.documents paragraph "
    "--data.seq_len 32 --batch_size 5 --micro_batch_size 2 --model.overrides.attention_dropout 0.1 --optim.lr 0.003 "
    f"--log.every 1 --eval.every 13 --checkpoint.every 6 --parallel.timeout {TIMEOUT / 60}"
)
CREDENTIALS = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy", "AWS_DEFAULT_REGION": "us-east-1"}
STORED = {  # Each kind of file, below the disk.
    "a checkpoint's tensors": "{newest}/*.safetensors",
    "a checkpoint's manifest": "{newest}/manifest.json",
    "a checkpoint's state": "{newest}/[swor]*[!t].[jp]*",
    "the token cache": "tokens/**/*",
    "a teacher's part": "answers/*/part-*",
    "a teacher's index": "answers/**/[!p]*",
    "a note": "run/.toolkit/*",
    "the run's record": "run/launches/**/*",
    "config.yaml": "run/config.yaml",
    "metrics.jsonl": "run/metrics.jsonl",
}


class Store:
    """S3 on loopback, which keeps its files while it is down."""

    def __init__(self):
        self.port, self.server = free_port(), None
        self.address = f"http://127.0.0.1:{self.port}"
        self.start()
        self.fs = fsspec.filesystem("s3", key="dummy", secret="dummy", endpoint_url=self.address)
        self.bucket = uuid.uuid4().hex
        self.fs.mkdir(self.bucket)

    def start(self):
        self.server = ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
        self.server.start()

    def files(self, pattern):
        self.fs.invalidate_cache()
        return sorted(self.fs.glob(f"{self.bucket}/{pattern}"))

    @contextmanager
    def down(self):
        self.server.stop()
        self.server._server.server_close()  # Or connections would wait for an answer, and not be refused.
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def silent(self):
        with self.down(), socket.create_server(("127.0.0.1", self.port), backlog=512):
            yield


@contextmanager
def small_disk(path):
    """Yields whether the folder is a file system of its own, which takes root."""
    path.mkdir(parents=True)
    is_own = (
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "test", path], capture_output=True).returncode == 0
    )
    try:
        yield is_own
    finally:
        if is_own:
            subprocess.run(["umount", "--lazy", path], check=True)


class Run:
    """`folder` has the models and the text. All that the run writes goes to `disk`.

    `config` may end in a dimension that its two processes divide, as in cpu_ddp+pipeline.
    """

    def __init__(self, folder, disk, config, steps, store=None, rng=None):
        self.folder, self.disk, self.store, self.rng = folder, disk, store, rng
        self.config, _, dimension = config.partition("+")
        self.path, self.switches = disk / "run", disk.with_name(f"{disk.name}-switches")
        self.switches.mkdir()
        (self.switches / "steps").touch()
        self.flags = [*FLAGS.split(), "--max_steps", steps, "--output_dir", self.path]
        self.flags += ["--data.cache_dir", disk / "tokens", "--teacher.cache", disk / "answers"]
        self.flags += [f"--parallel.{dimension}", 2] if dimension else []
        self.variables = {"SWITCHES": str(self.switches), "OMP_NUM_THREADS": "1"}
        if store:
            self.flags += ["--checkpoint.upload", f"s3://{store.bucket}/{disk.name}", "--log.trackers", "comet_ml"]
            self.variables |= {"AWS_ENDPOINT_URL": store.address, "AWS_EC2_METADATA_DISABLED": "true", **CREDENTIALS}
            self.variables["NO_PROXY"] = "127.0.0.1"
        self.job, self.faults, self.history = None, Counter(), []

    def launch(self):
        script = ROOT / "tests/scripts/distilling.py"
        self.job = start_launcher(self.config, script, *self.flags, cwd=self.folder, **self.variables)
        self.history.append("launch")

    def train(self, steps):
        """Fails if the job ends or stands still first."""
        done = self.switches / "steps"
        goal = done.stat().st_size + steps
        wait_for(lambda: done.stat().st_size >= goal, self.job, PATIENCE)

    def end(self, succeeds=None):
        """Wait for the job. None of its processes may be left, and only the launcher may print a traceback."""
        output = finish(self.job, succeeds, 5 * PATIENCE if succeeds else PATIENCE)
        for pid in self.ranks():
            with suppress(psutil.NoSuchProcess):
                if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                    psutil.Process(pid).wait(10)
        blocks = re.findall(r"Traceback \(most recent call last\):\n(?:.*  .*\n)+", output)
        assert all("accelerate_cli.py" in block for block in blocks), output
        return output

    def ranks(self):
        texts = [path.read_text() for path in sorted(self.switches.glob("pid-*"))]
        return [int(text) for text in texts if text]

    def count(self, fault, detail=""):
        self.faults[fault] += 1
        self.history.append(f"{fault} {detail}".strip())

    # What lasts a while, and which training must outlast.

    @contextmanager
    def full_disk(self):
        with (self.disk / "filler").open("wb", buffering=0) as filler:
            try:
                while True:
                    filler.write(bytes(2**20))
            except OSError as error:
                assert error.errno == errno.ENOSPC
        try:
            yield
        finally:
            (self.disk / "filler").unlink()

    @contextmanager
    def read_only_disk(self):
        """A file system cannot be mounted read-only while files are open, so its files become immutable."""
        subprocess.run(["chattr", "-R", "-f", "+i", self.disk])
        try:
            yield
        finally:
            subprocess.run(["chattr", "-R", "-f", "-i", self.disk])

    @contextmanager
    def switch(self, name):
        (self.switches / name).touch()
        try:
            yield
        finally:
            (self.switches / name).unlink()

    def outages(self, has_own_disk):
        kinds = [
            {"a store that refuses": self.store.down, "a store that is silent": self.store.silent},
            {
                "a tracker that fails": lambda: self.switch("tracker fails"),
                "a tracker that hangs": lambda: self.switch("tracker hangs"),
            },
        ]
        if has_own_disk:
            kinds.append({"a full disk": self.full_disk, "a read-only disk": self.read_only_disk})
        return [self.rng.choice(list(kind.items())) for kind in kinds if self.rng.random() < 0.45]

    # What ends a launch.

    def interrupt(self):
        pids = self.ranks()
        rank = self.rng.randrange(len(pids))
        kinds = ["SIGKILL to the job", "SIGKILL to a rank", "SIGTERM to the job", "SIGTERM to a rank"]
        kinds += ["SIGSTOP to a loader worker", *["SIGSTOP to a rank"] * (len(pids) > 1)]
        kind = self.rng.choice(kinds)
        self.count(kind, f"({rank})")
        if kind == "SIGKILL to the job":
            kill_tree(self.job)
        else:
            process = psutil.Process(self.job.pid if kind.endswith("job") else pids[rank])
            workers = [child for child in process.children() if "reaper" not in " ".join(child.cmdline())]
            targets = workers if kind.endswith("worker") else [process]
            for target in targets:
                target.send_signal(getattr(signal, kind.split()[0]))
        output = self.end()
        if kind == "SIGSTOP to a rank":
            assert f"rank {rank}" in output.lower(), output

    # What happens between launches.

    def flip_a_bit(self):
        kind = self.rng.choice([*STORED, "an uploaded file"])
        steps = saved_steps(self.path)
        if "checkpoint" in kind and len(steps) < 2:  # Nothing could mend the only copy.
            return
        if kind == "an uploaded file":
            files = self.store.files(f"{self.disk.name}/checkpoints/*/*")
            read, write = self.store.fs.cat_file, self.store.fs.pipe_file
        else:
            pattern = STORED[kind].format(newest=f"run/checkpoints/step-{max(steps, default=0):08d}")
            files = sorted(path for path in self.disk.glob(pattern) if path.is_file() and path.stat().st_size)
            read, write = Path.read_bytes, Path.write_bytes
        if files:
            file = self.rng.choice(files)
            data = bytearray(read(file))
            byte, bit = divmod(self.rng.randrange(8 * len(data)), 8)
            data[byte] ^= 1 << bit
            write(file, bytes(data))
            self.count(f"a flipped bit in {kind}", f"({Path(file).name}, byte {byte}, bit {bit})")

    def suffer(self, faults, has_own_disk):
        """Launch until so many faults have struck."""
        with self.switch("slow"):
            while self.faults.total() < faults:
                with ExitStack() as lasting:
                    self._launch_once(lasting, has_own_disk)
                for _ in range(self.rng.choice([0, 1, 1, 2])):
                    self.flip_a_bit()

    def _launch_once(self, lasting, has_own_disk):
        outages = self.outages(has_own_disk)
        early = [each for each in outages if "disk" not in each[0] and len(saved_steps(self.path)) > 1]
        early = [each for each in early if self.rng.random() < 0.4]  # These are there before the launch.
        for name, outage in early:
            lasting.enter_context(outage())
            self.count(name, "(from the start)")
        self.launch()
        lasting.callback(kill_tree, self.job)
        self.train(self.rng.randint(1, 7))
        with ExitStack() as passing:
            for name, outage in outages:
                if (name, outage) not in early:
                    (lasting if self.rng.random() < 0.3 else passing).enter_context(outage())
                    self.count(name)
            self.train(self.rng.randint(7, 14) if outages else 0)
        self.train(self.rng.randint(0, 3))
        self.interrupt()
