"""Loopback servers that answer as wheel publishers and the Hub do."""

import base64
import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

from tests.support.wheels import sha256, standin


class Server:
    """`routes` maps a path to bytes, to a status, to (bytes, headers), or to a function of the request."""

    def __init__(self):
        self.routes, self.requests, self.every = {}, [], None
        self.posts = {}
        self.closing = threading.Event()
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                path = unquote(self.path)
                outer.requests.append((self.command, path, dict(self.headers)))
                route = outer.every or outer.routes.get(path) or outer.routes.get(path.partition("?")[0], 404)
                with contextlib.suppress(ConnectionError):
                    route(self) if callable(route) else self.answer(route)

            do_HEAD = do_GET

            def do_POST(self):
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                self.answer(outer.posts.get(self.path, 501))

            def answer(self, route, status=200):
                body, headers = route if isinstance(route, tuple) else (route, {})
                status, body = (body, b"") if isinstance(body, int) else (status, body)
                self.send_response(status)
                for name, value in {"Content-Length": len(body), **headers}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(body)

            def log_message(self, *args):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.closing.set()
        self._http.shutdown()
        self._http.server_close()

    def stall(self, _request):
        self.closing.wait(120)

    def count(self, ending):
        return sum(method == "GET" and path.endswith(ending) for method, path, _ in self.requests)

    def _file(self, path):
        self.routes[f"/files/{path.name}"] = path.read_bytes()
        return f"/files/{quote(path.name)}"

    def html_index(self, page, *wheels, hashes=True):
        links = (f"<a href='{self._file(w)}{f'#sha256={sha256(w)}' * hashes}'>not-the-name.whl</a>" for w in wheels)
        self.routes[page] = f"<html><body>{''.join(links)}</body></html>".encode(), {"Content-Type": "text/html"}

    def json_index(self, page, *wheels, digest=sha256):
        files = [{"filename": w.name, "url": self._file(w), "hashes": {"sha256": digest(w)}} for w in wheels]
        body = json.dumps({"meta": {"api-version": "1.0"}, "name": "project", "files": files}).encode()
        self.routes[page] = body, {"Content-Type": "application/vnd.pypi.simple.v1+json"}

    def releases(self, repo, *wheels, hashes=True):
        """The wheels are on the second page, behind releases of another product."""
        page = f"/repos/{repo}/releases"
        first = [{"tag_name": "other-beta", "assets": [{"browser_download_url": f"{self.url}/x.tar.gz"}]}]
        self.routes[page] = json.dumps(first).encode(), {"Link": f'<{self.url}{page}?page=2>; rel="next"'}
        assets = [
            {"browser_download_url": self.url + self._file(w), "digest": f"sha256:{sha256(w)}" if hashes else None}
            for w in wheels
        ]
        self.routes[f"{page}?page=2"] = json.dumps([{"prerelease": True, "assets": assets}]).encode()


_RAN = "import os\nopen(os.environ['KERNEL_RAN'], 'a').write({name!r} + '\\n')\n"


def kernel_files(repo):
    """A stand-in Hub kernel. Importing it appends its name to the file in KERNEL_RAN."""
    package = "sageattention" if "sage" in repo else "flash_attn"
    files = {path.partition("/")[2]: text for path, text in standin(package).items()}
    files["__init__.py"] += _RAN.format(name=repo) + ("sageattn3_blackwell = sageattn\n" if "sage" in repo else "")
    if repo.endswith("flash-attn3"):
        source = standin("flash_attn_interface")["flash_attn_interface.py"]
        files["flash_attn_interface.py"] = f"{source}\n_flash_attn_forward = _flash_attn_backward = print\n"
    return files


class Hub(Server):
    def publish(self, repo, branch, files=None, *, variants=("torch-cuda",), trusted=False, digest=True, **metadata):
        """Returns the commit. `metadata` adds keys to metadata.json, with "_" for "-"."""
        files = {path: text.encode() for path, text in (files or kernel_files(repo)).items()}
        commit = hashlib.sha1(repr((repo, files, variants, metadata)).encode()).hexdigest()
        owner, name = repo.split("/")
        fields = {"name": name, "id": f"_{name.replace('-', '_')}_{commit[:7]}", "version": int(branch[1:])}
        fields |= {"license": "MIT", "python-depends": [], "backend": {"type": "cuda"}}
        if digest:
            hashes = {path: base64.b64encode(hashlib.sha256(data).digest()).decode() for path, data in files.items()}
            fields["digest"] = {"algorithm": "sha256", "files": hashes}
        files["metadata.json"] = json.dumps(fields | {k.replace("_", "-"): v for k, v in metadata.items()}).encode()
        tree = []
        for path, data in ((f"build/{variant}/{path}", data) for variant in variants for path, data in files.items()):
            oid = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
            tree.append({"type": "file", "path": path, "size": len(data), "oid": oid})
            self.routes[f"/kernels/{repo}/resolve/{commit}/{path}"] = data, {"ETag": oid, "X-Repo-Commit": commit}
        branches = [{"name": branch, "ref": f"refs/heads/{branch}", "targetCommit": commit}]
        for path, value in {
            f"/api/organizations/{owner}/overview": {"name": owner, "trustedKernelPublisher": trusted},
            f"/api/kernels/{repo}/refs": {"branches": branches, "tags": [], "converts": []},
            f"/api/kernels/{repo}/revision/{commit}": {"id": repo, "sha": commit},
            f"/api/kernels/{repo}/tree/{commit}": tree,
            f"/api/kernels/{repo}/tree/{commit}/build": [
                {"type": "directory", "path": f"build/{variant}", "oid": commit} for variant in variants
            ],
        }.items():
            self.routes[path] = json.dumps(value).encode()
        return commit
