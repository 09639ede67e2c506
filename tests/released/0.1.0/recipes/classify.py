"""Train a classifier of texts, or of pairs of texts."""

from dataclasses import dataclass

from toolkit import RecipeConfig, ScoredEvalConfig, Trainer, launch, setting
from toolkit.data import Examples, Labelled, LabelledConfig, preview
from toolkit.hooks import Predictions
from toolkit.metrics import Accuracy, Scored
from toolkit.models import Export, ModelConfig, head_labels, load_model, load_tokenizer
from toolkit.tasks import Classification, LossConfig

DEFAULTS = {
    "workers": 1,
    "batch_size": 32,
    "optim": {"lr": 5e-5},
    "schedule": {"name": "linear", "warmup_fraction": 0.1},
    "eval": {"each_epoch": True, "metrics": ["f1"]},
    "checkpoint": {"minutes": 30},
}


@dataclass
class Config(RecipeConfig):
    model: ModelConfig = setting(ModelConfig)
    data: LabelledConfig = setting(LabelledConfig)
    loss: LossConfig = setting(LossConfig)
    eval: ScoredEvalConfig = setting(ScoredEvalConfig)


def main(config: Config) -> None:
    config.require(
        {"--model.name": config.model.name, "--data.train with text and label columns": config.data.given},
        example="--model.name distilbert/distilbert-base-uncased --data.train reviews.csv",
    )
    examples = Examples(config.data, eval_only=config.eval.only)
    tokenizer = load_tokenizer(config.model)
    labelled = Labelled(tokenizer, config.data, head_labels(config.model))
    data = examples.prepare(labelled)
    if config.preview or config.prepare:
        preview(data, config)
        return

    scored = Scored(config.eval.metrics, texts=False)
    model = load_model(
        config.model,
        tokenizer,
        config,
        config.data.seq_len,
        kind="SequenceClassification",
        fields=labelled.model_fields,
    )
    Trainer(
        model,
        Classification(config.loss),
        data.train,
        config,
        collate=data.collate,
        evals=data.evals,
        metrics=[Accuracy(), scored],
        hooks=[Predictions(labelled.labels), Export(tokenizer), *config.monitors()],
    ).fit()


if __name__ == "__main__":
    launch(main, Config, DEFAULTS)
