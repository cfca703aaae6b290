"""A Python package index and an npm registry on loopback, with packages that the tests make."""

import base64
import hashlib
import io
import json
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


def tarball(folder, files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, text in files.items():
            info = tarfile.TarInfo(f"{folder}/{name}")
            info.size = len(text.encode())
            archive.addfile(info, io.BytesIO(text.encode()))
    return buffer.getvalue()


class Index:
    """Serves both kinds of package, and records each request. Downloads wait while `gate` is clear."""

    def __init__(self):
        self.pages = {}
        self.requests = []
        self.gate = threading.Event()
        self.gate.set()
        index = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                path = unquote(self.path)
                index.requests.append((self.command, path))
                if path.startswith("/files/"):
                    index.gate.wait()
                kind, body = index.pages.get(path, ("text/plain", None))
                self.send_response(404 if body is None else 200)
                self.send_header("Content-Type", kind)
                self.send_header("Content-Length", str(len(body or b"")))
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(body or b"")

            do_HEAD = do_GET

            def log_message(self, *args):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *args: None
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.gate.set()
        self._server.shutdown()
        self._server.server_close()

    def is_downloading(self):
        return any(path.startswith("/files/") for _, path in self.requests)

    def wheel(self, name, version="1.0", requires=(), files=None):
        """Publish a wheel whose module has a VERSION, and return its URL."""
        info = f"{name}-{version}.dist-info"
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        contents = {
            f"{name}.py": f"VERSION = {version!r}\n",
            f"{info}/METADATA": metadata + "".join(f"Requires-Dist: {each}\n" for each in requires),
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            **(files or {}),
        }
        contents[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in (*contents, f"{info}/RECORD"))
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for path, text in contents.items():
                archive.writestr(path, text)
        return self._distribution(name, f"{name}-{version}-py3-none-any.whl", buffer.getvalue())

    def source(self, name, backend):
        """Publish a source distribution whose build runs `backend`."""
        build = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
        files = {"pyproject.toml": build, "backend.py": backend}
        return self._distribution(name, f"{name}-1.0.tar.gz", tarball(f"{name}-1.0", files))

    def npm(self, name, files=None, **manifest):
        """Publish an npm package that exports its name, and return the URL of its archive."""
        manifest = {"name": name, "version": "1.0.0", **manifest}
        own = {"package.json": json.dumps(manifest), "index.js": f"module.exports = {json.dumps(name)};"}
        body = tarball("package", own | (files or {}))
        url = self._file(f"{name}-1.0.0.tgz", body)
        integrity = "sha512-" + base64.b64encode(hashlib.sha512(body).digest()).decode()
        version = {**manifest, "dist": {"tarball": url, "integrity": integrity}}
        document = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
        self.pages[f"/{name}"] = "application/json", json.dumps(document).encode()
        return url

    def _file(self, filename, body):
        self.pages[f"/files/{filename}"] = "application/octet-stream", body
        return f"{self.url}/files/{filename}"

    def _distribution(self, name, filename, body):
        url = self._file(filename, body)
        _, links = self.pages.get(f"/simple/{name}/", ("", b""))
        self.pages[f"/simple/{name}/"] = "text/html", links + f'<a href="{url}">{filename}</a>'.encode()
        return url
