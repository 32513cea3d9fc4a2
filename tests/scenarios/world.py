"""The outside world: a network namespace of mock servers, to which the host's default route leads."""

import contextlib
import functools
import hashlib
import http.server
import io
import os
import random
import socket
import socketserver
import subprocess
import threading
import zipfile
from pathlib import Path

from host import until

MTU = 1400
HOST = "203.0.113.1"
NEAR, OTHER, FAR = "203.0.113.2", "203.0.113.3", "198.51.100.2"
PRIVATE = ["10.77.0.2", "100.64.77.2", "169.254.77.2"]
NAMES = {"near.test": NEAR, "a.other.test": OTHER, "far.test": FAR, "private.test": PRIVATE[0]}
NAME_SERVER = "127.0.0.77"
RESOLV_CONF = Path("/etc/resolv.conf")
# ECHO takes TCP and UDP. DIGEST answers with the SHA-256 of all that it was sent.
ECHO, DIGEST = 7700, 7701

PACKAGE = """
import http.server

class Greeter(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"hello from a wheel")

http.server.HTTPServer(("127.0.0.1", 8000), Greeter).serve_forever()
"""
WHEEL = "greeter-1.0-py3-none-any.whl"


def ip(*commands, namespace=None):
    options = ["-n", namespace] if namespace else []
    subprocess.run(["ip", *options, "-batch", "-"], input="\n".join([*commands, ""]), text=True, check=True)


@functools.cache
def noise(mib):
    return random.Random(mib).randbytes(mib << 20)


def wheel():
    files = {
        "greeter.py": PACKAGE,
        "greeter-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: greeter\nVersion: 1.0\n",
        "greeter-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = "greeter-1.0.dist-info/RECORD"
    files[record] = "".join(f"{name},,\n" for name in [*files, record])
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


class Web(http.server.BaseHTTPRequestHandler):
    """`/` is the address that was asked, `/noise/N` is N MiB, and `/simple` is a pip index."""

    def do_GET(self):
        if self.path.startswith("/noise/"):
            body = noise(int(self.path.removeprefix("/noise/")))
        elif self.path == "/simple/greeter/":
            body = f'<!DOCTYPE html><a href="/{WHEEL}">{WHEEL}</a>'.encode()
        elif self.path == f"/{WHEEL}":
            body = wheel()
        elif self.path == "/":
            body = f"{self.connection.getsockname()[0]}\n".encode()
        else:
            return self.send_error(404)
        self.send_response(200)
        self.send_header(
            "Content-Type", "text/html" if body.startswith(b"<!") else "application/octet-stream"
        )
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        self.server.world.arrivals.append(f"tcp {self.request.getsockname()[0]}")
        self.server.world.last_connection = self.request
        with contextlib.suppress(ConnectionError):
            while data := self.request.recv(4096):
                self.request.sendall(data)


class DatagramEcho(socketserver.BaseRequestHandler):
    def handle(self):
        data, listener = self.request
        self.server.world.arrivals.append(data.decode())
        listener.sendto(data, self.client_address)


class Digest(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(hashlib.sha256(self.rfile.read()).hexdigest().encode())


class StreamServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64


@contextlib.contextmanager
def inside(namespace):
    with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{namespace}") as there:
        os.setns(there, os.CLONE_NEWNET)
        try:
            yield
        finally:
            os.setns(home, os.CLONE_NEWNET)


class World(contextlib.ExitStack):
    """Leaves the host as it found it. The echo servers also listen on every address of the host."""

    def __init__(self, folder):
        super().__init__()
        # Each connection to an echo server as `tcp ADDRESS`, and the text of each datagram.
        self.arrivals = []
        self.last_connection = None
        self.queries = folder / "dnsmasq.log"
        self.forgotten_queries = ""

    def start(self):
        self.connect()
        with inside("world"):
            self.serve_echo()
            self.serve(StreamServer(("", 80), Web))
            self.serve(StreamServer(("", DIGEST), Digest))
        self.serve_echo()
        self.serve_names()

    def connect(self):
        ip("netns add world")
        self.callback(ip, "netns delete world")
        ip(f"link add world0 mtu {MTU} type veth peer name eth0 mtu {MTU} netns world")
        # The route goes with the link, which uncovers the host's own.
        self.callback(ip, "link delete world0")
        others = [f"address add {address}/32 dev eth0" for address in [OTHER, FAR, *PRIVATE]]
        ip(f"address add {NEAR}/24 dev eth0", *others, "link set eth0 up", namespace="world")
        ip(f"address add {HOST}/24 dev world0", "link set world0 up", f"route prepend default via {NEAR}")

    def serve(self, server):
        server.world = self
        self.callback(server.server_close)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.callback(server.shutdown)

    def serve_echo(self):
        self.serve(StreamServer(("", ECHO), Echo))
        self.serve(socketserver.UDPServer(("", ECHO), DatagramEcho))

    def serve_names(self):
        options = ["--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--local=/#/"]
        options += ["--log-queries", "--bind-interfaces", f"--listen-address={NAME_SERVER}"]
        options += [f"--host-record={name},{address}" for name, address in NAMES.items()]
        with self.queries.open("w") as log:
            dnsmasq = self.enter_context(subprocess.Popen(["dnsmasq", *options], stderr=log))
        self.callback(dnsmasq.terminate)
        until(lambda: "started" in self.queries.read_text() or dnsmasq.poll() is not None)
        assert dnsmasq.poll() is None, self.queries.read_text()

        if os.path.lexists(RESOLV_CONF):
            self.callback(RESOLV_CONF.rename(RESOLV_CONF.with_suffix(".original")).rename, RESOLV_CONF)
        RESOLV_CONF.write_text(f"nameserver {NAME_SERVER}\n")
        self.callback(RESOLV_CONF.unlink)
        RESOLV_CONF.chmod(0o644)

    def was_asked_for(self, name):
        return f"] {name} from " in self.queries.read_text().removeprefix(self.forgotten_queries)

    def forget(self):
        """Forgets what has arrived and what was asked for, so that a test sees nothing of the one before."""
        self.arrivals = []
        self.forgotten_queries = self.queries.read_text()

    def take_arrivals(self):
        taken, self.arrivals = self.arrivals, []
        return sorted(taken)


def echoes(address):
    """Whether the host itself gets an answer there."""
    with socket.create_connection((address, ECHO)) as connection:
        connection.sendall(b"?")
        return connection.recv(1) == b"?"
