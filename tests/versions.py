"""Marks for the tests of what docs/versions.md lists as refused on the oldest libraries."""

import pytest
from accelerate.utils import compare_versions


def needs(library, version, reason):
    return pytest.mark.skipif(compare_versions(library, "<", version), reason=f"{reason} needs {library} {version}")


TENSOR_PARALLEL = needs("transformers", "5.27", "tensor parallel")
SWITCH_TRANSFORMERS = needs("transformers", "5.27", "Switch Transformers")
