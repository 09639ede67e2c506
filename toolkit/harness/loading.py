"""Find the harness's tasks by name or path, and build their prompts as the `lm_eval` command does."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml
from tqdm import tqdm

from toolkit import seeds
from toolkit.errors import UsageError, suggest
from toolkit.harness.config import BenchmarkEvalConfig
from toolkit.harness.lm import Encoder


class Loaded(NamedTuple):
    """One task, or a group with all that is in it."""

    tasks: dict[str, Any]
    groups: dict[str, Any]


@contextmanager
def harness_seeds() -> Iterator[None]:
    """The `lm_eval` command's. Afterwards the generators are as they were."""
    with seeds.seeded(DEFAULT_OTHER_SEED):
        random.seed(DEFAULT_RANDOM_SEED)
        np.random.seed(DEFAULT_OTHER_SEED)
        yield


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """A task is other people's code and data, and may fail in any way."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"--eval.tasks {name}: {error}") from None
    except Exception as error:
        cause = " ".join(str(error.__cause__ or error).split())[:400].rstrip(".")
        raise UsageError(
            f"--eval.tasks {name} cannot be loaded: {type(error).__name__}: {cause}. {_fix(error)}"
        ) from None


def _fix(error: Exception) -> str:
    if isinstance(error, ImportError):
        return "Install what the task needs."
    if isinstance(error, FileNotFoundError):
        return "A task's data_files are found from the working directory, and its includes from its own."
    if isinstance(error, OSError):
        return "Without a network, a task's data must be in the cache: load it once on a machine that has one."
    return "Check its YAML and its data."


def load_tasks(config: BenchmarkEvalConfig, encoder: Encoder) -> dict[str, Loaded]:
    """By the names of their sets, with each task's `instances` built. A tag or a pattern gives several."""
    if config.apply_chat_template and not encoder.tokenizer.chat_template:
        raise UsageError("--eval.apply_chat_template needs a chat template, and the tokenizer has none. Drop it.")
    built_in = cache(TaskManager)  # Its index of some 14,000 files takes seconds.
    sets: dict[str, Loaded] = {}
    with (
        harness_seeds(),
        patch("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False),  # Or reading a local file would be reported.
        patch("lm_eval.api.task.tqdm", partial(tqdm, disable=True)),
    ):
        for spec in dict.fromkeys(config.tasks):
            with blaming(spec):
                for name, loaded in _load_file(spec) if _is_path(spec) else _load_names(built_in(), spec):
                    if name in sets:
                        raise UsageError(f"{name} is among the tasks twice. Drop one, or rename it in its YAML.")
                    sets[name] = loaded
        for name, task in (each for loaded in sets.values() for each in loaded.tasks.items()):
            with blaming(name):
                _build(task, config, encoder)
    return sets


def _is_path(spec: str) -> bool:
    return spec.lower().endswith((".yaml", ".yml")) or "/" in spec


def _load_file(spec: str) -> Iterator[tuple[str, Loaded]]:
    path = Path(spec).expanduser().resolve()
    if not path.is_file():
        raise UsageError("there is no such file. Give a task's name, or the path of its YAML.")
    written = load_yaml(path, resolve_func=False)
    if "group" in written and isinstance(written.get("task"), list):
        manager = TaskManager(include_path=path.parent, include_defaults=False)
        members = written["task"]
        if not all(each in manager.all_subtasks for each in members):
            manager = TaskManager(include_path=path.parent)
        entry = manager.task_index.get(written["group"])
        if entry is None or entry.yaml_path != path:
            raise UsageError("a group's file must end in .yaml, and no other in its folder may have that group's name.")
        yield from _load_names(manager, written["group"])
    elif isinstance(written.get("task"), str):
        yield from _sets(TaskManager(include_defaults=False).load([str(path)]), written["task"])
    else:
        raise UsageError("the file has no `task: NAME`, and no `group: NAME` with a list of tasks.")


def _load_names(manager: Any, pattern: str) -> Iterator[tuple[str, Loaded]]:
    names: Sequence[str] = manager.match_tasks([pattern])
    if not names:
        raise UsageError(f"there is no such task. {suggest(pattern, manager.all_tasks)} `lm_eval ls tasks` lists them.")
    for name in names:
        yield from _sets(manager.load([name]), name)


def _sets(found: dict[str, Any], name: str) -> Iterator[tuple[str, Loaded]]:
    if not found["tasks"]:
        raise UsageError(f"{name} holds no task.")
    if found["groups"]:
        yield name, Loaded(found["tasks"], found["groups"])
    else:
        yield from ((own, Loaded({own: task}, {})) for own, task in found["tasks"].items())


def _build(task: Any, config: BenchmarkEvalConfig, encoder: Encoder) -> None:
    if getattr(task, "UNSAFE_CODE", False):
        raise UsageError("it runs code that the model writes. Score the export with lm_eval, in a sandbox.")
    if getattr(task, "MULTIMODAL", False):
        raise UsageError("it needs images or sound, and only text is given to the model.")
    own = task.get_config("num_fewshot")
    if own != 0:  # A task that says 0 has no form for examples.
        task.set_config(key="num_fewshot", value=(own or 0) if config.num_fewshot is None else config.num_fewshot)
    task.set_fewshot_seed(seed=DEFAULT_OTHER_SEED)
    chat = config.apply_chat_template
    task.build_all_requests(
        limit=config.max_rows,
        apply_chat_template=chat,
        fewshot_as_multiturn=chat,
        chat_template=encoder.apply_chat_template if chat else None,
    )
