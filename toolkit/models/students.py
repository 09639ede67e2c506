"""A student that is cut out of its teacher."""

import base64
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import transformers

from toolkit.console import log, plural
from toolkit.core.config import TrainConfig
from toolkit.data.prepared import Prepared
from toolkit.errors import UsageError
from toolkit.experiment.stored import decision, stored_run
from toolkit.files import fingerprint
from toolkit.loaded_info import loaded_info
from toolkit.models import quantization
from toolkit.models.config import ModelConfig, files_of
from toolkit.models.loading import fill_now, load_model
from toolkit.models.pruning.choosing import choose_cut
from toolkit.models.pruning.cutting import Cut, Cutter
from toolkit.models.pruning.shapes import Prune, shapes_of_size
from toolkit.models.teachers import TeacherConfig, from_teacher
from toolkit.settings import SettingError, Settings, setting

_DECISION = "student"


@dataclass
class StudentConfig(Settings):
    """How to cut the student out of its teacher."""

    layers: int | None = setting(None, minimum=1)
    """Start from this many evenly spaced layers of the teacher, in place of --model.name."""
    size: float | None = setting(None, minimum=0.001, maximum=1)
    """Start from the teacher's most important layers and MLP neurons, in place of --model.name. It is the share to
    keep of the parameters in the layers."""
    prune: Prune = "auto"
    """What --student.size cuts: MLP neurons (width), layers (depth), or the mix of both with the lowest loss."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._need(self.size is not None, "--student.size", "prune")
        if self.layers and self.size:
            raise SettingError("size", "and --student.layers each say what to keep of the teacher. Drop one.")

    @property
    def given(self) -> bool:
        """Whether a student is to be cut out of the teacher."""
        return bool(self.size or self.layers)

    @property
    def needs_training_rows(self) -> bool:
        """Whether it has yet to be chosen on the training rows, so that even --eval.only must read those."""
        return bool(self.size and not decision(_DECISION))


def load_student(
    model: ModelConfig,
    student: StudentConfig,
    teacher: TeacherConfig,
    tokenizer: Any,
    run: TrainConfig,
    seq_len: int | None = None,
    *,
    data: Prepared | None = None,
    kind: str = "CausalLM",
    fields: Mapping[str, Any] | None = None,
    deferred: bool = False,
) -> Any:
    """The model that the flags name, or a part of the teacher. A student of some `size` is chosen on `data`.

    `kind` and `fields` are as in `load_model`. Every rank must call this.
    """
    load = partial(load_model, tokenizer=tokenizer, run=run, seq_len=seq_len, kind=kind, fields=fields)
    if not student.given:
        return load(model, deferred=deferred)
    flag = "--student.size" if student.size else "--student.layers"
    if model.name or model.from_scratch:
        raise UsageError(f"{flag} stands in place of --model.name and --model.from_scratch. Drop one.")
    if model.quantize:
        raise quantization.not_frozen("--model.quantize")
    uncut = from_teacher(teacher, ModelConfig(overrides=model.overrides, attention=model.attention))

    def cutter_of_teacher(frozen: bool) -> Cutter:
        everywhere = frozen and not teacher.shard
        whole = load(uncut, frozen=frozen, everywhere=everywhere, flag="--teacher.name", deferred=True)
        return Cutter(whole, getattr(transformers, f"AutoModelFor{kind}"), files_of(uncut).base, model.attention, flag)

    cutter = cutter_of_teacher(frozen=False)
    if student.size is None:
        cut = _evenly_spaced(student.layers or 0, cutter.depth)
    elif (stored := stored_run(run)) and _DECISION in stored.decisions:
        cut = _as_stored(stored.decisions[_DECISION], student, cutter)
    else:
        if data is None or data.train is None:
            raise UsageError("--student.size is chosen on training rows. Give --data.train (in Python, data=).")
        shapes = shapes_of_size(cutter, student.size, student.prune)
        cut = choose_cut(cutter_of_teacher(frozen=True), shapes, data, run, teacher.shard)
        if not math.isclose(share := cutter.share(cut), student.size, rel_tol=0.1):
            log.warning("The nearest that this teacher comes to --student.size %g is %.3f.", student.size, share)
    result = cutter.model(cut)
    _describe(result, cut, student, cutter)
    if not deferred:
        fill_now(result, run)
    return result


def _evenly_spaced(layers: int, depth: int) -> Cut:
    if layers > depth:
        raise UsageError(f"--student.layers {layers} is more than the teacher's {depth}. Lower it.")
    return Cut(np.linspace(0, depth - 1, layers).round().astype(int).tolist())


def _describe(model: Any, cut: Cut, student: StudentConfig, cutter: Cutter) -> None:
    info = loaded_info(model)
    info.teacher_layers = info.identity["layers"] = cut.layers
    is_shallower = student.layers or len(cut.layers) < cutter.depth
    kept = f"layers {', '.join(map(str, cut.layers))}" if is_shallower else f"all {plural(cutter.depth, 'layer')}"
    info.origin = f"{kept} of {info.origin}"
    if student.size is None:
        return
    neurons = f", with {len(cut.neurons[0]):,} of {cutter.width:,} neurons in each MLP" if cut.neurons else ""
    info.remarks = [
        *info.remarks,
        f"by importance{neurons}: {cutter.share(cut):.3f} of the teacher's layers' parameters",
    ]
    info.identity["neurons"] = fingerprint(cut.neurons)[:12]
    masks = [_packed(neurons, cutter.width or 0) for neurons in cut.neurons or ()]
    chosen = {"asked": _asked(student, cutter), "layers": cut.layers, "neurons": masks}
    chosen["kept"] = f"{len(cut.layers)} of {plural(cutter.depth, 'layer')}{neurons}"
    info.decisions = {**info.decisions, _DECISION: chosen}


def _asked(student: StudentConfig, cutter: Cutter) -> str:
    """What a stored choice holds for."""
    teacher = plural(cutter.depth, "layer") + (f" of {cutter.width:,} neurons" if cutter.width else "")
    return f"--student.size {student.size} --student.prune {student.prune}, from a teacher with {teacher}"


def _packed(neurons: list[int], width: int) -> str:
    return base64.b64encode(np.packbits(np.isin(np.arange(width), neurons)).tobytes()).decode()


def _as_stored(stored: Mapping[str, Any], student: StudentConfig, cutter: Cutter) -> Cut:
    if stored["asked"] != _asked(student, cutter):
        raise UsageError(
            f"The stored run's student was cut with {stored['asked']}. Give that, or start a new run in another "
            "--output_dir."
        )
    masks = (np.unpackbits(np.frombuffer(base64.b64decode(mask), np.uint8)) for mask in stored["neurons"])
    return Cut(stored["layers"], [np.flatnonzero(mask).tolist() for mask in masks] or None)
