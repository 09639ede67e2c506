"""Distil a causal language model into a smaller one, on plain text or conversations, from a live or cached teacher.

accelerate launch recipes/distill.py --teacher.name openai-community/gpt2 --student.size 0.5 --data.train corpus.txt
"""

from dataclasses import dataclass

from toolkit import CausalEvalConfig, RecipeConfig, Trainer, UsageError, launch, setting
from toolkit.data import Chat, ChatConfig, Corpus, Examples, holds_conversations, preview
from toolkit.harness import with_benchmarks
from toolkit.hooks import Predictions, SampleConfig, Samples
from toolkit.metrics import Accuracy, Perplexity, PerSource
from toolkit.models import Export, ModelConfig, StudentConfig, TeacherConfig, load_student, load_teacher, load_tokenizer
from toolkit.tasks import AnswerConfig, Answers, CausalLM, Distillation, KDConfig, LossConfig, TeacherCache

DEFAULTS = {
    "workers": 1,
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
    generate: AnswerConfig = setting(AnswerConfig, neutral=True)
    sample: SampleConfig = setting(SampleConfig, neutral=True)
    eval: CausalEvalConfig = setting(CausalEvalConfig)


def main(config: Config) -> None:
    config.require(
        {
            "--teacher.name": config.teacher.name or (config.teacher.cache and not config.student.given),
            "a student (--student.size, --student.layers or --model.name)": config.student.given
            or config.model.name
            or config.model.overrides,
            "--data.train with text or conversations": config.data.given,
        },
        example="--teacher.name openai-community/gpt2 --student.size 0.5 --data.train corpus.txt",
    )
    if config.teacher.cache and (config.kd.on_policy or config.kd.hidden_weight):
        raise UsageError("--kd.on_policy and --kd.hidden_weight need the teacher itself. Drop --teacher.cache.")
    tokenizer = load_tokenizer(config.model, teacher=config.teacher)
    eval_only = config.eval.only and not (config.student.needs_training_rows and config.data.train)
    chat = None
    if config.kd.on_policy or holds_conversations(config.data):
        chat = Chat(tokenizer, config.data, keeps_unlabelled=config.kd.on_policy > 0)
        data = Examples(config.data, eval_only=eval_only).prepare(chat)
    else:
        data = Corpus(config.data, eval_only=eval_only).prepare(tokenizer, config.seed, config.shuffle)
    answers = Answers(data.evals, config.eval.metrics, config.generate)
    if config.preview or config.prepare:
        preview(data, config)
        return

    seq_len = config.data.seq_len
    model = load_student(
        config.model, config.student, config.teacher, tokenizer, config, seq_len, data=data, deferred=True
    )
    if chat:
        chat.teach_stops(model)
    if config.teacher.cache:
        teacher = TeacherCache(config.teacher, tokenizer, config.kd.temperature, config)
        data = teacher.attach(data, seq_len)
    else:
        teacher = load_teacher(config.teacher, tokenizer, config, seq_len, deferred=True)
    samples = Samples(tokenizer, config.sample, chat=chat or False)
    Trainer(
        model,
        Distillation(CausalLM(config.loss), teacher, config.kd, shard=config.teacher.shard, student=model),
        data.train,
        config,
        collate=data.collate,
        evals=with_benchmarks(data.evals, model, tokenizer, config.eval),
        metrics=[Perplexity(), Accuracy(), PerSource(data.sources), answers],
        hooks=[Predictions(), samples, Export(tokenizer), *config.monitors()],
    ).fit()


if __name__ == "__main__":
    launch(main, Config, DEFAULTS)
