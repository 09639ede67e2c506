"""The settings that name a model, and the files that they lead to."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from toolkit.data.hub import Repository
from toolkit.errors import UsageError
from toolkit.models.model_files import ModelFiles
from toolkit.settings import SettingError, Settings, setting


@dataclass
class ModelConfig(Settings):
    """Which model and tokenizer to load, and what to change in the model's config."""

    name: str | None = None
    """A Hub name or a folder. An adapter's folder is its base with the adapter merged in. Unset in pretraining: a
    small Llama from scratch."""
    from_scratch: bool = False
    """Take only the architecture and tokenizer from name, with new weights."""
    overrides: dict[str, Any] = setting(dict)
    """Fields of the model's config or generation settings, one flag each: --model.overrides.hidden_size 512. A map
    keeps the keys that are not named."""
    tokenizer: str | None = None
    """A Hub name, a folder, bytes, or bpe (trained on the corpus, to overrides.vocab_size or 4096 tokens). Unset: the
    model's own, or bpe."""
    quantize: Literal["nf4"] | None = None
    """Keep the frozen base's matrices in 4 bits, under --lora.rank. It needs the qlora extra."""
    revision: str | None = None
    """The branch, tag or commit of a name on the Hub. A run keeps the commit that it began with. Unset: main."""
    trust_remote_code: bool = setting(False, per_launch=True)
    """Let the Python code that comes with the model or its tokenizer run. Read it first. No stored run passes this
    on, so give it at every launch."""
    attention: str | None = setting(None, per_launch=True)
    """transformers' attention implementation, such as sdpa or flash_attention_2. Unset: the fastest that is exact."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._need(self.name is not None, "--model.name", "revision")
        size = self.overrides.get("vocab_size", 1)
        if not isinstance(size, int) or size < 1:
            raise SettingError("overrides.vocab_size", f"must be a whole number of at least 1, not {size!r}.")

    @property
    def pretrained(self) -> bool:
        """Whether weights are loaded, as opposed to made anew."""
        return self.name is not None and not self.from_scratch

    @property
    def section(self) -> str:
        """Of the flags that name it."""
        return "model"


def files_of(config: ModelConfig, commits: dict[str, str] | None = None) -> ModelFiles:
    """At the commit that the run keeps. The small Llama's have no name."""
    if config.name is None:
        return ModelFiles(Repository(""))
    trust_flag = f"--{config.section}.trust_remote_code"
    files = ModelFiles.find(Repository(config.name, config.revision, config.trust_remote_code, trust_flag))
    files.refuse_lost_base()
    if config.revision and Path(files.base.name).is_dir():
        raise UsageError(
            f"--{config.section}.revision is for a name on the Hub, and {files.base.name} is a folder. Drop the "
            "revision."
        )
    return replace(files, base=files.base.pinned(commits))
