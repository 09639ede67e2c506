"""Match a student's hidden states to its teacher's."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Projections(nn.ModuleList):
    """For each pair of layers, a linear map from the student's width to the teacher's.

    Each starts as `scale` times the identity. A cosine ignores that scale, so a small one only makes it learn faster.
    """

    def __init__(self, pairs: int, student_width: int, teacher_width: int, scale: float) -> None:
        maps = [nn.utils.skip_init(nn.Linear, student_width, teacher_width, bias=False) for _ in range(pairs)]
        for each in maps:
            each.weight = nn.Parameter(scale * torch.eye(teacher_width, student_width))
        super().__init__(maps)

    def distances(self, student: Tensor, teacher: Tensor) -> Tensor:
        """For each position, one minus the mean cosine of the pairs. Both have their layers side by side."""
        sides = zip(self, student.chunk(len(self), dim=1), teacher.chunk(len(self), dim=1), strict=True)
        cosines = [F.cosine_similarity(project(ours).float(), theirs.float()) for project, ours, theirs in sides]
        return 1 - torch.stack(cosines).mean(dim=0)
