"""registry.py LAYER.tar: an image registry on 127.0.0.1:5000 that has one image, "tiny"."""

import hashlib
import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

KIND = "application/vnd.docker."
MANIFEST = KIND + "distribution.manifest.v2+json"
pages = {"/v2/": b"{}"}


def add(place, kind, data):
    digest = "sha256:" + hashlib.sha256(data).hexdigest()
    pages[f"/v2/tiny/{place}/{digest}"] = data
    return {"mediaType": kind, "size": len(data), "digest": digest}


layer = add("blobs", KIND + "image.rootfs.diff.tar.gzip", Path(sys.argv[1]).read_bytes())
config = {
    "os": "linux",
    "created": "2026-01-01T00:00:00Z",
    "config": {"Env": ["PATH=/usr/bin"]},
    "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
}
manifest = {
    "schemaVersion": 2,
    "mediaType": MANIFEST,
    "config": add("blobs", KIND + "container.image.v1+json", json.dumps(config).encode()),
    "layers": [layer],
}
pages["/v2/tiny/manifests/latest"] = json.dumps(manifest).encode()
add("manifests", MANIFEST, pages["/v2/tiny/manifests/latest"])


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        missing = b'{"errors": [{"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}]}'
        body = pages.get(self.path, missing)
        self.send_response(200 if self.path in pages else 404)
        self.send_header("Content-Type", MANIFEST if self.path in pages else "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


server = ThreadingHTTPServer(("127.0.0.1", 5000), Handler)
print("ready", flush=True)
server.serve_forever()
