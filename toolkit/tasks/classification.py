"""One class for each row."""

from collections.abc import Mapping
from typing import Any

from toolkit.tasks.head import Logits
from toolkit.tasks.scoring import Scores, ScoringTask


class Classification(ScoringTask):
    """Any model that returns logits. A batch is its keyword arguments and `labels`, or a sequence that ends in them."""

    def scores(self, model: Any, batch: Any) -> Scores:
        if isinstance(batch, Mapping):
            output, labels = model(**{key: value for key, value in batch.items() if key != "labels"}), batch["labels"]
        else:
            output, labels = model(*batch[:-1]), batch[-1]
        return Scores(Logits(getattr(output, "logits", output)), labels)
