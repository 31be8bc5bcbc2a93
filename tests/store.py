"""A stand-in for Cloud Storage on loopback: the part of its JSON API that gcsfs uses."""

import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit

BUCKET = "stand-in"


class Store(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects = {}
        self.uploads = {}
        self.downloads = []
        self.fault = lambda verb, name: None  # the status to answer with, in place of doing it

    @property
    def variables(self):
        """They must be set before gcsfs is imported, whose defaults ask the cloud who it is."""
        return {
            "STORAGE_EMULATOR_HOST": self.url,
            "FSSPEC_GCS": json.dumps({"token": "anon", "endpoint_url": self.url}),
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "GCSFS_NO_TELEMETRY": "true",
            "NO_GCE_CHECK": "true",
        }

    def put_folder(self, folder, prefix):
        for file in (path for path in folder.rglob("*") if path.is_file()):
            self.objects[f"{prefix}/{file.relative_to(folder)}"] = file.read_bytes()

    def get_folder(self, prefix, folder):
        for name, content in self.objects.items():
            if name.startswith(f"{prefix}/"):
                file = folder / name.removeprefix(f"{prefix}/")
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content)
        return folder

    def handle_error(self, request, address):
        """A killed host leaves its connections broken."""


@contextlib.contextmanager
def serving():
    with Store() as store:
        threading.Thread(target=store.serve_forever, daemon=True).start()
        try:
            yield store
        finally:
            store.shutdown()


def _described(name, content):
    return {"kind": "storage#object", "name": name, "size": str(len(content))}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _answer(self, status, body=b"", **headers):
        if status >= 400:
            body = {"error": {"code": status, "message": self.responses[status][0]}}
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def _serve(self):
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        route = re.fullmatch(rf"/?(\w*)/storage/v1/b/{BUCKET}(/o/?)?(.*)", url.path)
        if route is None:
            return self._answer(404)
        name = unquote(route[3]) or self.query.get("name") or self.query.get("prefix", "")
        if not route[2]:
            return self._answer(200, {"kind": "storage#bucket", "name": BUCKET})
        verb = route[1] or ("delete" if self.command == "DELETE" else "get" if route[3] else "list")
        if status := self.server.fault(verb, name):
            return self._answer(status)
        if verb in ("get", "download", "delete") and name not in self.server.objects:
            return self._answer(404)
        return getattr(self, f"_{verb}")(name)

    do_GET = do_POST = do_DELETE = _serve

    def _list(self, prefix):
        items, folders = [], set()
        for name, content in sorted(self.server.objects.copy().items()):
            if name.startswith(prefix):
                first, below, _ = name.removeprefix(prefix).partition("/")
                if below and self.query.get("delimiter"):
                    folders.add(f"{prefix}{first}/")
                else:
                    items.append(_described(name, content))
        self._answer(200, {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)})

    def _get(self, name):
        self._answer(200, _described(name, self.server.objects[name]))

    def _delete(self, name):
        del self.server.objects[name]
        self._answer(204)

    def _download(self, name):
        self.server.downloads.append(name)
        content = self.server.objects[name]
        first, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
        self._answer(200, content[int(first) : int(last) + 1 if last else None])

    def _upload(self, name):
        """An object appears only with its last chunk."""
        if "upload_id" not in self.query:
            self.server.uploads[name] = b""
            place = f"{self.server.url}/upload/storage/v1/b/{BUCKET}/o?upload_id=1&name="
            return self._answer(200, Location=place + quote(name, safe=""))
        self.server.uploads[name] += self.body
        if self.headers["Content-Range"].endswith("/*"):
            return self._answer(308, Range=f"bytes=0-{len(self.server.uploads[name]) - 1}")
        content = self.server.objects[name] = self.server.uploads.pop(name)
        return self._answer(200, _described(name, content))
