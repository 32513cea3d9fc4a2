"""Registries on the host's loopback: a real one, and one that misbehaves."""

import base64
import contextlib
import hashlib
import http.server
import json
import shutil
import ssl
import subprocess
import threading
import urllib.request

from host import IMAGES, until

# The host's configuration has this as the only mirror of Docker Hub.
MIRROR = "127.0.0.1:5000"
LOGIN = base64.b64encode(b"ann:sesame").decode()
HTPASSWD = "ann:$2y$04$broodbroodbroodbroodbuoNgzWr3P1O3bKI8d/T/ju8NeQra2BSi\n"
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"


def digest_of(content):
    return "sha256:" + hashlib.sha256(content).hexdigest()


def read_image(layout, tag="latest"):
    """Its manifest, and its blobs by digest."""

    def blob(descriptor):
        return (IMAGES / layout / "blobs/sha256" / descriptor["digest"][7:]).read_bytes()

    listed = json.loads((IMAGES / layout / "index.json").read_text())["manifests"]
    manifest = blob(next(it for it in listed if tag in it["annotations"].values()))
    parts = json.loads(manifest)
    return manifest, {it["digest"]: blob(it) for it in [parts["config"], *parts["layers"]]}


class Registry:
    """Distribution's own server. It takes a password if private, or if given a certificate and key for TLS."""

    def __init__(self, folder, host, tls=None, private=False):
        self.host, self.log = host, folder / "log"
        self.url = f"{'https' if tls else 'http'}://{host}"
        self.context = tls and ssl.create_default_context(cafile=tls[0])
        config = {
            "version": 0.1,
            "log": {"level": "info"},
            "storage": {"filesystem": {"rootdirectory": str(folder / "storage")}},
            "http": {"addr": host},
        }
        if tls:
            config["http"]["tls"] = {"certificate": str(tls[0]), "key": str(tls[1])}
        if tls or private:
            (folder / "htpasswd").write_text(HTPASSWD)
            config["auth"] = {"htpasswd": {"realm": "test", "path": str(folder / "htpasswd")}}
        (folder / "config.yml").write_text(json.dumps(config))
        program = shutil.which("docker-registry") or "registry"
        with self.log.open("w") as log:
            self.process = subprocess.Popen([program, "serve", folder / "config.yml"], stdout=log, stderr=log)
        until(lambda: "listening on" in self.log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()

    def close(self):
        self.process.kill()
        self.process.wait()

    def send(self, method, url, body=b"", kind="application/octet-stream"):
        headers = {"Content-Type": kind, "Authorization": f"Basic {LOGIN}"}
        request = urllib.request.Request(url, body, headers, method=method)
        with urllib.request.urlopen(request, context=self.context) as response:
            return response.headers["Location"]

    def push(self, repository, tag, image):
        manifest, blobs = image
        for digest, content in blobs.items():
            place = self.send("POST", f"{self.url}/v2/{repository}/blobs/uploads/")
            self.send("PUT", f"{place}&digest={digest}", content)
        self.send("PUT", f"{self.url}/v2/{repository}/manifests/{tag}", manifest, MANIFEST)
        return {"mediaType": MANIFEST, "digest": digest_of(manifest), "size": len(manifest)}

    def push_index(self, repository, tag, images):
        """`images` is by architecture."""
        listed = [
            {**self.push(repository, name, image), "platform": {"os": "linux", "architecture": name}}
            for name, image in images.items()
        ]
        index = json.dumps({"schemaVersion": 2, "mediaType": INDEX, "manifests": listed}).encode()
        self.send("PUT", f"{self.url}/v2/{repository}/manifests/{tag}", index, INDEX)
        return digest_of(index)

    def downloads(self, digest):
        lines = self.log.read_text().splitlines()
        return sum('"GET /v2/' in line and f"/blobs/{digest} " in line for line in lines)


class Faulty(http.server.BaseHTTPRequestHandler):
    """Serves one image. Its layer has a wrong byte in the repository `altered`, and stops half-way in `stalled`."""

    def do_GET(self):
        manifest, blobs = self.server.image
        is_manifest = "/manifests/" in self.path
        body = manifest if is_manifest else blobs.get(self.path.rpartition("/")[2], b"{}")
        self.send_response(200)
        self.send_header("Content-Type", MANIFEST if is_manifest else "application/octet-stream")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        is_layer = not body.startswith(b"{")
        if is_layer and "/stalled/" in self.path:
            self.wfile.write(body[: len(body) // 2])
            self.server.stalling.set()
            # A client that leaves with bytes unread resets the connection.
            with contextlib.suppress(ConnectionResetError):
                self.rfile.read()
            self.server.abandoned.set()
        else:
            self.wfile.write(body[:-1] + bytes([body[-1] ^ (is_layer and "/altered/" in self.path)]))

    def handle(self):
        # A TLS greeting gets no answer that could pass for one.
        with contextlib.suppress(ConnectionError):
            if self.rfile.peek(1)[:1] == b"G":
                super().handle()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def faulty(image):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Faulty) as server:
        server.image, server.host = image, f"127.0.0.1:{server.server_port}"
        server.stalling, server.abandoned = threading.Event(), threading.Event()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
