"""Where a named model's files are. An adapter's folder stands for its base with the adapter merged in."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from transformers.modeling_utils import load_state_dict

from toolkit import migration
from toolkit.data.hub import Repository, is_path
from toolkit.digests import file_digest
from toolkit.errors import UsageError
from toolkit.experiment.folder import RunFolder
from toolkit.files import fingerprint, user_cache
from toolkit.models import plain_export, pretrained, quantization
from toolkit.models.class_order import stored_labels

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
NOTE = "lora.json"
"""What a run knew of its adapter's base."""

_BASE = "base_model_name_or_path"
_BESIDE_WEIGHTS = {_BASE, "revision", "peft_version", "inference_mode"}
_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_OF_HEAD = re.compile(r"\.(score|classifier)\.(\w+\.)?weight$")


@contextmanager
def loading(flag: str, name: str) -> Iterator[None]:
    """Report whatever transformers finds wrong with a name as a mistake in its flag."""
    transformers.utils.logging.disable_progress_bar()
    folder = Path(name)
    if is_path(name) and not folder.is_dir():
        raise UsageError(f"{flag} {name} is not a folder. Give a model's folder, or a name on the Hub.")
    if _holds_model(folder / "model") and not _holds_model(folder):
        raise UsageError(f"{flag} {name} is a run's folder. Its model is in {folder / 'model'}.")
    if flag != "--model.tokenizer":
        plain_export.refuse_to_load(flag, folder)
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # A wrong name or field surfaces as any of a dozen errors.
        reason = " ".join(str(error).split())[:500]
        raise UsageError(
            f"{flag} {name} cannot be loaded: {reason} Check the name and the flags that go with it."
        ) from None


def holds_adapter(folder: Path) -> bool:
    return (folder / CONFIG).exists()


def _holds_model(folder: Path) -> bool:
    return (folder / "config.json").exists() or holds_adapter(folder)


@dataclass(frozen=True)
class Adapter:
    """A folder that peft, or a LoRA run, has written."""

    folder: Path

    @cached_property
    def config(self) -> dict[str, Any]:
        """peft's."""
        config = _read_map(self.folder / CONFIG)
        if not (config.get(_BASE) and isinstance(config[_BASE], str)):
            raise UsageError(f"{self.folder / CONFIG} names no base. Write the model's name there, as {_BASE}.")
        return config

    @cached_property
    def note(self) -> dict[str, Any]:
        """What the export wrote, which the adapter's run has too. Of someone else's adapter, nothing is known."""
        if (self.folder / NOTE).exists():
            return _read_map(self.folder / NOTE)
        run = RunFolder(self.folder.parent)
        if self.folder != run.model:
            return {}
        return migration.export_note(run.read("exported"), self.folder)["lora"] or {}

    @property
    def weights(self) -> Path:
        for name in (WEIGHTS, "adapter_model.bin"):
            if (self.folder / name).is_file():
                return self.folder / name
        raise UsageError(f"{self.folder} has an adapter's config, and no {WEIGHTS}. Copy the whole folder.")

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(tensor.shape) for name, tensor in load_state_dict(self.weights).items()}

    def digest(self) -> str:
        """Of all that it does to its base, wherever the two are."""
        settings = {name: value for name, value in self.config.items() if name not in _BESIDE_WEIGHTS}
        if isinstance(targets := settings.get("target_modules"), list):  # peft writes a set.
            settings["target_modules"] = sorted(targets)
        rounding = self.folder / quantization.NOTE
        rounded = _read_map(rounding).get("weights") if rounding.exists() else None
        return fingerprint(file_digest(self.weights, user_cache() / "digests"), settings, rounded)

    def model_class(self, base: Any) -> Any:
        """The auto class that it was trained in. `base` is its base's config."""
        if name := _CLASSES.get(self.config.get("task_type") or ""):
            return getattr(transformers, name)
        noted = (self.config.get("auto_mapping") or {}).get("base_model_class", "")
        if noted.endswith("Model") and not noted.endswith("HeadModel"):
            return transformers.AutoModel
        default = transformers.AutoModelForSeq2SeqLM if base.is_encoder_decoder else transformers.AutoModelForCausalLM
        return getattr(transformers, f"AutoModelFor{noted.rpartition('For')[2]}", default)

    def labels(self, base: Any) -> list[str] | None:
        """The classes of its own head, if it has one. peft stores only their number, so names are a config's."""
        sizes = [shape[0] for name, shape in self.shapes().items() if _OF_HEAD.search(name) and ".lora_" not in name]
        if not sizes:
            return None
        beside = self.folder / "config.json"
        own = _read_map(beside).get("id2label") if beside.exists() else None
        for names in (own or {}, base.id2label):
            if len(names) == min(sizes):
                return [str(names[index]) for index in sorted(names, key=int)]
        return [f"LABEL_{index}" for index in range(min(sizes))]


def _read_map(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} cannot be read as JSON ({error}). Fix it, or put it back.") from None
    if not isinstance(found, dict):
        raise UsageError(f"{path} holds no JSON object. Put it back.")
    return found


@dataclass(frozen=True)
class ModelFiles:
    base: Repository
    """The whole model, which has the config and any code."""
    adapters: tuple[Adapter, ...] = ()
    """In the order in which they are merged into it."""

    @classmethod
    def find(cls, named: Repository) -> "ModelFiles":
        """A revision that comes with an adapter's folder is that of its base."""
        adapters: list[Adapter] = []
        while named.name and holds_adapter(folder := Path(named.name)):
            if any(folder.samefile(each.folder) for each in adapters):
                raise UsageError(f"{folder} is its own base. Correct {_BASE} in {adapters[0].folder / CONFIG}.")
            adapters.insert(0, Adapter(folder))
            config = adapters[0].config
            named = replace(named, name=config[_BASE], revision=named.revision or config.get("revision"))
        return cls(named, tuple(adapters))

    def refuse_lost_base(self) -> None:
        name = self.base.name
        if self.adapters and is_path(name) and not Path(name).is_dir():
            folder = self.adapters[0].folder
            raise UsageError(
                f"{folder} holds an adapter for {name}, which is not a folder. Put that back, or write where it is now "
                f"as {_BASE} in {folder / CONFIG}."
            )

    @property
    def name(self) -> str:
        return str(self.adapters[-1].folder) if self.adapters else self.base.name

    def below(self) -> "ModelFiles":
        """The model that the last adapter was trained on."""
        return replace(self, adapters=self.adapters[:-1])

    def tokenizer(self) -> Any:
        return self._last_with("tokenizer_config.json", "tokenizer.json").tokenizer()

    def generation_config(self) -> Any:
        return self._last_with("generation_config.json").generation_config()

    def _last_with(self, *names: str) -> Repository:
        for adapter in reversed(self.adapters):
            if any((adapter.folder / name).is_file() for name in names):
                return replace(self.base, name=str(adapter.folder), revision=None)
        return self.base

    def labels(self) -> list[str]:
        """Those of a model that already classifies, in its order."""
        config = pretrained.read_config(self.base)[0]
        for adapter in reversed(self.adapters):
            if adapter.config.get("task_type") == "SEQ_CLS" and (labels := adapter.labels(config)):
                return labels if len(labels) > 1 else []
        return stored_labels(config)
