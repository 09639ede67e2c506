"""Pretrain a convolutional language model on bytes, with a focal loss."""

import math
from dataclasses import dataclass

import torch.nn.functional as F
from torch import nn

from toolkit import RecipeConfig, Trainer, launch, setting
from toolkit.data import Corpus, DataConfig
from toolkit.metrics import Metric, Perplexity
from toolkit.models import Export, ModelConfig, load_tokenizer
from toolkit.tasks import CausalLM


class Block(nn.Module):
    def __init__(self, width, dilation):
        super().__init__()
        self.reach = 2 * dilation
        self.norm = nn.LayerNorm(width)
        self.convolution = nn.Conv1d(width, 2 * width, kernel_size=3, dilation=dilation)
        self.out = nn.Linear(width, width)

    def forward(self, x):
        past = F.pad(self.norm(x).transpose(1, 2), (self.reach, 0))  # On the left, so that no token sees a later one.
        return x + self.out(F.glu(self.convolution(past), dim=1).transpose(1, 2))


class ConvLM(nn.Module):
    def __init__(self, vocabulary, width):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width, dilation) for dilation in (1, 2, 4, 8))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


class Focal(CausalLM):
    def __init__(self, gamma):
        super().__init__()
        self.gamma = gamma

    def loss(self, model, batch):
        log_probs = self.log_probs(model, batch)  # Of shape (rows, length), and 0 where there is no target.
        total = -((1 - log_probs.exp()) ** self.gamma * log_probs).sum()
        outputs = {"losses": -log_probs, "targets": batch["targets"].to(log_probs.device)}
        return total / max(1, self.weight(batch)), outputs


class Surprises(Metric):
    """The share of targets to which the model gave less than 1%."""

    def measure(self, outputs):
        return {"surprises": (outputs["losses"] > math.log(100)).sum(), "targets": (outputs["targets"] >= 0).sum()}

    def compute(self, totals):
        return {"surprises": totals["surprises"] / totals["targets"]}


@dataclass
class Config(RecipeConfig):
    data: DataConfig = setting(DataConfig)
    width: int = setting(128, minimum=1)
    """The number of channels in each block."""
    gamma: float = setting(0.0, minimum=0)
    """How much the loss favours hard targets; 0 is cross-entropy."""


def main(config):
    tokenizer = load_tokenizer(ModelConfig(tokenizer="bytes"))
    data = Corpus(config.data).prepare(tokenizer, config.seed, config.shuffle)
    Trainer(
        ConvLM(len(tokenizer), config.width),
        Focal(config.gamma),
        data.train,
        config,
        collate=data.collate,
        evals=data.evals,
        metrics=[Perplexity(), Surprises()],
        hooks=[Export(tokenizer), *config.monitors()],
    ).fit()


DEFAULTS = {
    "optim": {"lr": 3e-3},
    "schedule": {"name": "cosine", "warmup_fraction": 0.05, "floor": 0.1},
    "checkpoint": {"minutes": 30},
}

if __name__ == "__main__":
    launch(main, Config, DEFAULTS)
