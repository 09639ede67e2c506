"""Fine-tune a causal language model on conversations or instructions, in full or with LoRA."""

from dataclasses import dataclass

from toolkit import RecipeConfig, Trainer, launch, setting
from toolkit.data import Chat, ChatConfig, Examples, preview
from toolkit.hooks import SampleConfig, Samples
from toolkit.metrics import Accuracy, Perplexity, PerSource
from toolkit.models import Export, LoraConfig, ModelConfig, add_lora, load_model, load_tokenizer
from toolkit.tasks import CausalLM, LossConfig

DEFAULTS = {
    "workers": 1,
    "schedule": {"name": "cosine", "warmup_fraction": 0.05, "floor": 0.1},
    "eval": {"each_epoch": True},
    "checkpoint": {"minutes": 30},
}


@dataclass
class Config(RecipeConfig):
    model: ModelConfig = setting(ModelConfig)
    lora: LoraConfig = setting(LoraConfig)
    data: ChatConfig = setting(ChatConfig)
    loss: LossConfig = setting(LossConfig)
    sample: SampleConfig = setting(SampleConfig, neutral=True)


def main(config: Config) -> None:
    config.require(
        {
            "--model.name": config.model.name,
            "--data.train with messages, prompt and completion columns, or Alpaca rows": config.data.given,
        },
        example="--model.name HuggingFaceTB/SmolLM2-135M-Instruct --data.train chats.jsonl",
    )
    if config.optim.lr is None:
        config.optim.lr = 3e-4 if config.lora.rank else 2e-5

    examples = Examples(config.data, eval_only=config.eval.only)
    tokenizer = load_tokenizer(config.model)
    chat = Chat(tokenizer, config.data)
    data = examples.prepare(chat)
    if config.preview or config.prepare:
        preview(data, config)
        return

    model = load_model(config.model, tokenizer, config, config.data.seq_len, frozen=config.lora.rank > 0)
    add_lora(model, config.lora, config.model, config.seed)
    chat.teach_stops(model)
    Trainer(
        model,
        CausalLM(config.loss),
        data.train,
        config,
        collate=data.collate,
        evals=data.evals,
        metrics=[Perplexity(), Accuracy(), PerSource(data.sources)],
        hooks=[Samples(tokenizer, config.sample, chat=True), Export(tokenizer), *config.monitors()],
    ).fit()


if __name__ == "__main__":
    launch(main, Config, DEFAULTS)
