"""Train a classifier of texts, or of pairs of texts, on labels alone or with a teacher.

accelerate launch recipes/classify.py --model.name distilbert/distilbert-base-uncased --data.train reviews.csv
"""

from dataclasses import dataclass
from typing import Any

from toolkit import RecipeConfig, ScoredEvalConfig, Trainer, launch, setting
from toolkit.data import Examples, Labelled, LabelledConfig, preview
from toolkit.hooks import Predictions
from toolkit.metrics import Accuracy, Scored
from toolkit.models import (
    Export,
    ModelConfig,
    StudentConfig,
    TeacherConfig,
    head_labels,
    load_student,
    load_teacher,
    load_tokenizer,
)
from toolkit.tasks import Classification, Distillation, KDConfig, LossConfig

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
    teacher: TeacherConfig = setting(TeacherConfig)
    student: StudentConfig = setting(StudentConfig)
    kd: KDConfig = setting(KDConfig)
    loss: LossConfig = setting(LossConfig)
    eval: ScoredEvalConfig = setting(ScoredEvalConfig)


def main(config: Config) -> None:
    config.require(
        {
            "--model.name": config.model.name or config.student.given,
            "--teacher.name, to cut the student from": config.teacher.name or not config.student.given,
            "--data.train with text and label columns": config.data.given,
        },
        example="--model.name distilbert/distilbert-base-uncased --data.train reviews.csv",
    )
    eval_only = config.eval.only and not (config.student.needs_training_rows and config.data.train)
    examples = Examples(config.data, eval_only=eval_only)
    tokenizer = load_tokenizer(config.model, teacher=config.teacher)
    head = head_labels(config.model, teacher=config.teacher)
    labelled = Labelled(
        tokenizer, config.data, head, keeps_unlabelled=bool(config.teacher.name) and config.kd.uses_teacher
    )
    data = examples.prepare(labelled)
    if config.preview or config.prepare:
        preview(data, config)
        return

    scored = Scored(config.eval.metrics, texts=False)
    seq_len = config.data.seq_len
    how: dict[str, Any] = {"kind": "SequenceClassification", "fields": labelled.model_fields, "deferred": True}
    model = load_student(config.model, config.student, config.teacher, tokenizer, config, seq_len, data=data, **how)
    task: Any = Classification(config.loss)
    if config.teacher.name:
        teacher = load_teacher(config.teacher, tokenizer, config, seq_len, **how)
        task = Distillation(task, teacher, config.kd, shard=config.teacher.shard, student=model)
    Trainer(
        model,
        task,
        data.train,
        config,
        collate=data.collate,
        evals=data.evals,
        metrics=[Accuracy(), scored],
        hooks=[Predictions(labelled.labels), Export(tokenizer), *config.monitors()],
    ).fit()


if __name__ == "__main__":
    launch(main, Config, DEFAULTS)
