"""Failures, signals and restarts of real jobs."""

import os
import signal
import socket
import sys

import psutil
import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file

from tests.support import (
    ROOT,
    TINY,
    final_weights,
    finish,
    free_port,
    kill_tree,
    logged_steps,
    prose,
    records,
    saved_steps,
    start,
    start_launcher,
    wait_for,
    without_speed,
)
from toolkit import UsageError, doctor
from toolkit.distributed import launcher

SMALL = ROOT / "tests/scripts/small.py"
ENDLESS = ("--max_steps", 10**6, "--pause", 0.02, "--checkpoint.every", 0)


def workers(process):
    """In the order in which they were started, which is that of their ranks."""
    return sorted(psutil.Process(process.pid).children(), key=lambda child: (child.create_time(), child.pid))


def two_nodes(*arguments, folders=(None, None)):
    options = ["--num_processes", 2, "--mixed_precision", "no", "--main_process_port", free_port()]
    return [
        start_launcher(
            "multi_node", *options, "--machine_rank", node, *arguments, cwd=folders[node], CUDA_VISIBLE_DEVICES=""
        )
        for node in (0, 1)
    ]


@pytest.mark.parametrize("path", sorted((ROOT / "accelerate_configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_every_config_parses(path):
    config = load_config_from_file(str(path))
    assert (config.num_processes > 1) == (path.stem not in ("cpu", "single_gpu"))
    assert config.fsdp_config.get("fsdp_version") == (2 if path.stem.endswith(("fsdp", "sharded")) else None)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, "DeepSpeed is not supported. Use FSDP2"),
        ({"ACCELERATE_USE_MEGATRON_LM": "true"}, "Megatron-LM is not supported. Use FSDP2"),
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "1"}, "fsdp_version: 2"),
        ({"PARALLELISM_CONFIG_SP_SIZE": "2"}, "Use --parallel.context"),
        ({"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4"}, "--micro_batch_size"),
    ],
)
def test_what_is_unsupported_is_refused(variables, message, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=message):
        launcher.refuse_unsupported()


@pytest.mark.slow
@pytest.mark.matrix
def test_one_process_where_two_were_asked_for_is_refused(tmp_path):
    job = start("accelerate", "launch", "--cpu", "--num_processes", 2, SMALL, cwd=tmp_path, fresh=True)
    output = finish(job, succeeds=False)
    assert "cpu_ddp.yaml" in output and not list(tmp_path.iterdir())


def test_two_processes_that_both_believe_they_are_rank_0_write_nothing(tmp_path):
    script = tmp_path / "own.py"
    script.write_text(
        "from accelerate import Accelerator\nfrom tests.support import trainer\n"
        "trainer({'output_dir': 'run'}, accelerator=Accelerator()).fit()"
    )
    assert "would act as rank 0" in finish(start_launcher("cpu_ddp", script, cwd=tmp_path), succeeds=False)
    assert not (tmp_path / "run").exists()


@pytest.mark.matrix
def test_the_recipe_shards_a_pretrained_model_in_bf16(recipe, tmp_path):
    assert recipe(f"{TINY} --data.train prose.txt --max_steps 20 --output_dir first") == 0
    (tmp_path / "short.txt").write_text("\n".join(prose(5, seed).replace("\n", "") for seed in range(200)))
    flags = (
        "--model.name first/model --data.train short.txt --data.documents line --data.seq_len 32 "
        "--max_steps 3 --precision bf16 --activation_checkpointing"
    )
    finish(
        start_launcher(
            "cpu_fsdp", ROOT / "recipes/pretrain.py", *flags.split(), "--output_dir", "sharded", cwd=tmp_path
        )
    )
    assert recipe(f"{flags} --output_dir alone") == 0
    for key in ("train/loss", "eval/validation/loss"):
        assert records("sharded")[-1][key] == pytest.approx(records("alone")[-1][key], rel=0.01)


def test_an_error_on_one_node_ends_both_and_names_its_rank(tmp_path):
    for node in two_nodes(SMALL, "--output_dir", tmp_path, "--fault", "raise"):
        output = finish(node, succeeds=False, timeout=120)
        assert f"[{socket.gethostname()}, rank 1] Traceback" in output and "a fault on one rank" in output
    assert "a fault on one rank" in (tmp_path / "logs/rank-1.log").read_text()


@pytest.mark.matrix
def test_nodes_that_do_not_share_the_folder_are_caught(tmp_path):
    folders = [tmp_path / "a", tmp_path / "b"]
    for folder in folders:
        folder.mkdir()
    for node in two_nodes(SMALL, "--output_dir", "run", folders=folders):
        assert "cannot see what rank 0 writes" in finish(node, succeeds=False)
    assert not list(tmp_path.glob("*/run/[!.]*"))


def test_ranks_that_were_given_different_things_are_refused_by_name(tmp_path):
    output = finish(start_launcher("cpu_ddp", ROOT / "tests/scripts/disagreeing.py", cwd=tmp_path), succeeds=False)
    for case, cause in {
        "flags": "optim.lr is 1.1 there and 0.1 on rank 0",
        "data": "the training data's",
        "scored": "the validation set is",
        "resumed": "the training data's",
    }.items():
        (line,) = [line for line in output.splitlines() if line.startswith(f"{case}: ")]
        assert "Rank 1 on" in line and cause in line
    assert "batch_size is 9 there and 8 on rank 0" in output and "the recipe ran" not in output
    assert [path.name for path in tmp_path.iterdir()] == ["resumed"] and records(tmp_path / "resumed")[-1]["step"] == 2


@pytest.mark.slow
@pytest.mark.matrix
def test_a_slow_rank_does_not_time_the_others_out(tmp_path):
    script = tmp_path / "slow.py"
    script.write_text(
        "import time\nfrom tests.scripts.small import *\n"
        "def slow(config):\n    time.sleep(12 * int(os.environ['RANK']))\n    main(config)\n"
        "launch(slow, Config, DEFAULTS)"
    )
    finish(
        start_launcher(
            "cpu_ddp", script, "--parallel.timeout", 0.15, "--max_steps", 2, "--output_dir", tmp_path / "run"
        )
    )


@pytest.mark.parametrize("config", ["cpu_ddp", "cpu_fsdp"])
@pytest.mark.quick
def test_a_restart_after_a_killed_rank_is_bit_identical(config, tmp_path):
    flags = (SMALL, "--poison", "22,23,24")
    finish(start_launcher(config, *flags, "--output_dir", tmp_path / "whole"))
    output = finish(
        start_launcher(config, "--max_restarts", 1, *flags, "--fault", "die", "--output_dir", tmp_path / "broken")
    )
    assert "Resuming from" in output and "Rolling back to step 20" in output
    assert torch.equal(final_weights(tmp_path / "broken"), final_weights(tmp_path / "whole"))
    assert without_speed(records(tmp_path / "broken")) == without_speed(records(tmp_path / "whole"))


def test_a_signal_to_one_worker_stops_all_at_the_same_step(tmp_path):
    job = start_launcher("cpu_fsdp", SMALL, *ENDLESS, "--workers", 1, "--output_dir", tmp_path)
    wait_for(lambda: logged_steps(tmp_path) > 3, job)
    workers(job)[1].send_signal(signal.SIGUSR1)
    assert "by a signal" in finish(job)
    assert saved_steps(tmp_path)[-1] == records(tmp_path)[-1]["step"]


@pytest.mark.parametrize("how", ["SIGTERM to the launcher", "Ctrl-C", "SIGKILL to the launcher"])
@pytest.mark.matrix
def test_a_signal_saves_with_loader_workers_running(how, tmp_path):
    job = start_launcher("cpu", SMALL, *ENDLESS, "--workers", 2, "--output_dir", tmp_path, fresh="SIGKILL" in how)
    wait_for(lambda: logged_steps(tmp_path) > 3, job)
    family = psutil.Process(job.pid).children(recursive=True)
    assert len(family) >= 3
    if how == "Ctrl-C":
        os.killpg(job.pid, signal.SIGINT)
    else:
        job.send_signal(getattr(signal, how.split()[0]))
    assert "Stopped after step" in finish(job, succeeds=None)
    assert saved_steps(tmp_path)[-1] == records(tmp_path)[-1]["step"] > 3


def test_commands_steer_a_live_run_and_a_second_run_is_kept_out(tmp_path, monkeypatch):
    from tests.support import trainer
    from toolkit.cli import main as toolkit

    job = start(sys.executable, SMALL, *ENDLESS, "--output_dir", tmp_path)
    try:
        wait_for(lambda: logged_steps(tmp_path) > 1, job)
        monkeypatch.setattr("toolkit.experiment.lock.PATIENCE", 0)
        with pytest.raises(UsageError, match=f"process {job.pid}"):
            trainer({"output_dir": tmp_path}).fit()
        toolkit(["save", str(tmp_path)])
        wait_for(lambda: max(saved_steps(tmp_path), default=0) > 0, job)
        last = logged_steps(tmp_path) + 60
        toolkit(["stop", str(tmp_path), "--at", str(last)])
        assert "by `toolkit stop`" in finish(job) and saved_steps(tmp_path)[-1] == last
    finally:
        kill_tree(job)
    with pytest.raises(SystemExit, match="2"):
        toolkit(["stop", str(tmp_path)])


@pytest.mark.slow
@pytest.mark.matrix
@pytest.mark.parametrize(
    "script", ["accelerate_configs/slurm.sh", pytest.param("tests/scripts/slurm-0.1.0.sh", marks=pytest.mark.soak)]
)
def test_the_slurm_script_stops_requeues_and_resumes(script, tmp_path):
    """On a file system without locks."""
    tools, run = tmp_path / "bin", tmp_path / "run"
    tools.mkdir()
    (tools / "scontrol").write_text(
        f'#!/bin/bash\nif [ "$1" = show ]; then\n'
        f'printf "127.0.0.1\\nlocalhost\\n"; else echo "$@" >> {tmp_path}/calls; fi\n'
    )
    (tools / "srun").write_text(
        "#!/bin/bash\nwhile [[ $1 == --* ]]; do shift; done\n"
        'SLURM_NODEID=1 "$@" & other=$!\nSLURM_NODEID=0 "$@" && wait $other\n'
    )
    (tools / "squeue").write_text("#!/bin/bash\nexit 1\n")
    for tool in tools.iterdir():
        tool.chmod(0o755)
    (tools / "sitecustomize.py").write_text(
        "import errno, os\ndef lockf(*arguments):\n    raise OSError(errno.ENOSYS, 'no locks')\nos.lockf = lockf\n"
    )

    def submit(*flags):
        port = next(
            port for port in range(20000 + os.getpid() % 9000, 30000) if socket.socket().connect_ex(("127.0.0.1", port))
        )
        variables = {
            "SLURM_JOB_NUM_NODES": "2",
            "SLURM_JOB_NODELIST": "node[0-1]",
            "SLURM_JOB_ID": str(port - 20000),
            "CUDA_VISIBLE_DEVICES": "",
        }
        command = ("bash", ROOT / script, ROOT / "accelerate_configs/multi_node.yaml", run, SMALL, *ENDLESS, *flags)
        shell = f'PATH="{tools}:$PATH" PYTHONPATH="{tools}:$PYTHONPATH" exec "$@"'
        return start("bash", "-c", shell, "sbatch", *command, **variables)

    job = submit()
    wait_for(lambda: logged_steps(run) > 3, job)
    job.send_signal(signal.SIGUSR1)
    output = finish(job)
    assert "2 processes" in output and "by `toolkit stop`" in output
    stopped = saved_steps(run)[-1]
    assert stopped == records(run)[-1]["step"] and (tmp_path / "calls").read_text().startswith("requeue ")
    finish(submit("--max_steps", stopped + 2))
    assert [each["step"] for each in records(run)] == list(range(1, stopped + 3))
    assert (tmp_path / "calls").read_text().count("requeue") == 1


def test_the_doctor_reports_every_rank(tmp_path):
    output = finish(start_launcher("cpu_ddp", "-m", "toolkit.doctor", "--output_dir", tmp_path), succeeds=None)
    assert "2 ranks joined" in output and output.count("GFLOP/s") == output.count("all-reduce ") == 2
    assert "All is well" in output or "is slow" in output  # The machine may be busy with another test.


@pytest.mark.slow
@pytest.mark.matrix
def test_the_doctor_measures_what_context_and_pipeline_send(tmp_path):
    flags = "--num_processes 4 --mixed_precision no -m toolkit.doctor --parallel.context 2 --parallel.pipeline 2"
    job = start_launcher("context_fsdp", *flags.split(), "--output_dir", tmp_path, CUDA_VISIBLE_DEVICES="")
    output = finish(job, succeeds=None)
    assert "(FSDP2 x 2, context parallel x 2, pipeline x 2)" in output
    assert output.count("all-to-all") == output.count("to the next stage") == 4


def test_the_doctor_names_slow_ranks_and_other_versions():
    ranks = [
        {"rank": rank, "host": f"node{rank}", "versions": {"torch": "1"}, "matrix": 100, "pair": 10}
        for rank in range(4)
    ]
    assert doctor.findings(ranks) == []
    ranks[1]["matrix"], ranks[2]["pair"], ranks[3]["versions"] = 40, 1, {"torch": "2"}
    found = doctor.findings(ranks)
    assert len(found) == 3 and "node1 is slow" in found[0] and "node2 is slow" in found[1] and "has torch 2" in found[2]


@pytest.mark.parametrize("is_the_launchers", [False, True])
def test_a_scripts_own_arguments_are_not_read_as_the_launchers(tmp_path, is_the_launchers):
    script, option = tmp_path / "loop.py", ["--gradient_accumulation_steps", "4"]
    script.write_text(
        "import torch, toolkit\nm = torch.nn.Linear(1, 1)\ntoolkit.Engine(m, torch.optim.SGD(m.parameters()))"
    )
    arguments = [*option, script] if is_the_launchers else [script, *option]
    said = finish(start_launcher("cpu", *arguments, cwd=tmp_path), succeeds=not is_the_launchers)
    assert ("4 gradient accumulation steps" in said) == is_the_launchers
