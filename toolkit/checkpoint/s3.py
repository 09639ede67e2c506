"""Where S3 can do better than any store: a file goes up in parallel parts that outlast a failure."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from toolkit.checkpoint import client
from toolkit.checkpoint.client import Client

_MOST_PARTS, _MOST_DELETES = 10_000, 1000


@dataclass
class _Multipart:
    target: str
    sha256: str | None
    id: str
    etags: dict[int, str] = field(default_factory=dict)


class S3Client(Client):
    """Every request is about keys under the URL, so a role that is limited to that prefix is enough."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._unfinished: _Multipart | None = None

    def _request(self, method: str, path: str, **arguments: object) -> Any:
        bucket, _, key = path.partition("/")
        return self.fs.call_s3(method, Bucket=bucket, Key=key, **arguments)

    def _names(self, folder: str) -> list[str]:
        """s3fs would go on to list the parent of an empty folder."""
        bucket, _, prefix = f"{folder}/".partition("/")
        names: list[str] = []
        following: dict[str, str] = {}
        with suppress(FileNotFoundError):
            while True:
                page = self.fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, Delimiter="/", **following)
                keys = [each["Key"] for each in page.get("Contents", [])]
                keys += [each["Prefix"] for each in page.get("CommonPrefixes", [])]
                names += [key.removeprefix(prefix).rstrip("/") for key in keys]
                if not page.get("IsTruncated"):
                    break
                following = {"ContinuationToken": page["NextContinuationToken"]}
        return names

    def delete(self, paths: Sequence[str]) -> None:
        def delete_together(batch: Sequence[str]) -> bool:
            """s3fs's own `rm` would not tell of a key that stays."""
            keys = {"Objects": [{"Key": path.partition("/")[2]} for path in batch], "Quiet": True}
            try:
                answer = self.fs.call_s3("delete_objects", Bucket=batch[0].partition("/")[0], Delete=keys)
            except OSError:  # Not every service that speaks S3 has this request.
                return False
            return not answer.get("Errors")

        for start in range(0, len(paths), _MOST_DELETES):
            batch = paths[start : start + _MOST_DELETES]
            if len(batch) == 1 or not self.call(partial(delete_together, batch)):
                super().delete(batch)

    def _put_in_parts(
        self, source: Path, size: int, target: str, sha256: str | None, on_part: Callable[[int], None]
    ) -> None:
        upload = self._multipart(target, sha256)

        def request(method: str, **arguments: object) -> Any:
            try:
                return self._request(method, target, UploadId=upload.id, **arguments)
            except FileNotFoundError:  # The store has dropped it, so the next try begins anew.
                if self._unfinished is upload:
                    self._unfinished = None
                raise

        def send(number: int, part: bytes) -> int:
            upload.etags[number] = request("upload_part", PartNumber=number, Body=part)["ETag"]
            return number

        parts = enumerate(self._parts(source, size, max(client.PART, math.ceil(size / _MOST_PARTS)), sha256), 1)
        for number in self.call_each(partial(send, *each) for each in parts if each[0] not in upload.etags):
            on_part(number)
        listed = [{"PartNumber": number, "ETag": etag} for number, etag in sorted(upload.etags.items())]
        self.call(partial(request, "complete_multipart_upload", MultipartUpload={"Parts": listed}))
        self._unfinished = None

    def _multipart(self, target: str, sha256: str | None) -> _Multipart:
        """The one that an earlier try began for these same bytes, or else a new one."""
        earlier = self._unfinished
        if earlier and sha256 and (earlier.target, earlier.sha256) == (target, sha256):
            return earlier
        if earlier:
            self.call(partial(self._abort, earlier.target, earlier.id))
        answer = self.call(partial(self._request, "create_multipart_upload", target))
        self._unfinished = _Multipart(target, sha256, answer["UploadId"])
        return self._unfinished

    def _abort(self, path: str, upload_id: str) -> None:
        with suppress(FileNotFoundError, PermissionError):
            self._request("abort_multipart_upload", path, UploadId=upload_id)

    def drop_unfinished(self, folder: str) -> None:
        """They are billed for as long as they stay. A role that may not list them needs a lifecycle rule."""
        bucket, _, prefix = f"{folder}/".partition("/")

        def find() -> list[dict[str, Any]]:
            try:
                return self.fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix).get("Uploads", [])
            except OSError:  # Not every service has this request, either.
                return []

        found = self.call(find)
        list(self.call_each(partial(self._abort, f"{bucket}/{each['Key']}", each["UploadId"]) for each in found))
        self._unfinished = None
