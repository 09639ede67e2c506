"""Small models, data and processes that many tests share."""

import json
import os
import random
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from tests.forks import Fork
from toolkit import Task, TrainConfig, Trainer

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
TINY = (
    "--model.tokenizer bytes --model.overrides.hidden_size 32 --model.overrides.num_hidden_layers 2 "
    "--data.seq_len 32 --batch_size 4 --sample.tokens 5 --workers 0 --log.tensorboard false"
)


def prose(words, seed=0):
    rng = random.Random(seed)
    stock = ["the", "quick", "brown", "fox,", "jumps", "over", "a", "lazy", "dög.", "007", "NA", "and\n", "then\n\n"]
    return " ".join(rng.choices(stock, k=words))


def network(dropout=0.0, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 4))


def rows(count=22, seed=1):
    """Three positions per row, of which 0 to 3 have a target."""
    generator = torch.Generator().manual_seed(seed)
    x, y = torch.randn(count, 3, 6, generator=generator), torch.randint(4, (count, 3), generator=generator)
    y[torch.arange(3) >= (torch.arange(count) * 7 % 4)[:, None]] = -100
    y[0, 0] = 1
    return [{"x": x[index], "y": y[index], "index": index} for index in range(count)]


class Tagging(Task):
    def loss(self, model, batch):
        logits = model(batch["x"])
        return F.cross_entropy(logits.flatten(0, 1), batch["y"].flatten()), {"logits": logits, "targets": batch["y"]}

    def weight(self, batch):
        return int((batch["y"] >= 0).sum())


def trainer(settings, model=None, task=None, data=None, **options):
    config = TrainConfig.from_dict({"batch_size": 4, "log.every": 1, "log.tensorboard": False, **settings})
    return Trainer(model or network(), task or Tagging(), rows() if data is None else data, config, **options)


def flat(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()]).cpu()


def records(folder):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return [json.loads(line, parse_constant=refuse) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def without_speed(logged):
    return [{key: value for key, value in record.items() if not key.startswith("speed/")} for record in logged]


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in Path(folder, "checkpoints").glob("step-*") if "." not in path.name)


def final_weights(folder):
    from toolkit.checkpoint.saved import Saved

    weights = Saved(Path(folder, "checkpoints", f"step-{saved_steps(folder)[-1]:08d}")).weights
    return torch.cat([weights.read(name).flatten() for name in sorted(weights.names())])


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*") if path.is_file()}


def free_port():
    """Below the system's own choices, which an outgoing connection could take before the test has bound it."""
    for port in random.SystemRandom().sample(range(10_000, 29_000), 100):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("", port))
            return port
    raise OSError("No port is free.")


def environment(**more):
    path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    more.setdefault("OMP_WAIT_POLICY", "passive")  # Spinning threads would starve the test that runs beside this one.
    inherited = {name: value for name, value in os.environ.items() if name != "ACCELERATE_USE_CPU"}
    packages = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**inherited, "PATH": path, "PYTHONPATH": packages, "GLOO_SOCKET_IFNAME": "lo", **more}


def start(*command, cwd=None, fresh=False, **variables):
    """Start a command in a session of its own. Python and `accelerate` are forked, unless `fresh`: see forks.py."""
    program, *arguments = map(str, command)
    if program in (sys.executable, "accelerate") and not fresh and os.environ.get("TESTS_FORK") == "1":
        script = [str(BIN / program)] if program == "accelerate" else []
        return Fork(script + arguments, cwd, environment(**variables))
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    return subprocess.Popen([program, *arguments], cwd=cwd, env=environment(**variables), **options)


def start_launcher(config, *arguments, **options):
    return start(
        "accelerate", "launch", "--config_file", ROOT / "accelerate_configs" / f"{config}.yaml", *arguments, **options
    )


def kill_tree(process):
    """SIGKILL to a process that a test started, and to its descendants."""
    import psutil

    try:
        tree = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    except psutil.NoSuchProcess:
        return
    for each in tree:
        try:
            each.kill()
        except psutil.NoSuchProcess:
            continue


def finish(process, succeeds=True, timeout=300):
    try:
        output = process.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired:
        kill_tree(process)
        raise AssertionError(f"still running after {timeout} s:\n{process.communicate()[0]}") from None
    assert succeeds is None or (process.returncode == 0) == succeeds, output
    return output


def wait_for(condition, process, timeout=180):
    deadline = time.monotonic() + timeout
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            kill_tree(process)
            raise AssertionError(f"it never happened:\n{process.communicate()[0]}")
        time.sleep(0.01)


def logged_steps(folder):
    path = Path(folder, "metrics.jsonl")
    return path.read_bytes().count(b"\n") if path.exists() else 0
