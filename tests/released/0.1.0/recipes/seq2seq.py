"""Train an encoder-decoder to summarise or translate, and keep the checkpoint that scores best."""

from dataclasses import dataclass

from toolkit import RecipeConfig, ScoredEvalConfig, Trainer, launch, setting
from toolkit.data import Examples, Pairs, PairsConfig, preview
from toolkit.hooks import Predictions, SampleConfig, Samples
from toolkit.metrics import Scored
from toolkit.models import Export, ModelConfig, load_model, load_tokenizer
from toolkit.tasks import GenerateConfig, LossConfig, Seq2Seq

DEFAULTS = {
    "workers": 1,
    "optim": {"lr": 1e-4},
    "schedule": {"name": "linear", "warmup_fraction": 0.05},
    "eval": {"each_epoch": True, "metrics": ["rouge"]},
    "checkpoint": {"minutes": 30},
}


@dataclass
class Config(RecipeConfig):
    model: ModelConfig = setting(ModelConfig)
    data: PairsConfig = setting(PairsConfig)
    loss: LossConfig = setting(LossConfig)
    generate: GenerateConfig = setting(GenerateConfig, neutral=True)
    sample: SampleConfig = setting(SampleConfig, neutral=True)
    eval: ScoredEvalConfig = setting(ScoredEvalConfig)


def main(config: Config) -> None:
    config.require(
        {"--model.name": config.model.name, "--data.train with prompt and completion columns": config.data.given},
        example='--model.name google-t5/t5-small --data.train pairs.jsonl --data.prefix "summarize: "',
    )
    examples = Examples(config.data, eval_only=config.eval.only)
    tokenizer = load_tokenizer(config.model)
    pairs = Pairs(tokenizer, config.data)
    data = examples.prepare(pairs)
    if config.preview or config.prepare:
        preview(data, config)
        return

    scored = Scored(config.eval.metrics, texts=True)
    if scored.keys and config.data.has_validation:
        config.checkpoint.best = config.checkpoint.best or scored.keys[0]
    longest = max(config.data.seq_len, config.data.target_len)
    model = load_model(config.model, tokenizer, config, longest, kind="Seq2SeqLM")
    pairs.teach_language(model)
    samples = Samples(tokenizer, config.sample, prefix=config.data.prefix)
    Trainer(
        model,
        Seq2Seq(tokenizer, config.data.target_len, config.generate.beams, config.loss),
        data.train,
        config,
        collate=data.collate,
        evals=data.evals,
        metrics=[scored],
        hooks=[Predictions(), samples, Export(tokenizer), *config.monitors()],
    ).fit()


if __name__ == "__main__":
    launch(main, Config, DEFAULTS)
