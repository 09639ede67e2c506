"""As much of the Hub as transformers, datasets and evaluate ask for, on loopback. It records every request."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee00" * 5
_FILE = re.compile(r"/(?:datasets/|spaces/)?[\w-]+/(?P<name>[\w-]+)/resolve/(?P<revision>[^/]+)/(?P<path>.+)")
_API = re.compile(
    r"/api/\w+/(?P<owner>[\w-]+)/(?P<name>[\w-]+)(?:/(?P<call>[\w-]+)/(?P<revision>[^/]+)/?(?P<path>.*))?"
)


@contextmanager
def serving(folder):
    """`ANY/name` is the repository in `folder / name`. Yields the address, and each request's path and token.

    One with a history has a folder for each commit, and a file in `refs` for each branch.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        commit = COMMIT

        def do_GET(self):
            url = unquote(urlsplit(self.path).path)
            requests.append((url, self.headers.get("Authorization", "")))
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            found = _FILE.fullmatch(url) or _API.fullmatch(url)
            if not found or not (files := folder / found["name"]).is_dir():
                return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
            if (files / "refs").is_dir():
                branch = files / "refs" / (found["revision"] or "main")
                files /= branch.read_text() if branch.exists() else found["revision"]
                if not files.is_dir():
                    return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
                self.commit = files.name
            if not (files / (found["path"] or "")).exists():
                return self.reply(404, b"{}", {"X-Error-Code": "EntryNotFound"})
            if found.re is _FILE:
                return self.send_file((files / found["path"]).read_bytes())
            return self.reply(200, json.dumps(_describe(files, self.commit, found, unquote(sent.decode()))).encode())

        do_HEAD = do_POST = do_GET

        def send_file(self, content):
            headers = {"ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
            if not (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
                return self.reply(200, content, headers)
            return self.reply(206, content[int(span[1]) : int(span[2]) + 1], headers)

        def reply(self, status, body, headers=None):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), "X-Repo-Commit": self.commit, **(headers or {})}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def _describe(repository, commit, call, sent):
    files = [
        {
            "type": "file",
            "path": path.name,
            "size": path.stat().st_size,
            "oid": hashlib.sha1(path.read_bytes()).hexdigest(),
        }
        for path in sorted(repository.iterdir())
    ]
    if call["call"] == "tree":
        return files
    if call["call"] == "paths-info":
        return [file for file in files if file["path"] in sent]
    siblings = [{"rfilename": file["path"]} for file in files]
    return {"id": f"{call['owner']}/{call['name']}", "sha": commit, "siblings": siblings, "tags": []}
