"""Marks for the tests that the oldest supported libraries cannot run."""

import pytest
from accelerate.utils import compare_versions


def needs(library, version, reason):
    return pytest.mark.skipif(compare_versions(library, "<", version), reason=f"{reason} needs {library} {version}")


TENSOR_PARALLEL = needs("transformers", "5.27", "tensor parallel")
SWITCH_TRANSFORMERS = needs("transformers", "5.27", "Switch Transformers")
PACKED_GPT_OSS = needs("transformers", "5.27", "packing GPT-OSS")
JSON_FEATURE = needs("datasets", "4.7", "writing the Json feature")
KERNELS_BY_DEFAULT = needs("transformers", "5.27", "fetching kernels unasked")
TRAINER_NAMES = needs("transformers", "5.27", "Trainer's `activation_checkpointing`")
