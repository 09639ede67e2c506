"""Generate text from a model in training, or from an exported one."""

from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
import transformers

from toolkit import liveness
from toolkit.data.examples.chat import Chat
from toolkit.data.examples.chat.messages import Conversation, Message
from toolkit.data.examples.chat.prompting import Prompter
from toolkit.data.examples.generation import stop_ids
from toolkit.data.hub import Repository
from toolkit.distributed.world import join
from toolkit.errors import UsageError
from toolkit.models import adapters
from toolkit.models.limits import positions
from toolkit.models.lm.continuation import choose_continuation
from toolkit.models.lm.plain import is_plain
from toolkit.models.model_files import ModelFiles, holds_adapter, loading
from toolkit.models.sampling import Draw, Sample, Sampler


def load_generator(name: str, trusted: bool = False, dtype: torch.dtype | None = None) -> tuple[Any, Any]:
    """A causal or encoder-decoder model on the best device, and its tokenizer.

    `dtype` is by default the stored one, and fp32 for an adapter.
    """
    with loading("MODEL", name):
        repository = Repository(name, trusted=trusted, trust_flag="--trust_remote_code").pinned()
        if holds_adapter(Path(name)):
            # It is merged in fp32, which may not fit a device that 16 bits do.
            model = adapters.load_merged(repository, join().device if dtype in (None, torch.float32) else "cpu")
            for weight in model.parameters():  # Not the buffers, since rotary frequencies need fp32.
                weight.data = weight.data.to(dtype)
        else:
            known = repository.config()
            if any("Classification" in kind for kind in known.architectures or ()):
                raise UsageError(f"{name} is a classifier, which generates no text. Use transformers.pipeline for it.")
            auto = transformers.AutoModelForSeq2SeqLM if known.is_encoder_decoder else transformers.AutoModelForCausalLM
            model = repository.from_pretrained("weights", auto, dtype=dtype or "auto")
        return model.to(join().device), ModelFiles.find(repository).tokenizer()


def generate_ids(model: Any, inputs: Mapping[str, Any], sharded: bool, **options: Any) -> list[list[int]]:
    """What a transformers model writes for each row, without its input and its stop token.

    With `sharded`, a rank that has finished still lends its shards to the others.
    """
    each_token = model.register_forward_pre_hook(lambda *_: liveness.progress())
    with each_token, torch.compiler.set_stance("force_eager"):  # Compiled blocks would compile for each new shape.
        output = model.generate(**inputs, **options, synced_gpus=sharded)
    first = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    stops = options.get("eos_token_id") or stop_ids(model.generation_config)
    # A batch's rows go on with padding after their end, which need not be a special token.
    return [list(takewhile(lambda token: token not in stops, ids[first:])) for ids in output.tolist()]


def generate_text(
    model: Any,
    tokenizer: Any,
    prompt: str,
    tokens: int,
    temperature: float,
    chat: bool | Chat | Prompter,
    limit: int | None = None,
    **options: Any,
) -> str:
    """The prompt with its continuation, or on a new line its answer. It draws from the global generators.

    `limit` is the positions of a model that does not tell its own. `options` are for transformers' `generate`.
    """
    is_seq2seq = not is_plain(model) and model.config.is_encoder_decoder
    prompter = chat if isinstance(chat, Prompter) else _prompter(tokenizer, chat, is_seq2seq)
    is_chat = prompter.has_template
    if is_chat:
        ids = prompter.ids(Conversation([Message("user", prompt)]))
    else:
        ids = _text_ids(tokenizer, prompt, keeps_end=is_seq2seq)
    if limit := positions(model) or limit:
        if len(ids) >= limit:
            return f"{prompt}\n(The prompt fills all {limit} positions of the model.)"
        tokens = min(tokens, limit - len(ids))
    if is_plain(model):
        stops = {tokenizer.eos_token_id, *(chat.turn_ends() if is_chat and isinstance(chat, Chat) else ())}
        draw = Draw(Sample(ids), tokens, seed=int(torch.randint(2**62, ())))
        with torch.compiler.set_stance("force_eager"):
            Sampler(stops, temperature).fill(choose_continuation(model)([ids]), [draw])
        written = draw.sample.tokens
    else:
        row = torch.tensor([ids], device=model.get_input_embeddings().weight.device)
        inputs = {"input_ids": row, "attention_mask": torch.ones_like(row)}
        sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        options = {"max_new_tokens": tokens, "pad_token_id": tokenizer.eos_token_id, **sampling, **options}
        written = generate_ids(model, inputs, sharded=False, **options)[0]  # Every rank writes the same text.
    if is_chat or is_seq2seq:
        return f"{prompt}\n{tokenizer.decode(written, skip_special_tokens=True)}"
    return tokenizer.decode(ids + written, skip_special_tokens=True)


def _prompter(tokenizer: Any, chat: bool | Chat, is_seq2seq: bool) -> Prompter:
    if not isinstance(chat, Chat):
        return Prompter(tokenizer, raw=is_seq2seq or not chat)
    return Prompter(tokenizer, chat.config.template_args, reads_special_tokens=chat.config.special_tokens)


def _text_ids(tokenizer: Any, prompt: str, keeps_end: bool) -> list[int]:
    ids = tokenizer(prompt)["input_ids"]
    if not keeps_end and ids[-1:] == [tokenizer.eos_token_id]:
        ids = ids[:-1]
    return ids or [tokenizer.eos_token_id]
