"""nanoGPT's published settings for Shakespeare on a CPU, as a plain loop in fp32."""

import math
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from peers.common import DEVICE, adamw, update
from torch import Tensor, nn

LAYERS, HEADS, WIDTH, CONTEXT, ROWS, STEPS, WARMUP = 4, 4, 128, 64, 12, 2000, 100


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, bias=False) for _ in range(2))
        self.qkv, self.mixed = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mixed(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


class GPT(nn.Module):
    def __init__(self, characters: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(characters, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))
        for name, weight in self.named_parameters():
            if weight.ndim > 1:
                residual = name.endswith(("mixed.weight", "down.weight"))
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * LAYERS) if residual else 0.02)

    def forward(self, rows: Tensor) -> Tensor:
        logits = self.blocks(self.tokens(rows[:, :-1]) + self.places.weight) @ self.tokens.weight.T
        return F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def rate(done: int) -> float:
    if done < WARMUP:
        return 1e-3 * (done + 1) / (WARMUP + 1)
    return 1e-4 + 9e-4 * (1 + math.cos(math.pi * (done - WARMUP) / (STEPS - WARMUP))) / 2


def main(text: str, seed: str) -> None:
    torch.manual_seed(int(seed))
    characters, ids = torch.tensor(list(Path(text).read_bytes()), device=DEVICE).unique(return_inverse=True)
    train, validation = ids[: int(0.9 * len(ids))].unfold(0, CONTEXT + 1, 1), ids[int(0.9 * len(ids)) :]
    model = GPT(len(characters)).to(DEVICE)
    optimizer = adamw(model, 1e-3, decay=0.1, betas=(0.9, 0.99))
    for done in range(STEPS):
        for group in optimizer.param_groups:
            group["lr"] = rate(done)
        update(done + 1, model(train[torch.randint(len(train), (ROWS,))]), model, optimizer)
    with torch.no_grad():
        rows = validation.unfold(0, CONTEXT + 1, CONTEXT)
        loss = sum(model(part) * len(part) for part in rows.split(64)) / len(rows)
    print(f"validation at step {STEPS}: loss {loss:.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
