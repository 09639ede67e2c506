"""Read what format 1 stored, into today's form. No other package knows which release made a run."""

from toolkit.migration.corpora import STREAM_START, read_every_file, stream_head, training_tokens
from toolkit.migration.examples import ANY_SOURCE, BY_PLACE, former_orders, held_size
from toolkit.migration.runs import export_decisions, record_of_config, run_state
from toolkit.migration.teachers import (
    are_plausible,
    cached_rows,
    described_teacher,
    describes_teacher,
    has_checksums,
    sampled_files,
)
from toolkit.migration.weights import engine_weights, export_note, sampled_weights, unindexed_tensors

__all__ = [
    "ANY_SOURCE",
    "BY_PLACE",
    "STREAM_START",
    "are_plausible",
    "cached_rows",
    "described_teacher",
    "describes_teacher",
    "engine_weights",
    "export_decisions",
    "export_note",
    "former_orders",
    "has_checksums",
    "held_size",
    "read_every_file",
    "record_of_config",
    "run_state",
    "sampled_files",
    "sampled_weights",
    "stream_head",
    "training_tokens",
    "unindexed_tensors",
]
