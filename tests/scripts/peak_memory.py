"""Run a recipe, and write how far each rank's anonymous memory grew in each phase: OUT CAP_MB RECIPE FLAGS..."""

import json
import os
import runpy
import sys
import threading
import time
from pathlib import Path

import peft  # noqa: F401  # What the libraries take is no part of the growth.
from transformers import AutoTokenizer, LlamaForCausalLM  # noqa: F401

from toolkit import Trainer
from toolkit.models import Export
from toolkit.recovery.resume import Resume


def anonymous():
    return 1024 * int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0])


def begins(owner, method, name, then):
    original = getattr(owner, method)

    def in_phase(*args, **kwargs):
        phases.append(name)
        result = original(*args, **kwargs)
        sample()
        phases.append(then)
        return result

    setattr(owner, method, in_phase)


def sample():
    phase, grown = phases[-1], anonymous() - start
    peaks[phase] = max(peaks.get(phase, 0), grown)
    if grown > int(cap) * 2**20:
        print(f"Over the cap while {phase}: {peaks}", flush=True)
        os._exit(9)


def watch():
    while True:
        sample()
        time.sleep(0.002)


out, cap, *sys.argv = sys.argv[1:]
phases, peaks, start = ["loading"], {}, anonymous()
begins(sys.modules["toolkit.core.runner"], "place", "loading", "checking")
begins(Resume, "run", "resuming", "training")
begins(Export, "on_run_end", "exporting", "ending")
begins(Trainer, "_end", "ending", "ending")
threading.Thread(target=watch, daemon=True).start()
runpy.run_path(sys.argv[0], run_name="__main__")
Path(out, f"{os.environ.get('RANK', 0)}.json").write_text(json.dumps(peaks))
