"""Store the tokens and logits that the transformers on the path gets from each model folder in a folder."""

import json
import sys
from pathlib import Path

import torch
import transformers

TEXTS = ["Hello, world! It's 2048.", " two  spaces\n\nand a naïve 猫", "<|im_start|>user\nhi<|im_end|>"]


def read(folder: Path) -> dict:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    found = {"tokens": [dict(tokenizer(text)) for text in TEXTS], "special": sorted(set(tokenizer.all_special_ids))}
    found["texts"] = [tokenizer.decode(each["input_ids"], skip_special_tokens=True) for each in found["tokens"]]
    if tokenizer.chat_template:
        found["chat"] = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], return_dict=False)
    kind = getattr(transformers, json.loads((folder / "config.json").read_bytes())["architectures"][0])
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    ids = torch.randint(3, 200, (1, 40), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        logits = model(ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})).logits
    found["stops"] = model.generation_config.eos_token_id if model.can_generate() else None
    return found | {"logits": logits[..., :1000].clone(), "missing": sorted(report["missing_keys"])}


def read_all(root: Path) -> dict:
    found = {}
    for folder in sorted(root.iterdir()):
        try:
            found[folder.name] = read(folder)
        except Exception as error:
            found[folder.name] = {"error": f"{type(error).__name__}: {error}"[:300]}
    return found


if __name__ == "__main__":
    torch.save({"version": transformers.__version__, "models": read_all(Path(sys.argv[1]))}, sys.argv[2])
