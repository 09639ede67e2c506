"""Teachers to distil from, and students cut out of them."""

import copy
import re
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import transformers
from torch import nn

from toolkit import migration
from toolkit.core.config import TrainConfig
from toolkit.data.hub import Repository
from toolkit.digests import file_digest
from toolkit.errors import UsageError
from toolkit.files import fingerprint, user_cache
from toolkit.loaded_info import loaded_info
from toolkit.models import quantization
from toolkit.models.initial_weights import empty_model
from toolkit.models.loading import ModelConfig, files_of, fill_now, load_model
from toolkit.models.model_files import ModelFiles, loading
from toolkit.models.vocabulary import spare_ids
from toolkit.settings import SettingError, Settings, setting


@dataclass
class TeacherConfig(Settings):
    name: str | None = None
    """A Hub name or a folder, also an adapter's. It may be left out once the cache is complete."""
    revision: str | None = None
    """The branch, tag or commit of a name on the Hub. A run and a cache keep the commit that they began with. Unset:
    main."""
    trust_remote_code: bool = setting(False, per_launch=True)
    """Let the Python code that comes with the teacher run. Read it first, and give this at every launch."""
    quantize: Literal["nf4"] | None = None
    """Keep the teacher's matrices in 4 bits. It needs the qlora extra."""
    shard: bool = setting(True, per_launch=True)
    """Under FSDP2, shard the teacher too. false is faster where it fits on each device."""
    top_k: int | None = setting(None, minimum=1)
    """Cache this many of the likeliest tokens for each target. Unset: as in an existing cache."""
    cache: str | None = None
    """A folder for the teacher's outputs. They are computed once, and any later student trains without the teacher."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._need(self.name is not None, "--teacher.name", "revision")
        if self.top_k and not self.cache:
            raise SettingError("top_k", "is for a cached teacher. Add --teacher.cache DIR.")


class _OfTeacher(ModelConfig):
    @property
    def section(self) -> str:
        return "teacher"


def from_teacher(teacher: TeacherConfig, model: ModelConfig) -> ModelConfig:
    """The model's settings, on the teacher's files."""
    own = {field.name: getattr(model, field.name) for field in fields(ModelConfig)}
    own.update(name=teacher.name, revision=teacher.revision, trust_remote_code=teacher.trust_remote_code)
    return _OfTeacher(**own)


@dataclass
class StudentConfig(Settings):
    layers: int | None = setting(None, minimum=1)
    """Start from this many evenly spaced layers of the teacher, in place of --model.name."""


def load_teacher(
    config: TeacherConfig, tokenizer: Any, run: TrainConfig, seq_len: int | None = None, *, deferred: bool = False
) -> Any:
    """The teacher in the run's precision, once its tokenizer is known to agree with the student's."""
    if not config.name:
        raise UsageError("Distillation needs --teacher.name, or a --teacher.cache that is complete.")
    model = from_teacher(config, ModelConfig(quantize=config.quantize))
    with loading("--teacher.name", config.name):
        theirs = files_of(model).tokenizer().get_vocab()
    meanings, spare = {index: token for token, index in theirs.items()}, spare_ids(tokenizer)
    for token, index in sorted(tokenizer.get_vocab().items(), key=lambda pair: pair[1]):
        is_unused = index in spare and index not in meanings and token not in theirs
        if meanings.get(index) != token and not is_unused:
            other = repr(meanings[index]) if index in meanings else "nothing"
            raise UsageError(
                f"The tokenizers differ: id {index} is {token!r} to the student and {other} to the teacher. Use a "
                f"student of the same family, --student.layers, or a new student with --model.tokenizer {config.name}."
            )
    options: dict[str, Any] = {"frozen": True, "everywhere": not config.shard, "flag": "--teacher.name"}
    return load_model(model, tokenizer, run, seq_len, deferred=deferred, **options)


def teacher_files(name: str) -> dict[str, str]:
    """Recognises a teacher without loading it. Nothing for a folder that is gone."""
    files = ModelFiles.find(Repository(name))
    if files.adapters:
        digests = [adapter.digest() for adapter in files.adapters]
        return {key: fingerprint(value, digests) for key, value in teacher_files(files.base.name).items()}
    if not Path(name).is_dir():
        is_on_the_hub = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not Path(name).parent.is_dir()
        return {"teacher": name} if is_on_the_hub else {}
    paths = [
        path for path in Path(name).iterdir() if path.suffix in (".safetensors", ".bin") or path.name == "config.json"
    ]
    digests = sorted(file_digest(path, user_cache() / "digests") for path in paths)
    return {"teacher": migration.sampled_files(Path(name)), "teacher files": fingerprint(digests)}


def load_student(
    model: ModelConfig,
    student: StudentConfig,
    teacher: TeacherConfig,
    tokenizer: Any,
    run: TrainConfig,
    seq_len: int | None = None,
    *,
    deferred: bool = False,
) -> Any:
    """The model that the flags name, or layers of the teacher. The other layers are never read."""
    if not student.layers:
        return load_model(model, tokenizer, run, seq_len, deferred=deferred)
    if model.quantize:
        raise quantization.not_frozen("--model.quantize")
    uncut = from_teacher(teacher, ModelConfig(overrides=model.overrides, attention=model.attention))
    whole = load_model(uncut, tokenizer, run, seq_len, deferred=True)
    total = whole.config.get_text_config().num_hidden_layers
    if student.layers > total:
        raise UsageError(f"--student.layers {student.layers} is more than the teacher's {total}. Lower it.")
    kept = np.linspace(0, total - 1, student.layers).round().astype(int).tolist()

    architecture = copy.deepcopy(whole.config)
    text = architecture.get_text_config()
    for name, value in list(vars(text).items()):
        if isinstance(value, list | tuple) and len(value) == total and "layer" in name:
            setattr(text, name, [value[index] for index in kept])
    text.num_hidden_layers = len(kept)
    if hasattr(text, "attention_types"):  # GPT-Neo's short form of its list of layers.
        text.attention_types = [[text.attention_layers, 1]]
    repository = replace(files_of(uncut).base, revision=loaded_info(whole).revision)
    cut = empty_model(transformers.AutoModelForCausalLM, repository, architecture, attn_implementation=model.attention)
    lengths = {name: len(module) for name, module in whole.named_modules() if isinstance(module, nn.ModuleList)}
    stacks = [  # Another tower, or a layer's experts, may be as many as the layers, but has not become shorter.
        name
        for name, module in cut.named_modules()
        if isinstance(module, nn.ModuleList) and lengths.get(name) == total and len(module) == len(kept) < total
    ]

    def source(name: str) -> str:
        for stack in stacks:
            if match := re.match(rf"{re.escape(stack)}\.(\d+)\.", name):
                return f"{stack}.{kept[int(match[1])]}.{name[match.end() :]}"
        return name

    weights = whole.state_dict(keep_vars=True)
    try:
        cut.load_state_dict({name: weights[source(name)] for name in cut.state_dict()}, assign=True)
    except (IndexError, KeyError, RuntimeError):
        raise UsageError(
            f"--student.layers cannot cut {type(whole).__name__}, whose layers differ by position. Use --model.name."
        ) from None
    cut.generation_config = whole.generation_config
    info = loaded_info(whole)
    info.origin = f"layers {', '.join(map(str, kept))} of {info.origin}"
    info.identity["layers"] = kept
    info.give_to(cut)
    if not deferred:
        fill_now(cut, run)
    return cut
