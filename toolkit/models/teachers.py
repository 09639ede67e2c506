"""Teachers to distil from."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from toolkit import migration
from toolkit.core.config import TrainConfig
from toolkit.data.hub import Repository, is_path
from toolkit.digests import file_digest
from toolkit.errors import UsageError
from toolkit.files import fingerprint, user_cache
from toolkit.models.config import ModelConfig, files_of
from toolkit.models.loading import load_model
from toolkit.models.model_files import ModelFiles, loading
from toolkit.models.vocabulary import spare_ids
from toolkit.settings import SettingError, Settings, setting


@dataclass
class TeacherConfig(Settings):
    """Which model teaches, and whether it runs live or from a cache."""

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
    own = {field.name: getattr(model, field.name) for field in dataclasses.fields(ModelConfig)}
    own.update(name=teacher.name, revision=teacher.revision, trust_remote_code=teacher.trust_remote_code)
    return _OfTeacher(**own)


def load_teacher(
    config: TeacherConfig,
    tokenizer: Any,
    run: TrainConfig,
    seq_len: int | None = None,
    *,
    kind: str = "CausalLM",
    fields: Mapping[str, Any] | None = None,
    deferred: bool = False,
) -> Any:
    """The teacher in the run's precision, once its tokenizer is known to agree with the student's.

    `kind` and `fields` are as in `load_model`.
    """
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
    return load_model(model, tokenizer, run, seq_len, kind=kind, fields=fields, deferred=deferred, **options)


def head_labels(config: ModelConfig, *, teacher: TeacherConfig | None = None) -> list[str]:
    """The labels of a model that already classifies, in its order. If `teacher` names one, they are the teacher's."""
    if teacher and teacher.name:
        config = from_teacher(teacher, ModelConfig())
    if not (config.pretrained and config.name):
        return []
    with loading(f"--{config.section}.name", config.name):
        labels = files_of(config).labels()
    if not labels and config.section == "teacher":
        raise UsageError(
            f"--teacher.name {config.name} does not classify yet. Fine-tune it first with recipes/classify.py, and "
            "give that run's model folder."
        )
    return labels


def teacher_files(name: str) -> dict[str, str]:
    """Recognises a teacher without loading it. Nothing for a folder that is gone."""
    files = ModelFiles.find(Repository(name))
    if files.adapters:
        digests = [adapter.digest() for adapter in files.adapters]
        base = files.base.name
        of_base = teacher_files(base) if is_path(base) else {"teacher": base}
        return {key: fingerprint(value, digests) for key, value in of_base.items()}
    if not Path(name).is_dir():
        is_on_the_hub = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not Path(name).parent.is_dir()
        return {"teacher": name} if is_on_the_hub else {}
    paths = [
        path for path in Path(name).iterdir() if path.suffix in (".safetensors", ".bin") or path.name == "config.json"
    ]
    digests = sorted(file_digest(path, user_cache() / "digests") for path in paths)
    return {"teacher": migration.sampled_files(Path(name)), "teacher files": fingerprint(digests)}
