"""Keep the passwords and tokens in URLs out of everything that is stored or shown."""

import re
from urllib.parse import quote, unquote

HIDDEN = "***"

_URL = re.compile(r"[a-zA-Z][\w+.-]*://[^\s'\"]+")
# An S3 key may hold a slash. A colon that is followed by digits and a slash starts a port.
_PASSWORD = re.compile(r"(://[^/:]*:)(?!:)([^/]*|(?!\d+/).*?)(?=@)")
_WEB_LOGIN = re.compile(r"(https?://)([^/]+)(?=@)")  # On the web the user's name is often the token.
_PARAMETER = re.compile(r"([?&][^=&/]+=)([^&#]+)")
# Services name their tokens freely. So a parameter is secret, unless its name says that it chooses what is fetched,
# or neither its name nor its value looks like a token's, as in lang=en.
_SECRET_NAME = re.compile(r"token|key|sig|secret|pass|pw|auth|cred|code|session|access|^x-|^.{1,3}$")
_PLAIN_VALUE = re.compile(r"[a-z_-]{1,8}|\d{1,4}")
_HARMLESS = {"id", "gid", "name", "file", "path", "format", "export", "download", "dl", "raw", "ref", "revision"}
_HARMLESS |= {"version", "versionid", "split", "config"}

_spellings: dict[str, str] = {}


def without_secrets(text: str) -> str:
    """`text` with the secrets of its URLs hidden. From then on `scrubbed` knows them."""
    return _URL.sub(lambda match: _hide(match.group()), text)


def is_url(text: str) -> bool:
    return bool(_URL.fullmatch(text.rpartition("::")[2]))


def lacks_secret(url: str) -> bool:
    return f"{HIDDEN}@" in url or f"={HIDDEN}" in url


def scrubbed(text: str) -> str:
    """A message without the known secrets, however a library has spelt them. Other URLs stay as they are."""
    for spelling in sorted(_spellings, key=len, reverse=True):
        text = text.replace(spelling, _spellings[spelling])
    return text


def _hide(url: str) -> str:
    def login(match: re.Match[str]) -> str:
        _remember(match[1][-1], match[2], "@")
        _remember(":", match[2].rpartition(":")[2], "@")
        return match[1] + HIDDEN

    def parameter(match: re.Match[str]) -> str:
        name = match[1][1:-1].lower()
        if name in _HARMLESS or (_PLAIN_VALUE.fullmatch(match[2]) and not _SECRET_NAME.search(name)):
            return match.group()
        _remember(match[1][1:], match[2], "")
        return match[1] + HIDDEN

    for pattern in (_WEB_LOGIN, _PASSWORD):
        url = pattern.sub(login, url)
    return _PARAMETER.sub(parameter, url)


def _remember(before: str, secret: str, after: str) -> None:
    if HIDDEN in secret:
        return
    for spelling in {secret, unquote(secret), quote(unquote(secret), safe="")}:
        _spellings[before + spelling + after] = before + HIDDEN + after
        if len(spelling) >= 12:  # A shorter one could be any word or number, so it counts only in its place.
            _spellings[spelling] = HIDDEN
