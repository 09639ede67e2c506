"""From the flags of `chat` and `generate` to a model that answers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit import migration
from toolkit.console import log
from toolkit.data.examples.chat import Chat, ChatConfig
from toolkit.data.examples.chat.prompting import Prompter
from toolkit.data.examples.chat.setup import SYSTEM, Setup, lacking_setup
from toolkit.data.prompts import PromptConfig
from toolkit.distributed.precision import DTYPES
from toolkit.distributed.world import join
from toolkit.errors import UsageError
from toolkit.experiment.folder import RunFolder
from toolkit.flags import CommandLine
from toolkit.loaded_info import tokenizer_info
from toolkit.models.generator import load_generator
from toolkit.models.inference.answerer import Answerer, Sampling
from toolkit.settings import Settings, setting

_OF_FORMAT = ("data.template_args", "data.chat_template", "data.special_tokens")


@dataclass
class _Flags(Settings):
    data: PromptConfig = setting(PromptConfig)


def data_config(flags: list[str], reads_file: bool) -> PromptConfig:
    if unknown := [word for word in flags if word.startswith("--") and not word.startswith("--data.")]:
        raise UsageError(f"{unknown[0].partition('=')[0]} is not a flag. --help lists them all.")
    command = CommandLine(_Flags, flags, {"data": {"documents": "line"}})
    if not reads_file and (idle := [name for name in command.typed_names if not name.startswith(_OF_FORMAT)]):
        raise UsageError(f"--{idle[0]} is for reading the file of `toolkit generate --prompts`. Drop it.")
    return command.config().data


def load(
    name: str,
    data: PromptConfig,
    *,
    system: str | None,
    raw: bool,
    precision: str | None,
    trust_remote_code: bool,
    **sampling: Any,
) -> Answerer:
    if raw and (system or data.chat_template or data.template_args):
        raise UsageError("--raw leaves out the chat template. Drop it, or --system and the template's flags.")
    if join().size > 1:
        raise UsageError("This command runs in one process. Start it without `accelerate launch`.")
    place = _model_of(name)
    model, tokenizer = load_generator(place, trust_remote_code, DTYPES[precision] if precision else None)
    tokenizer_info(tokenizer).chat_setup = _setup_in_run(Path(place).resolve())
    if data.chat_template or data.template_args:  # As in training, this sets the one and checks the other.
        Chat(tokenizer, ChatConfig(chat_template=data.chat_template, template_args=data.template_args))
    raw = raw or model.config.is_encoder_decoder
    prompter = Prompter(tokenizer, data.template_args, system, raw=raw, reads_special_tokens=data.special_tokens)
    if system and not prompter.has_template:
        raise UsageError(f"--system needs a chat template, and {name} has none. Drop it, or give --data.chat_template.")
    given = {*data.template_args, *([] if system is None else [SYSTEM])}
    if prompter.has_template and (lacking := [each for each in lacking_setup(tokenizer) if each not in given]):
        flags = ", ".join("--system" if each == SYSTEM else f"--data.template_args.{each}" for each in lacking)
        log.warning(
            "%s was trained with a system prompt or template arguments that its export leaves out. "
            "Give %s, or its run's folder.",
            name,
            flags,
        )
    return Answerer(model, prompter, Sampling(**sampling))


def _setup_in_run(model: Path) -> Setup:
    """Of a model that is still in its run's folder."""
    run = RunFolder(model.parent)
    if model != run.model:
        return {}
    return migration.export_note(run.read("exported"), model).get("chat setup", {})


def _model_of(name: str) -> str:
    run = RunFolder(name)
    if run.model.is_dir():
        return str(run.model)
    if run.is_run():
        newest = run.store.folders()[-1:]
        hint = f" Or make one of a checkpoint: toolkit export {newest[0]} DIR" if newest else ""
        raise UsageError(f"The run in {name} has no model yet. Let it finish.{hint}")
    return str(Path(name).expanduser()) if name.startswith("~") else name
