"""Tiny pretrained models of each kind, saved as a user would find them."""

import json
from pathlib import Path

import torch
import transformers

from toolkit.models import ModelConfig, load_tokenizer

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
    "<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QUICK = "--workers 0 --log.tensorboard false"


def tokenizer(template=CHATML):
    made = load_tokenizer(ModelConfig(tokenizer="bytes"))
    made.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    made.chat_template = template
    return made


def save_model(folder, kind="llama", auto="CausalLM", template=CHATML, seed=0, noise=0.0, **fields):
    sizes = {
        "vocab_size": 259,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "eos_token_id": 256,
    }
    own = {
        "llama": {"intermediate_size": 64, "bos_token_id": None},
        "bert": {"intermediate_size": 64, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
        "t5": {
            "d_kv": 8,
            "d_ff": 64,
            "num_decoder_layers": 2,
            "dropout_rate": 0.0,
            "decoder_start_token_id": 257,
            "pad_token_id": 256,
        },
    }
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **{**sizes, **own.get(kind, {}), **fields})
    model = getattr(transformers, f"AutoModel{'For' * bool(auto)}{auto}").from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * noise)
    model.save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return model


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]
