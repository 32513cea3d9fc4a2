"""The HTTP server. Its routes are those that E2B's code interpreter SDKs call."""

import json
import socket
import socketserver
import uuid
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import unquote

from . import ADDRESS, TYPICAL_CELL, requests
from .client import Client
from .contexts import Contexts
from .factory import Factory
from .protocol import Cell
from .refusal import Refusal

# Room for the daemon's largest request, and the sandbox's variables beside it.
MAX_BODY_BYTES = 16 << 20


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 256
    contexts: Contexts


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def log_message(self, format: str, *args: object) -> None:
        """The log would fill the output that the sandbox keeps of its start command."""

    def do_GET(self) -> None:
        self.close_connection = True
        try:
            self.route(self.read_body())
        except Refusal as refusal:
            self.answer(refusal.status, "text/plain; charset=utf-8", str(refusal).encode(errors="replace"))

    do_POST = do_GET
    do_DELETE = do_GET

    def read_body(self) -> bytes:
        length = self.headers.get("Content-Length", "0")
        if not length.isdecimal() or len(length) > 10 or int(length) > MAX_BODY_BYTES:
            raise Refusal(f"the body needs a length of at most {MAX_BODY_BYTES} bytes")
        body = self.rfile.read(int(length))
        # A browser in the sandbox can reach the loopback, and the pages that it shows must not run cells.
        if "Origin" in self.headers:
            raise Refusal("requests from web pages are refused", HTTPStatus.FORBIDDEN)
        return body

    def route(self, body: bytes) -> None:
        contexts = self.server.contexts
        path = [unquote(part) for part in self.path.partition("?")[0].split("/")[1:]]
        match [self.command, *path]:
            case ["GET", "health"]:
                self.answer_json("OK")
            case ["POST", "execute"]:
                self.execute(requests.execution(requests.read_fields(body)))
            case ["GET", "contexts"]:
                self.answer_json([context.describe() for context in contexts.all()])
            case ["POST", "contexts"]:
                fields = requests.read_fields(body)
                language = requests.language(fields) or "python"
                created = contexts.create(str(uuid.uuid4()), language, requests.text(fields, "cwd"))
                self.answer_json(created.describe())
            case ["POST", "contexts", name, "restart"]:
                contexts.get(name).restart()
                self.answer_json(None)
            case ["DELETE", "contexts", name]:
                contexts.remove(name)
                self.answer_json(None)
            case _:
                raise Refusal(f"there is no route {self.command} {self.path[:64]}", HTTPStatus.NOT_FOUND)

    def execute(self, execution: requests.Execution) -> None:
        contexts = self.server.contexts
        name = execution.context or execution.language or "python"
        if not execution.may_create_context:
            contexts.get(name)
        context = contexts.get_or_create(name, execution.language)
        if execution.restart:
            context.restart()

        self.send_head(
            HTTPStatus.OK, {"Content-Type": "application/x-ndjson", "Transfer-Encoding": "chunked"}
        )
        client = Client(self.connection)
        context.run(execution.cell, execution.sandbox_variables, client)
        client.end()

    def answer_json(self, value: object) -> None:
        self.answer(HTTPStatus.OK, "application/json", json.dumps(value).encode())

    def answer(self, status: HTTPStatus, media_type: str, body: bytes) -> None:
        self.send_head(status, {"Content-Type": media_type, "Content-Length": str(len(body))})
        self.wfile.write(body)

    def send_head(self, status: HTTPStatus, headers: dict[str, str]) -> None:
        self.send_response_only(status)
        for name, value in {**headers, "Connection": "close"}.items():
            self.send_header(name, value)
        self.end_headers()


def rehearse(contexts: Contexts) -> None:
    """Starts Python's default context and runs a cell in it, so that the snapshot has both behind it."""
    ours, unread = socket.socketpair()
    with ours, unread:
        context = contexts.get("python")
        context.run(Cell(TYPICAL_CELL, is_rehearsal=True), None, Client(ours))
        if context.kernel is None:
            raise SystemExit(f"Python's context did not start: {unread.recv(64 << 10).decode()}")


def serve(port: int, folder: str) -> None:
    # Code that runs `pkill python` means its own programs.
    Path("/proc/self/comm").write_text("brood-cells")
    with Server((ADDRESS[0], port), Handler) as server:
        server.contexts = Contexts(Factory(close_in_factory=server.socket), folder)
        rehearse(server.contexts)
        # By default it wakes twice a second, and an idle sandbox is to cost no CPU.
        while True:
            server.handle_request()
