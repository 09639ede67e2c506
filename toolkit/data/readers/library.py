"""The `datasets` library, which is imported only for data that needs it."""

import pickle
import re
from importlib.metadata import version
from types import ModuleType

from toolkit.data.readers.dataset_shards import Dataset
from toolkit.distributed.once import download_once
from toolkit.errors import UsageError


def import_datasets(purpose: str) -> ModuleType:
    try:
        import datasets
    except ImportError:
        raise UsageError(f"{purpose} needs the datasets library. Run: pip install datasets") from None
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    return datasets


def refuse_unknown_type(error: Exception, name: str) -> None:
    """Where that is why a data set did not load."""
    if found := re.search(r"Feature type '(\w+)' not found", str(error)):
        raise UsageError(
            f"{name} has a column of type {found[1]}, which datasets {version('datasets')} does not know. "
            "Run: pip install --upgrade datasets"
        ) from None


def load_from_hub(datasets: ModuleType, name: str, config: str | None, split: str, streaming: bool) -> Dataset:
    """One process asks the Hub. A data set pickles as the names of its files, which is all that the others need."""

    def download(wanted: bytes | None) -> Dataset:
        return datasets.load_dataset(name, config, split=split, streaming=streaming, keep_in_memory=False)

    def reuse(pickled: bytes) -> "Dataset | None":
        try:
            return pickle.loads(pickled)
        except OSError:
            return None

    return download_once(["data set", name, config, split, streaming], download, pickle.dumps, reuse)
