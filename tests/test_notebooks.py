"""The shipped notebooks, in a real kernel."""

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import ROOT, free_port

pytestmark = pytest.mark.slow
INTERRUPT = """
import os, signal
class Interrupt(Hook):
    def on_update(self, trainer, step):
        if step.number == 5:
            os.kill(os.getpid(), signal.SIGINT)
before = signal.getsignal(signal.SIGTERM)
other = Trainer(model, loss, rows, TrainConfig(max_steps=20, precision="bf16"), hooks=[Interrupt()])
[other.fit()["step"], other.fit()["step"], before == signal.getsignal(signal.SIGTERM) == signal.SIG_DFL]
"""


def execute(name, folder, more=lambda cells: [], home=ROOT / "docs/notebooks"):
    """Each code cell's outputs."""
    notebook = nbformat.read(home / f"{name}.ipynb", 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for cell in cells:
        cell.source = cell.source.replace("num_processes=2", f"num_processes=2, use_port={free_port()}")
    notebook.cells = cells + [nbformat.v4.new_code_cell(source) for source in more(cells)]
    NotebookClient(notebook, timeout=200, resources={"metadata": {"path": folder}}).execute()
    assert not [output for cell in notebook.cells for output in cell.outputs if "Warning" in output.get("text", "")]
    return [cell.outputs for cell in notebook.cells]


def result(outputs, kind="text/plain"):
    return outputs[-1]["data"][kind]


def printed(outputs):
    return "".join(output.get("text", "") for output in outputs)


@pytest.fixture(autouse=True)
def _quiet_threads(monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def test_own_parts_also_twice_and_interrupted(tmp_path):
    outputs = execute("own_parts", tmp_path, lambda cells: [cells[2].source, INTERRUPT])
    assert float(result(outputs[2])) < 0.05 and "\r100%" in printed(outputs[2])
    assert "train/largest_weight" in result(outputs[3], "text/html") and result(outputs[4], "image/png")
    assert result(outputs[5]) == result(outputs[2]) and "finished at step 300" in printed(outputs[5])
    assert result(outputs[6]) == "[5, 20, True]"


def test_own_loop(tmp_path):
    assert float(result(execute("own_loop", tmp_path)[-1])) > 0.85


@pytest.mark.matrix
def test_two_processes(tmp_path):
    assert float(result(execute("two_processes", tmp_path)[-1])) < 0.02
    assert "DDP x 2" in (tmp_path / "runs/two/logs/rank-1.log").read_text()
