"""Tune a causal language model on preference pairs with DPO or IPO, in full or with LoRA.

accelerate launch recipes/dpo.py --model.name HuggingFaceTB/SmolLM2-135M-Instruct --data.train pairs.jsonl
"""

from dataclasses import dataclass

from toolkit import CausalEvalConfig, RecipeConfig, Trainer, launch, setting
from toolkit.data import Examples, Preferences, PreferencesConfig, preview
from toolkit.harness import with_benchmarks
from toolkit.hooks import Predictions, SampleConfig, Samples
from toolkit.models import Export, LoraConfig, ModelConfig, add_lora, load_model, load_tokenizer
from toolkit.tasks import DPO, AnswerConfig, Answers, DPOConfig, LossConfig, ReferenceCache

DEFAULTS = {
    "workers": 1,
    "schedule": {"name": "cosine", "warmup_fraction": 0.1, "floor": 0.1},
    "eval": {"each_epoch": True},
    "checkpoint": {"minutes": 30},
}


@dataclass
class Config(RecipeConfig):
    model: ModelConfig = setting(ModelConfig)
    lora: LoraConfig = setting(LoraConfig)
    data: PreferencesConfig = setting(PreferencesConfig)
    dpo: DPOConfig = setting(DPOConfig)
    loss: LossConfig = setting(LossConfig)
    generate: AnswerConfig = setting(AnswerConfig, neutral=True)
    sample: SampleConfig = setting(SampleConfig, neutral=True)
    eval: CausalEvalConfig = setting(CausalEvalConfig)


def main(config: Config) -> None:
    config.require(
        {"--model.name": config.model.name, "--data.train with prompt, chosen and rejected columns": config.data.given},
        example="--model.name HuggingFaceTB/SmolLM2-135M-Instruct --data.train pairs.jsonl",
    )
    if config.optim.lr is None:
        config.optim.lr = 1e-5 if config.lora.rank else 1e-6

    examples = Examples(config.data, eval_only=config.eval.only)
    tokenizer = load_tokenizer(config.model)
    chat = Preferences(tokenizer, config.data)
    data = examples.prepare(chat)
    answers = Answers(data.evals, config.eval.metrics, config.generate)
    if config.preview or config.prepare:
        preview(data, config)
        return

    model = load_model(config.model, tokenizer, config, config.data.seq_len, frozen=config.lora.rank > 0, deferred=True)
    add_lora(model, config.lora, config.model, config.seed)
    chat.teach_stops(model)
    Trainer(
        model,
        DPO(config.dpo, ReferenceCache(model, data, config), config.loss),
        data.train,
        config,
        collate=data.collate,
        evals=with_benchmarks(data.evals, model, tokenizer, config.eval),
        metrics=[answers],
        hooks=[Predictions(), Samples(tokenizer, config.sample, chat=chat), Export(tokenizer), *config.monitors()],
    ).fit()


if __name__ == "__main__":
    launch(main, Config, DEFAULTS)
