"""Refuse a feature that the oldest supported transformers cannot give. docs/reference/versions.md lists each."""

import transformers
from accelerate.utils import compare_versions

from toolkit.errors import UsageError


def require_transformers(version: str, feature: str, instead: str = "") -> None:
    """`instead` is a sentence for those who cannot upgrade."""
    if compare_versions("transformers", "<", version):
        raise UsageError(
            f"{feature} needs transformers {version} or newer, and {transformers.__version__} is installed. "
            f"Run: pip install 'transformers>={version}'\n{instead}".rstrip()
        )
