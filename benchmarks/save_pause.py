"""How long training pauses for a checkpoint of a 135M-parameter model with AdamW: background against blocking."""

import tempfile
import time

import torch
import transformers
from measure import spread

from toolkit import Hook, TrainConfig, Trainer
from toolkit.console import log

ROUNDS, EVERY = 3, 12
SHAPE = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}


class Clock(Hook):
    """Between the log of a step and the next step's batch, the loop does nothing but save."""

    def __init__(self) -> None:
        self.pauses: list[float] = []
        self.logged = 0.0

    def on_log(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        self.logged = time.perf_counter()

    def on_batch_start(self, trainer: Trainer, batch: object) -> None:
        if trainer.step == EVERY:
            self.pauses.append(time.perf_counter() - self.logged)


def main() -> None:
    log.setLevel("WARNING")
    config = transformers.LlamaConfig(**SHAPE, num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)
    model, data = transformers.LlamaForCausalLM(config), torch.randint(49152, (64, 16))
    clocks, totals = {True: Clock(), False: Clock()}, {True: [], False: []}
    for _ in range(ROUNDS):
        for background, clock in clocks.items():
            with tempfile.TemporaryDirectory() as folder:
                settings = {"output_dir": folder, "batch_size": 1, "log.every": 1, "guard.rollbacks": 0}
                settings |= {"checkpoint.every": EVERY, "checkpoint.background": background}
                trainer = Trainer(
                    model, lambda m, b: m(b, labels=b).loss, data, TrainConfig.from_dict(settings), hooks=[clock]
                )
                times = [time.perf_counter()]
                for step in trainer.steps():
                    times.append(time.perf_counter())
                    if step.number == 2 * EVERY - 1:
                        break
                usual = (times[EVERY - 1] - times[2]) / (EVERY - 3)
                totals[background].append(times[-1] - times[EVERY - 1] - EVERY * usual)
    print(f"{model.num_parameters() / 1e6:.0f}M parameters: median (lowest to highest) of {ROUNDS} rounds")
    for background, clock in clocks.items():
        name = "background" if background else "blocking"
        print(f"{name}: pause {spread(clock.pauses)} s, lost in all {spread(totals[background])} s")
    print("pause ratio", spread([a / b for a, b in zip(clocks[True].pauses, clocks[False].pauses, strict=True)]))


if __name__ == "__main__":
    main()
