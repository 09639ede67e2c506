"""Fine-tune a causal language model on conversations or instructions, in full or with LoRA.

accelerate launch recipes/finetune.py --model.name HuggingFaceTB/SmolLM2-135M-Instruct --data.train chats.jsonl
"""

from dataclasses import dataclass

from toolkit import CausalEvalConfig, RecipeConfig, Trainer, launch, setting
from toolkit.data import Chat, ChatConfig, Examples, preview
from toolkit.harness import with_benchmarks
from toolkit.hooks import Predictions, SampleConfig, Samples
from toolkit.metrics import Accuracy, Perplexity, PerSource
from toolkit.models import Export, LoraConfig, ModelConfig, add_lora, load_model, load_tokenizer
from toolkit.tasks import AnswerConfig, Answers, CausalLM, LossConfig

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
    generate: AnswerConfig = setting(AnswerConfig, neutral=True)
    sample: SampleConfig = setting(SampleConfig, neutral=True)
    eval: CausalEvalConfig = setting(CausalEvalConfig)


def main(config: Config) -> None:
    has_data = config.data.given or not config.needs_data
    config.require(
        {
            "--model.name": config.model.name,
            "--data.train with messages, prompt and completion columns, or Alpaca rows": has_data,
        },
        example="--model.name HuggingFaceTB/SmolLM2-135M-Instruct --data.train chats.jsonl",
    )
    if config.optim.lr is None:
        config.optim.lr = 3e-4 if config.lora.rank else 2e-5

    examples = Examples(config.data, eval_only=config.eval.only)
    tokenizer = load_tokenizer(config.model)
    chat = Chat(tokenizer, config.data)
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
        CausalLM(config.loss),
        data.train,
        config,
        collate=data.collate,
        evals=with_benchmarks(data.evals, model, tokenizer, config.eval),
        metrics=[Perplexity(), Accuracy(), PerSource(data.sources), answers],
        hooks=[Predictions(), Samples(tokenizer, config.sample, chat=chat), Export(tokenizer), *config.monitors()],
    ).fit()


if __name__ == "__main__":
    launch(main, Config, DEFAULTS)
