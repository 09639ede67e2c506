"""Distil a causal language model into a smaller one, on plain text or conversations, from a live or cached teacher."""

from dataclasses import dataclass, replace

from toolkit import RecipeConfig, Trainer, UsageError, launch, setting
from toolkit.data import Chat, ChatConfig, Corpus, Examples, holds_conversations, preview
from toolkit.hooks import SampleConfig, Samples
from toolkit.metrics import Accuracy, Perplexity, PerSource
from toolkit.models import Export, ModelConfig, StudentConfig, TeacherConfig, load_student, load_teacher, load_tokenizer
from toolkit.tasks import CausalLM, Distillation, KDConfig, LossConfig, TeacherCache

DEFAULTS = {
    "workers": 1,
    "data": {"seq_len": 512},
    "optim": {"lr": 2e-4},
    "schedule": {"name": "cosine", "warmup_fraction": 0.05, "floor": 0.1},
    "checkpoint": {"minutes": 30},
}


@dataclass
class Config(RecipeConfig):
    teacher: TeacherConfig = setting(TeacherConfig)
    model: ModelConfig = setting(ModelConfig)
    student: StudentConfig = setting(StudentConfig)
    kd: KDConfig = setting(KDConfig)
    data: ChatConfig = setting(ChatConfig)
    loss: LossConfig = setting(LossConfig)
    sample: SampleConfig = setting(SampleConfig, neutral=True)


def main(config: Config) -> None:
    config.require(
        {
            "--teacher.name": config.teacher.name or (config.teacher.cache and not config.student.layers),
            "a student (--model.name or --student.layers)": config.model.name
            or config.model.overrides
            or config.student.layers,
            "--data.train with text or conversations": config.data.given,
        },
        example="--teacher.name openai-community/gpt2 --student.layers 4 --data.train corpus.txt",
    )
    if config.student.layers and (config.model.name or config.model.from_scratch):
        raise UsageError("--student.layers stands in place of --model.name and --model.from_scratch. Drop one.")
    tokenizer = load_tokenizer(replace(config.model, name=config.model.name or config.teacher.name))
    chat = Chat(tokenizer, config.data) if holds_conversations(config.data) else None
    if chat:
        data = Examples(config.data, eval_only=config.eval.only).prepare(chat)
    else:
        data = Corpus(config.data, eval_only=config.eval.only).prepare(tokenizer, config.seed, config.shuffle)
    if config.preview or config.prepare:
        preview(data, config)
        return

    model = load_student(config.model, config.student, config.teacher, tokenizer, config, config.data.seq_len)
    if chat:
        chat.teach_stops(model)
    if config.teacher.cache:
        teacher = TeacherCache(config.teacher, tokenizer, config.kd.temperature, config)
        data = teacher.attach(data, config.data.seq_len)
    else:
        teacher = load_teacher(config.teacher, tokenizer, config, config.data.seq_len)
    Trainer(
        model,
        Distillation(CausalLM(config.loss), teacher, config.kd, shard=config.teacher.shard),
        data.train,
        config,
        collate=data.collate,
        evals=data.evals,
        metrics=[Perplexity(), Accuracy(), PerSource(data.sources)],
        hooks=[Samples(tokenizer, config.sample, chat=bool(chat)), Export(tokenizer), *config.monitors()],
    ).fit()


if __name__ == "__main__":
    launch(main, Config, DEFAULTS)
