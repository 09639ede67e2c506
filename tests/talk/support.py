"""Models whose answers are known, and transformers' own answers to compare with."""

import io
import sys

import pytest
import torch
import transformers

from tests.recipes.support import save_model
from toolkit.cli import main

END = 258  # <|im_end|>


def user(content):
    return {"role": "user", "content": content}


def toolkit(*words):
    main([str(word) for word in words])


def refusal(capsys, *words):
    with pytest.raises(SystemExit, match="2"):
        toolkit(*words)
    return capsys.readouterr().err


def typed(monkeypatch, content: bytes):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="\n"))


def save_talker(folder, seed=0, **fields):
    """It writes small letters, which depend on all of its prompt, and now and then ends its turn."""
    model = save_model(folder, seed=seed, noise=0.3, tie_word_embeddings=False, **fields)
    with torch.no_grad():
        head = model.lm_head.weight
        head[:97], head[123:END] = 0, 0
        head.mul_(4)[END].mul_(1.3)
    model.save_pretrained(folder)
    return model.eval()


def save_parrot(folder, text: bytes, **fields):
    """Its answer is always `text`, in which no byte may stand twice, since each token follows from the last."""
    model = save_model(folder, hidden_size=260, num_attention_heads=2, tie_word_embeddings=False, **fields)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        model.model.embed_tokens.weight.fill_diagonal_(1)
        for last, following in zip([10, *text], [*text, END], strict=True):
            model.lm_head.weight[following, last] = 9
    model.save_pretrained(folder)


def greedy(folder, messages, tokens, **arguments):
    """transformers' answer, and whether it was cut."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", **arguments)
    output = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, eos_token_id=[256, END])
    written = output[0, inputs["input_ids"].shape[1] :].tolist()
    return tokenizer.decode(written, skip_special_tokens=True), written[-1] not in (256, END)
