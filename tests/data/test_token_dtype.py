"""--data.token_dtype must not contradict what a file says of itself."""

import gzip
from pathlib import Path

import numpy as np
import pytest

from tests.data.test_token_files import ENDED, expected, lessons, llm_c, megatron, prepare
from tests.support import TINY
from toolkit import UsageError
from toolkit.data.readers.sources import Source

IDS = np.concatenate(ENDED)


@pytest.fixture(autouse=True)
def _files_of_uint16(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("flat.npy", IDS.astype("<u2"))
    np.save("matrix.npy", IDS[:40].astype(">u2").reshape(4, 10))
    Path("llm.bin").write_bytes(llm_c(IDS))
    megatron("megatron", ENDED)
    IDS.astype("<u2").tofile("dolma.npy")
    Path("dolma.csv.gz").write_bytes(gzip.compress(f"0,{len(IDS)}\n".encode()))


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("path", ["flat.npy", "matrix.npy", "llm.bin", "megatron.bin", "dolma.npy"])
def test_another_width_is_refused_and_the_same_changes_nothing(path, streaming):
    with pytest.raises(UsageError, match=f"{path} holds uint16 ids.*--data.token_dtype is uint32"):
        prepare(path, token_dtype="uint32", streaming=streaming)
    assert lessons(prepare(path, token_dtype="uint16", streaming=streaming).train) == lessons(prepare(path).train)


def test_a_source_may_have_its_own_type():
    IDS.astype("<u4").tofile("bare.bin")
    with pytest.raises(UsageError, match="flat.npy holds uint16"):
        prepare(["bare.bin", "flat.npy"], token_dtype="uint32")
    data = prepare({"a": {"path": "bare.bin", "token_dtype": "uint32"}, "b": "flat.npy"})
    assert lessons(data.train) == 2 * expected(ENDED)


def test_a_run_that_began_with_a_contradiction_goes_on(recipe, monkeypatch, capsys):
    np.save("bytes.npy", np.arange(2000, dtype="<u2") % 257)
    flags = f"{TINY} --data.train bytes.npy --data.streaming --data.token_dtype int64 --max_steps 2"
    with monkeypatch.context() as patch:
        patch.setattr(Source, "refuse_other_dtype", lambda self: None)
        assert recipe(f"{flags} --output_dir old --stop_after 1") == 0
    assert recipe(f"{flags} --output_dir old") == 0
    assert recipe(f"{flags} --output_dir new") == 2 and "holds uint16 ids" in capsys.readouterr().err
