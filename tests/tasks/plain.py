"""A small language model that knows nothing of transformers."""

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, causal):
        super().__init__()
        self.causal, self.qkv, self.out = causal, nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        return x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)).tanh()


class Plain(nn.Module):
    """It fails past `positions`, and tells that only if given a `context_length`."""

    def __init__(self, vocabulary=97, positions=32, causal=True, seed=0, **attributes):
        super().__init__()
        torch.manual_seed(seed)
        self.tokens, self.places = nn.Embedding(vocabulary, 16), nn.Parameter(torch.randn(positions, 16))
        self.blocks = nn.ModuleList([Block(causal), Block(causal)])
        self.head = nn.Linear(16, vocabulary, bias=False)
        self.head.weight = self.tokens.weight
        vars(self).update(attributes)

    def embed(self, ids):
        return self.tokens(ids) + self.places[: ids.shape[1]]

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x) / 8
