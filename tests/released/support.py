from pathlib import Path

from toolkit.checkpoint.saved import Saved

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/interface.yaml"))


def weights_at(run, step):
    weights = Saved(Path(run, f"checkpoints/step-{step:08d}")).weights
    return {name: weights.read(name) for name in weights.names()}
