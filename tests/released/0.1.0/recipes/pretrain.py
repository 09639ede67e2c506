"""Pretrain a causal language model on text, from scratch or from a model's weights.

With no flags, it trains a small Llama for about a minute on text that comes with Python.
"""

from dataclasses import dataclass

from toolkit import RecipeConfig, Trainer, launch, setting
from toolkit.data import Corpus, DataConfig, preview
from toolkit.hooks import SampleConfig, Samples
from toolkit.metrics import Accuracy, BitsPerByte, Perplexity, PerSource
from toolkit.models import Export, ModelConfig, load_model, load_tokenizer, token_bytes
from toolkit.tasks import CausalLM, LossConfig

DEFAULTS = {
    "workers": 1,
    "tune_allocator": True,
    "schedule": {"name": "cosine", "warmup_fraction": 0.05, "floor": 0.1},
    "sample": {"prompts": "The"},
    "guard": {"spikes": True},
    "checkpoint": {"minutes": 30},
}


@dataclass
class Config(RecipeConfig):
    model: ModelConfig = setting(ModelConfig)
    data: DataConfig = setting(DataConfig)
    loss: LossConfig = setting(LossConfig)
    sample: SampleConfig = setting(SampleConfig, neutral=True)


def main(config: Config) -> None:
    if config.optim.lr is None:
        config.optim.lr = 5e-5 if config.model.pretrained else 6e-4 if config.model.name else 3e-3
    if config.data.train is None and not (config.max_steps or config.epochs):
        config.max_steps = 300

    corpus = Corpus(config.data, eval_only=config.eval.only)
    tokenizer = load_tokenizer(config.model, corpus)
    data = corpus.prepare(tokenizer, config.seed, config.shuffle)
    if config.preview or config.prepare:
        preview(data, config)
        return

    model = load_model(config.model, tokenizer, config, config.data.seq_len)
    Trainer(
        model,
        CausalLM(config.loss),
        data.train,
        config,
        collate=data.collate,
        evals=data.evals,
        metrics=[Perplexity(), Accuracy(), BitsPerByte(token_bytes(tokenizer)), PerSource(data.sources)],
        hooks=[Samples(tokenizer, config.sample), Export(tokenizer), *config.monitors()],
    ).fit()


if __name__ == "__main__":
    launch(main, Config, DEFAULTS)
