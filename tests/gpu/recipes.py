"""Each recipe with a pretrained folder that is made on the spot."""

from tests.gpu.models import GROUPED, NO_DROPOUT, save
from tests.gpu.support import SGD, TEXT, write_data

CHAT = "--data.train pairs.jsonl"
NO_SCORERS = "--eval.metrics []"  # They need `evaluate`.
# The recipe, its flags, and the model that it starts from.
CASES = {
    "pretrain": ("pretrain", TEXT, {"kind": "gpt2", **NO_DROPOUT}),
    "finetune": ("finetune", f"{CHAT} --sample.prompts Hello --sample.tokens 5", GROUPED),
    "window": ("finetune", CHAT, {"kind": "mistral", "sliding_window": 16, **GROUPED}),
    "lora": ("finetune", f"{CHAT} --lora.rank 8", GROUPED),
    "dpo": ("dpo", "--data.train preferences.jsonl", GROUPED),
    "distill": ("distill", f"{TEXT} --teacher.name teacher", GROUPED),
    "hidden": ("distill", f"{CHAT} --teacher.name teacher --kd.hidden_weight 1", GROUPED),
    "cached": ("distill", f"{TEXT} --teacher.name teacher --teacher.top_k 64 --teacher.cache RUN-cache", GROUPED),
    "seq2seq": ("seq2seq", f"{CHAT} --data.target_len 32 {NO_SCORERS}", {"kind": "t5", "auto": "Seq2SeqLM"}),
    "classify": ("classify", f"--data.train labels.jsonl {NO_SCORERS}", {"kind": "bert", "auto": ""}),
}


class Case:
    """Making one writes its folders and data into the working directory."""

    def __init__(self, name, folder="base", **fields):
        self.recipe, self._flags, model = CASES[name]
        self._folder = folder
        write_data()
        save(folder, **model | fields)
        if self.recipe == "distill":
            save("teacher", seed=1, **GROUPED)

    def flags(self, run, more=""):
        return f"{SGD} --model.name {self._folder} {self._flags.replace('RUN', run)} --output_dir {run} {more}"
