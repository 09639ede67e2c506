"""Python processes that start at once, as forks of a server that has imported torch and transformers.

A fork has its own pid, session, environment, folder, arguments and output, and imports `toolkit` itself.
`accelerate launch` runs in one unchanged, except that it forks its ranks too.

Only a new interpreter shows what an import does, what happens after `atexit`, or that ranks hash strings differently.
Tests of those pass `fresh=True` to `support.start`. `pytest --fresh` does that for every test.
"""

import atexit
import gc
import importlib
import inspect
import multiprocessing
import os
import runpy
import select
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path

import psutil

LIBRARIES = [
    "accelerate.commands.accelerate_cli",
    "datasets",
    "peft",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.run",
    "torch.utils.tensorboard",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
]
# Python and the libraries read these as they start, so other values get another server.
READ_AT_IMPORT = ("HF_", "HOME", "PYTHON", "TORCH_", "TRANSFORMERS_", "XDG_")


class Fork:
    """The part of `subprocess.Popen` that tests use. `arguments` are those that would follow `python`."""

    stdin = stdout = stderr = None

    def __init__(self, arguments, cwd, env):
        self.args, self.returncode, self._output = arguments, None, b""
        self._status, status = multiprocessing.Pipe(duplex=False)
        self._reader, writer = os.pipe()
        server = _server(frozenset(item for item in env.items() if item[0].startswith(READ_AT_IMPORT)))
        server.send((arguments, Path(cwd or ".").resolve(), env))
        send_handle(server, writer, None)
        send_handle(server, status.fileno(), None)
        os.close(writer)
        status.close()
        self.pid = self._status.recv()

    def poll(self, timeout=0):
        if self.returncode is None and self._status.poll(timeout):
            self.returncode = self._status.recv()
        return self.returncode

    def wait(self):
        return self.poll(None)

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def communicate(self, timeout=600):
        deadline = time.monotonic() + timeout
        while self._reader is not None:
            if not select.select([self._reader], [], [], max(0, deadline - time.monotonic()))[0]:
                raise subprocess.TimeoutExpired(self.args, timeout)
            more = os.read(self._reader, 65536)
            self._output += more
            if not more:
                os.close(self._reader)
                self._reader = None
        if self.poll(max(0, deadline - time.monotonic())) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self._output.decode().replace("\r\n", "\n").replace("\r", "\n"), None


@cache
def _server(variables):
    """A connection to a new server, which ends when this process does."""
    ours, theirs = multiprocessing.Pipe()
    env = {**dict(variables), "PATH": os.environ["PATH"], "CUDA_VISIBLE_DEVICES": ""}
    env.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="passive")
    command = [sys.executable, "-m", "tests.forks"]
    server = subprocess.Popen(command, env=env, stdin=theirs.fileno(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    theirs.close()
    atexit.register(server.wait)
    atexit.register(server.terminate)
    try:
        ours.recv()
    except EOFError:
        raise AssertionError(f"the fork server failed:\n{server.communicate()[0].decode()}") from None
    return ours


def _serve():
    gc.disable()
    for name in LIBRARIES:
        with suppress(ModuleNotFoundError):  # The GPU check runs without `datasets`.
            importlib.import_module(name)
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()
    sys.dont_write_bytecode = False  # Or each fork would compile `toolkit` again.
    signal.signal(signal.SIGCHLD, _reap)
    client = Connection(0)
    client.send("ready")
    while True:
        try:
            arguments, cwd, env = client.recv()
        except EOFError:
            os._exit(0)
        output, status = recv_handle(client), Connection(recv_handle(client))
        if os.fork() == 0:
            _start_and_wait(arguments, cwd, env, output, status)
        os.close(output)
        status.close()


def _reap(*_):
    """Leave no zombies. Ignoring SIGCHLD would too, but `time` would then miss what the forks used."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _start_and_wait(arguments, cwd, env, output, status):
    """Only a parent can learn an exit status, so each fork has one that does nothing else."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    pid = os.fork()
    if pid == 0:
        os.setsid()
        status.send(os.getpid())
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.chdir(cwd)
        if Path(arguments[0]).name == "accelerate":
            _fork_ranks([sys.executable, *arguments], env)
        _become_python(arguments, env)
    os.close(output)
    with suppress(BrokenPipeError):
        status.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _fork_ranks(command, environment):
    """Make this launcher fork where it would start Python."""
    launcher, execute = os.getpid(), subprocess.Popen._execute_child
    cmdline, environ = psutil.Process.cmdline, psutil.Process.environ

    def fork_or_execute(popen, *given):
        asked = inspect.signature(execute).bind(popen, *given).arguments
        program, *arguments = asked["args"]
        if os.getpid() != launcher or program != sys.executable:
            execute(popen, *given)
            return
        popen.pid, popen._child_created = os.fork(), True
        if popen.pid == 0:
            if asked["start_new_session"]:
                os.setsid()
            for number, name in enumerate(["p2cread", "c2pwrite", "errwrite"]):
                if asked[name] != -1:
                    os.dup2(asked[name], number)
            _become_python(arguments, asked["env"])
        popen._close_pipe_fds(
            *(asked[name] for name in ["p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite"])
        )

    subprocess.Popen._execute_child = fork_or_execute
    # Ranks read their launcher's command line and environment, for which the system would give the server's.
    psutil.Process.cmdline = lambda process: command if process.pid == launcher else cmdline(process)
    psutil.Process.environ = lambda process: environment if process.pid == launcher else environ(process)


def _become_python(arguments, env):
    """What `exec` and the interpreter would do before and after the program. Never returns."""
    code = 1
    try:
        _forget_the_parent(dict(env))
        _run(arguments)
        code = 0
    except SystemExit as exit:
        if exit.code is None or isinstance(exit.code, int):
            code = exit.code or 0
        else:
            print(exit.code, file=sys.stderr)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        try:
            threading._shutdown()
            atexit._run_exitfuncs()
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(code)


def _forget_the_parent(env):
    import numpy as np
    import torch

    os.environ.clear()
    os.environ.update(env)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The parent's objects still hold these numbers, so they must not be given to other files.
    null = os.open(os.devnull, os.O_RDWR)
    for path in list(Path("/proc/self/fd").iterdir()):
        if int(path.name) > 2:
            os.dup2(null, int(path.name))
    np.random.seed()
    torch.default_generator.seed()


def _run(arguments):
    if arguments[0] == "-u":
        sys.stdout.reconfigure(line_buffering=True)
        arguments = arguments[1:]
    if arguments[0] == "-c":
        sys.argv, sys.path[0] = ["-c", *arguments[2:]], ""
        main = sys.modules["__main__"] = type(sys)("__main__")
        exec(arguments[1], vars(main))
    elif arguments[0] == "-m":
        sys.argv, sys.path[0] = arguments[1:], str(Path.cwd())
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = arguments, str(Path(arguments[0]).resolve().parent)
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    _serve()
