"""Which layers of a student and its teacher are matched, and the loss of that."""

import math
from typing import Any

from torch import Tensor, nn

from toolkit.errors import UsageError
from toolkit.loaded_info import loaded_info
from toolkit.losses.hidden import Projections
from toolkit.models.lm.plain import is_plain, name_of
from toolkit.tasks.scoring import Scores

MOST_PAIRS = 4


class HiddenMatch:
    """Up to four of the student's layers, evenly spread and ending with the last, each beside one of the teacher's."""

    def __init__(self, student: nn.Module, teacher: nn.Module) -> None:
        (depth, width), (their_depth, their_width) = _depth_and_width(student), _depth_and_width(teacher)
        kept = loaded_info(student).teacher_layers
        is_cut_out = bool(kept and kept[-1] < their_depth and width == their_width)
        if kept and is_cut_out:  # A layer also stands in for those that were dropped after it.
            reached = [*kept[1:], their_depth]
        else:
            reached = [math.ceil(layer * their_depth / depth) for layer in range(1, depth + 1)]
        count = min(MOST_PAIRS, depth)
        ours = [math.ceil(pair * depth / count) for pair in range(1, count + 1)]
        self._pairs = [(layer, reached[layer - 1]) for layer in ours]
        self.student_layers = [layer - depth - 1 for layer, _ in self._pairs]
        self.teacher_layers = [layer - their_depth - 1 for _, layer in self._pairs]
        self.projections = Projections(count, width, their_width, scale=1.0 if is_cut_out else 0.01)

    def summary(self) -> str:
        ours, theirs = (", ".join(str(layer - 1) for layer in side) for side in zip(*self._pairs, strict=True))
        return f"after the student's layers {ours}, matched to those after the teacher's {theirs}"

    def loss(self, student: Scores, teacher: Scores) -> Tensor:
        """A mean over targets."""
        if student.hidden is None or teacher.hidden is None:
            raise UsageError("--kd.hidden_weight needs hidden states, and this task's scores have none. Drop it.")
        distances = self.projections.distances(student.hidden.states, teacher.hidden.states)
        if student.hidden.weights is not None:
            distances = distances * student.hidden.weights
        return distances.sum() / max(1, len(student.targets))


def _depth_and_width(model: Any) -> tuple[int, int]:
    if is_plain(model):
        raise UsageError(f"--kd.hidden_weight needs transformers models, and {name_of(model)} is not one. Drop it.")
    config = model.config.get_text_config(decoder=True)
    own = (getattr(model.config, name, None) for name in ("num_decoder_layers", "decoder_layers"))
    return next(filter(None, own), config.num_hidden_layers), config.hidden_size
