"""Files that are not what their names say, told by how they begin."""

import csv
import re
from itertools import islice, product

from toolkit.data.readers.json_values import DECODER, may_be_cut
from toolkit.data.readers.records import BOM, Schema
from toolkit.errors import UsageError

_POINTER_SIZE = 1024
_POINTERS = {
    rb"version https://(git-lfs|hawser)\.github\.com/spec/": ("a Git LFS pointer", "git lfs pull"),
    rb"# xet version \d": ("a Xet pointer", "hf download"),
    rb"[\w./]*/annex/objects/\S+\s*\Z": ("a git-annex pointer", "git annex get"),
    rb"([\w #:./-]*\r?\n)*outs:\r?\n\s*- (md5|hash|etag): ": ("a DVC pointer", "dvc pull"),
    rb"(\.\./)+blobs/[0-9a-f]{40,64}\s*\Z": ("a link into the Hub's cache that was copied as text", "hf download"),
    rb"\[InternetShortcut\]\r?\n": ("a shortcut to a web address", "that address"),
}
_REPLY = re.compile(
    rb"(?i)(<\?xml[^>]*>\s*)?<Error>\s*<Code>"
    rb"|(\d{3}:? )?((entry|repository|revision|page) )?(not found|forbidden|unauthorized|too many requests)\.?\s*\Z"
    rb"|(found|moved permanently|temporary redirect)\. redirecting to "
    rb"|invalid (username or password|credentials in authorization header)\.?\s*\Z"
    rb"|access to (dataset|model) \S+ is restricted"
)
_PAGE = re.compile(rb"(?is)\s*(<\?xml[^>]*>\s*)?(<!--.{0,500}?-->\s*)?<(!doctype html|html[\s>])")
_BINARY = {
    b"\x1f\x8b\x08": ("packed with gzip", "Add .gz to its name."),
    b"\x28\xb5\x2f\xfd": ("packed with zstd", "Add .zst to its name."),
    b"\xfd7zXZ\x00": ("packed with xz", "Add .xz to its name."),
    b"BZh91AY&SY": ("packed with bzip2", "Add .bz2 to its name."),
    b"\x04\x22\x4d\x18": ("packed with LZ4", "Add .lz4 to its name."),
    b"PAR1\x15": ("a Parquet file", "Name it .parquet."),
    b"\x93NUMPY": ("a NumPy array", "Name it .npy."),
    b"PK\x03\x04\x14\x00": ("a zip archive, as spreadsheets are too", "Save its data as text, CSV or JSON."),
    b"PK\x03\x04\x00\x00\x08\x08": ("a file of torch.save", "Save token ids with numpy.save."),
    b"%PDF-1.": ("a PDF", "Save its text as .txt."),
    b"{\\rtf1": ("rich text", "Save it as plain text."),
}
_JSON_START = re.compile(r'\s*(\[\s*)*\{\s*"|\s*\[\s*"')
_JSON_GOES_ON = re.compile(rf"[\s,{BOM}]*([{{\[]|\Z)")


CODE = {".py", ".js", ".ts", ".ipynb", ".yaml", ".yml"}
"""Files that are text to whoever names them, though some would parse as JSON."""


def refuse_stand_in(head: bytes, name: str, may_be_page: bool) -> None:
    """What a clone or a failed download leaves in a file's place."""
    head = head.removeprefix(BOM.encode())
    if len(head) < _POINTER_SIZE:
        for pattern, (what, command) in _POINTERS.items():
            if re.match(pattern, head, re.MULTILINE):
                raise UsageError(f"{name} is {what}, and not the data that it points to. Fetch that with {command}.")
        if _REPLY.match(head):
            reply = " ".join(head.decode(errors="replace").split())[:120]
            raise UsageError(f"{name} is a server's reply ({reply}), and not data. Download it again.")
    if not may_be_page and _PAGE.match(head):
        raise UsageError(
            f"{name} is a web page, as a download gives when it fails or is of a preview. Fetch the raw file. "
            "To train on the page's HTML, name it .html."
        )


def refuse_other_format(head: bytes, name: str, suffix: str) -> None:
    for start, (what, remedy) in _BINARY.items():
        if head.startswith(start) and not (suffix and remedy == f"Name it {suffix}."):
            raise UsageError(f"{name} is {what}, which its name does not say. {remedy}")


def records_as_text(head: str, is_whole: bool, schema: Schema) -> str:
    """Why a file that would be read as plain text must not be, if so."""
    if _is_json(head, is_whole):
        return (
            "it holds JSON, which would be trained on raw. Name it .jsonl or .json to read its records. "
            'To train on JSON itself, put it in the "text" field of a .jsonl file.'
        )
    if _is_table(head, schema):
        return "it holds a table, which would be trained on with its header and all columns. Name it .csv or .tsv."
    return ""


def _is_json(head: str, is_whole: bool) -> bool:
    """Prose after a first object, as in Markdown with such front matter, makes it text."""
    if not _JSON_START.match(head):
        return False
    try:
        end = DECODER.raw_decode(head := head.lstrip())[1]
    except RecursionError:
        return True
    except ValueError as error:  # The start may end inside the first value, or a first line may be broken.
        is_cut = may_be_cut(error, head)
        lines = head.split("\n", 3)[:3]
        return (is_cut and not is_whole) or (len(lines) == 3 and all(line.startswith('{"') for line in lines))
    return bool(_JSON_GOES_ON.match(head, end))


def _is_table(head: str, schema: Schema) -> bool:
    lines = [line for line in head.splitlines(keepends=True)[:50] if line.strip()]
    for top, separator in product(range(min(3, len(lines))), ",;\t|"):  # A title may stand above the header.
        if separator not in lines[top] or f"{separator} " in lines[top]:
            continue
        rows = list(islice(csv.reader(lines[top:], delimiter=separator), 3))
        if len(rows) == 3 and schema.choice(rows[0]) and len(rows[0]) == len(rows[1]) == len(rows[2]) > 1:
            return True
    return False
