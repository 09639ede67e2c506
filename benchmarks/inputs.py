"""Make the model folder and the token ids that both sides of a comparison start from, and describe the machine."""

import argparse
from pathlib import Path

import numpy as np
import transformers

from toolkit.distributed.device import matrix_speed
from toolkit.distributed.layout import Layout
from toolkit.models import ModelConfig, load_model, load_tokenizer
from toolkit.models.flops import flops_per_token


def llama(hidden: int, layers: int, vocabulary: int, length: int) -> ModelConfig:
    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "num_attention_heads": hidden // 64}
    return ModelConfig(
        tokenizer="bytes", overrides={**sizes, "vocab_size": vocabulary, "max_position_embeddings": length}
    )


def without_dropout(name: str) -> ModelConfig:
    """Two programs draw different masks, and their losses could not be compared."""
    fields = transformers.AutoConfig.from_pretrained(name).to_dict()
    return ModelConfig(name, overrides={field: 0.0 for field in fields if field.endswith(("dropout", "pdrop"))})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", required=True)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--llama", type=int, nargs=4, metavar=("HIDDEN", "LAYERS", "VOCABULARY", "LENGTH"))
    parser.add_argument("--model")
    args = parser.parse_args()
    if not args.folder:
        layout = Layout(precision=args.precision)
        print(f"machine {layout.describe()}\nprecision {layout.precision}")
        print("matrix peak", matrix_speed(layout.device, layout.dtype, repeats=50))
        return
    config = llama(*args.llama) if args.llama else without_dropout(args.model)
    tokenizer = load_tokenizer(config)
    model = load_model(config, tokenizer)
    model.save_pretrained(args.folder / "model")
    tokenizer.save_pretrained(args.folder / "model")
    np.save(args.folder / "ids.npy", np.array(tokenizer(args.text.read_text(encoding="utf-8"))["input_ids"], np.uint32))
    print("flops per token", flops_per_token(model, args.llama[-1] if args.llama else 0))


if __name__ == "__main__":
    main()
