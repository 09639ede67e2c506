"""Run a recipe as far as its Trainer, with stand-ins for its data and for the values of its weights."""

import os
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import default_collate

from toolkit import recipe
from toolkit.console import quietly
from toolkit.core.config import TrainConfig
from toolkit.core.task import Task, as_task
from toolkit.core.trainer import Trainer
from toolkit.data.config import DataConfig
from toolkit.data.hub import Repository
from toolkit.data.prepared import Prepared
from toolkit.distributed.deferred import defer
from toolkit.distributed.pieces import Piece
from toolkit.distributed.precision import resolve_precision
from toolkit.distributed.world import join
from toolkit.errors import UsageError
from toolkit.flags import CommandLine
from toolkit.harness import BenchmarkEvalConfig
from toolkit.loader.data import indexed_length
from toolkit.model_info import ModelInfo
from toolkit.models import loading, lora, pretrained, students
from toolkit.models.initial_weights import empty_model
from toolkit.models.pruning.cutting import Cut, Cutter
from toolkit.models.pruning.shapes import Shape
from toolkit.models.reference import ReferenceCache
from toolkit.models.teacher_cache import TeacherCache
from toolkit.models.teachers import TeacherConfig, load_teacher
from toolkit.models.tokenizers import load_tokenizer
from toolkit.optim.optimizers import resolve_optimizer
from toolkit.planning.made_up import replace_data

ASSUMED_TOP_K = 64


@dataclass
class Job:
    """What a recipe gives its Trainer. The model's weights are on `meta`."""

    model: Any
    task: Task
    config: TrainConfig
    row: Any
    collate: Callable[[list[Any]], Any]
    optimizer: Optimizer | None
    precision: str = "fp32"
    length_is_assumed: bool = False
    cached_top_k: int = 0
    cached_teacher: nn.Module | None = None
    """One that fills its cache, and is gone before the model is loaded."""
    shards_cached_teacher: bool = True


class _Reached(BaseException):
    """Ends the recipe, whatever errors that catches."""

    def __init__(self, job: Job) -> None:
        self.job = job


@dataclass
class _StandIns:
    flags: Sequence[str]
    on_cpu: bool
    folder: Path
    found: dict[str, Any] = field(default_factory=dict)
    """Fields of the `Job` that are known before the Trainer."""

    def launch(self, main: Any, config_class: Any, defaults: Mapping[str, Any] | None = None) -> None:
        config = CommandLine(config_class, self.flags, defaults or {}, main.__globals__.get("__doc__") or "").config()
        resolve_optimizer(config.optim)
        if self.on_cpu:
            precision = resolve_precision(config.precision, join())
        else:
            precision = "bf16" if config.precision in (None, "auto") else config.precision
        self.found["precision"] = precision
        config.precision = "bf16" if precision == "fp16" else precision  # Of the same size, and a CPU takes it.
        config.output_dir, config.checkpoint.resume = str(self.folder / "run"), None
        config.preview, config.prepare = 0, False
        if isinstance(config.eval, BenchmarkEvalConfig):
            config.eval.tasks = []  # A plan downloads none.
        if isinstance(data := vars(config).get("data"), DataConfig):
            self.found["length_is_assumed"] = not data.seq_len
            replace_data(data, self.folder)
        with quietly():
            main(config)

    def trainer(
        self,
        model: nn.Module,
        task: Any,
        data: Any,
        config: TrainConfig,
        *,
        collate: Any = None,
        optimizer: Optimizer | None = None,
        **others: Any,
    ) -> None:
        row = data[0] if indexed_length(data) else next(iter(data))
        raise _Reached(Job(model, as_task(task), config, row, collate or default_collate, optimizer, **self.found))

    def teacher_cache(self, config: TeacherConfig, tokenizer: Any, run: TrainConfig) -> None:
        self.found |= {"cached_top_k": config.top_k or ASSUMED_TOP_K, "shards_cached_teacher": config.shard}
        if config.name:
            self.found["cached_teacher"] = load_teacher(config, tokenizer, run)

    @contextmanager
    def installed(self) -> Iterator[None]:
        def open_cache(cache: TeacherCache, config: TeacherConfig, tokenizer: Any, _: float, run: TrainConfig) -> None:
            cache.identity, cache.is_whole = {}, False
            self.teacher_cache(config, tokenizer, run)

        def attach(cache: TeacherCache, data: Prepared, seq_len: int | None = None) -> Prepared:
            return data

        def open_reference(cache: ReferenceCache, *arguments: object) -> None:
            cache.digest, cache._is_dry = None, True

        replacements: list[tuple[object, str, object]] = [
            (recipe, "launch", self.launch),
            (Trainer, "__init__", self.trainer),
            (TeacherCache, "__init__", open_cache),
            (TeacherCache, "attach", attach),
            (ReferenceCache, "__init__", open_reference),
            (Repository, "tokenizer", _own_tokenizer_or_bytes),
            (pretrained, "open_weights", _open_nothing),
            (pretrained, "weights_identity", lambda opened: {"first weights": "", "all first weights": ""}),
            (students, "choose_cut", _deepest_cut),
            (loading, "fill_whole", lambda model: None),
            (lora, "lookalikes", lambda *arguments: []),
        ]
        with ExitStack() as stack:
            for owner, name, replacement in replacements:
                stack.enter_context(patch.object(owner, name, replacement))
            yield


def run_to_trainer(path: Path, flags: Sequence[str], on_cpu: bool) -> Job:
    """It reads config.json and the tokenizer, and writes only to a temporary folder."""
    if not (path.suffix == ".py" and path.is_file()):
        raise UsageError(f"{path} is not a recipe. Name its Python file first, as in recipes/finetune.py.")
    with (
        TemporaryDirectory() as folder,
        _StandIns(flags, on_cpu, Path(folder)).installed(),
        patch.dict(os.environ, ACCELERATE_USE_CPU="true"),
        patch.object(sys, "argv", [str(path), *flags]),
        patch.object(sys, "path", [str(path.resolve().parent), *sys.path]),
    ):
        try:
            runpy.run_path(str(path), run_name="__main__")
        except _Reached as reached:
            return reached.job
        except OSError as error:
            raise UsageError(f"{path} reads something by itself, which the plan needs too: {error}.") from None
    raise UsageError(f"{path} ended without making a Trainer, so there is nothing to plan.")


_own_tokenizer = Repository.tokenizer


def _own_tokenizer_or_bytes(repository: Repository) -> Any:
    """A folder may hold config.json alone. The model's size does not depend on its tokenizer."""
    folder = Path(repository.name)
    if folder.is_dir() and not any(any(folder.glob(pattern)) for pattern in ("*token*", "*vocab*", "*.model")):
        return load_tokenizer(loading.ModelConfig(tokenizer="bytes"))
    return _own_tokenizer(repository)


def _open_nothing(auto_class: Any, repository: Repository, architecture: Any, build: dict[str, Any], *_: Any) -> Any:
    model = empty_model(auto_class, repository, architecture, **build)
    ModelInfo().give_to(model)
    for weight in model.parameters():
        if weight.is_meta:
            defer(model, weight, _zeros)
    return pretrained.Opened(model, [], [])


def _deepest_cut(cutter: Cutter, shapes: list[Shape], *_: Any) -> Cut:
    """Which shape wins depends on the weights. This one keeps the most activations."""
    depth, width = shapes[0]
    return Cut(list(range(depth)), [list(range(width))] * depth if width else None)


def _zeros(piece: Piece) -> torch.Tensor:
    return torch.zeros(()).expand(piece.sizes)
