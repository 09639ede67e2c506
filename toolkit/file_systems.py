"""Opening a URL with fsspec."""

from typing import Any

from toolkit.errors import UsageError, import_extra
from toolkit.urls import lacks_secret


def file_system(url: str, **options: object) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path in it."""
    import fsspec

    if lacks_secret(url):
        raise UsageError(f"The secret of {url} is never stored. Give the whole URL again.")
    if url.startswith("s3://"):
        import_extra("s3fs", "s3", "S3")
    if url.startswith(("gs://", "gcs://")):
        import_extra("gcsfs", "gcs", "Google Cloud Storage")
    system, path = fsspec.url_to_fs(url, **options)
    if system.async_impl and not system.asynchronous:
        system.loop.set_exception_handler(_unless_a_connection_broke)
    return system, path


def _unless_a_connection_broke(loop: Any, context: dict[str, Any]) -> None:
    """aiohttp leaves a task behind when that happens, whose traceback asyncio would print. The call fails as well."""
    if not isinstance(context.get("exception"), ConnectionError):
        loop.default_exception_handler(context)
