"""Rank 1 cannot write its log file, and MLflow's server takes connections and never answers."""

import os
import socket
import sys
from pathlib import Path

from tests.support import trainer
from toolkit.recipe import reporting
from toolkit.runtime import trackers

silent = socket.create_server(("127.0.0.1", 0))
os.environ["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", NO_PROXY="127.0.0.1")
trackers.FAREWELL = 1
Path(sys.argv[1], "logs/rank-1.log").mkdir(parents=True, exist_ok=True)
with reporting():
    trainer({"output_dir": sys.argv[1], "log.trackers": ["mlflow"], "parallel.timeout": 0.5}).fit()
