"""DNS on the loopback, in which every name below one domain is the loopback, and no other exists."""

import socket
import socketserver
import threading
from typing import Any


def serve(domain: str) -> None:
    suffix = b"".join(bytes([len(it)]) + it.encode() for it in domain.split("."))

    def answer(request: Any, client: Any, _server: object) -> Any:
        query, listener = request
        name, _, rest = query[12:].partition(b"\0")
        is_ours = name.lower().endswith(suffix)
        count = is_ours and rest[:2] == b"\0\1"
        head = query[:2] + bytes([0x85, 0x80 if is_ours else 0x83, 0, 1, 0, count, 0, 0, 0, 0])
        record = b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton("127.0.0.1")
        listener.sendto(head + name + b"\0" + rest[:4] + record * count, client)

    names = socketserver.UDPServer(("127.0.0.1", 53), answer)
    threading.Thread(target=names.serve_forever, daemon=True).start()
