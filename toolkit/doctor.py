"""Check a set-up before the queue does: accelerate launch --config_file CONFIG -m toolkit.doctor"""

import platform
import socket
import statistics
import sys
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from toolkit.console import log, plural
from toolkit.distributed.device import matrix_speed
from toolkit.distributed.layout import Layout, ParallelConfig
from toolkit.distributed.links import layout_speeds, link_speeds
from toolkit.errors import TrainingError
from toolkit.experiment.sharing import cut_off
from toolkit.flags import CommandLine
from toolkit.recipe import reporting
from toolkit.settings import Settings, setting

SLOW = 0.6  # A rank below this fraction of the others' median speed is named.
_PACKAGES = ("torch", "accelerate", "transformers", "tokenizers", "accelerate-toolkit")


@dataclass
class DoctorConfig(Settings):
    output_dir: str = "runs"
    """Where runs will be written, which every node must see."""
    parallel: ParallelConfig = setting(ParallelConfig)


def examine(layout: Layout) -> dict[str, Any]:
    world, device = layout.world, layout.device
    world.barrier()
    return {
        "rank": world.rank,
        "host": socket.gethostname(),
        "device": f"{device} {torch.cuda.get_device_name(device)}" if device.type == "cuda" else str(device),
        "versions": {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}},
        "matrix": matrix_speed(device, layout.dtype) / 1e9,
        **link_speeds(world),
        "layout": layout_speeds(layout.mesh),
    }


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:  # As for a clone on PYTHONPATH.
        return "(not installed)"


def findings(ranks: list[dict[str, Any]]) -> list[str]:
    found = []
    for rank in ranks:
        name = f"rank {rank['rank']} on {rank['host']}"
        for package, own in rank["versions"].items():
            if own != (first := ranks[0]["versions"][package]):
                found.append(f"{name} has {package} {own}, and rank 0 has {first}. Install the same everywhere.")
        for test, what in (("matrix", "multiplies matrices"), ("pair", "all-reduces with its neighbours")):
            others = [other[test] for other in ranks if other is not rank and test in other]
            if others and (share := rank[test] / statistics.median(others)) < SLOW:
                found.append(f"{name} is slow: it {what} at {share:.0%} of the others' speed.")
    return found


def main() -> None:
    with reporting():
        config = CommandLine(DoctorConfig, sys.argv[1:], {}, __doc__ or "").config()
        layout = Layout(config.parallel)
        world, ranks = layout.world, layout.world.gather(examine(layout))
        hosts = len({rank["host"] for rank in ranks})
        log.info("%s joined, on %s: %s", plural(world.size, "rank"), plural(hosts, "host"), layout.describe())
        log.info("rank 0 has %s", ", ".join(f"{name} {own}" for name, own in ranks[0]["versions"].items()))
        for rank in ranks:
            speeds = f"{rank['matrix']:,.0f} GFLOP/s in {layout.precision}"
            if "pair" in rank:
                speeds += f", all-reduce {rank['all-reduce']:.2f} GB/s ({rank['pair']:.2f} with a neighbour)"
            speeds += "".join(f", {name} {speed:.2f} GB/s" for name, speed in rank["layout"].items())
            log.info("rank %d  %s  %s  %s", rank["rank"], rank["host"], rank["device"], speeds)

        problems, folder = findings(ranks), Path(config.output_dir)
        try:
            world.on_main(lambda: folder.mkdir(parents=True, exist_ok=True))
            blind = cut_off(world, folder)
            problems += [f"{rank} does not see {folder}. Put --output_dir on a shared file system." for rank in blind]
        except OSError as error:
            problems.append(f"{folder} cannot be written: {error.strerror}. Choose another --output_dir.")
        if problems:
            raise TrainingError(f"{plural(len(problems), 'problem')} found:\n  " + "\n  ".join(problems))
        log.info("All is well: versions agree, no rank is slow, and every rank sees %s.", folder)


if __name__ == "__main__":
    main()
