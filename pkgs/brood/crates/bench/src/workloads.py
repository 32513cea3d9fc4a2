"""Runs in a guest: moves bytes in the way that its argument names, and prints the nanoseconds for each."""

import mmap
import os
import random
import socket
import sys
import time

MIB, BLOCK = 1 << 20, 4096
TOTAL = 64 * MIB


def disk(workload: str) -> float:
    """Past the guest's page cache. The first workload makes the file."""
    file = os.open("/var/tmp/bench", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
    size = BLOCK if workload.startswith("random") else MIB
    offsets = random.Random(1).sample(range(0, TOTAL, size), 2000) if size == BLOCK else range(0, TOTAL, size)
    buffers, move = [mmap.mmap(-1, size)], os.pwritev if workload.endswith("write") else os.preadv
    buffers[0].write(b"x" * size)
    began = time.monotonic_ns()
    moved = sum(move(file, buffers, offset) for offset in offsets)
    assert moved == size * len(offsets)
    return (time.monotonic_ns() - began) / moved


def network(workload: str, server: str) -> float:
    buffer, moved = bytearray(b"x" * MIB), 0
    with socket.create_connection((server, 9)) as connection:
        began = time.monotonic_ns()
        connection.sendall(workload[:1].encode())
        while moved < TOTAL:
            count = connection.send(buffer) if workload == "send" else connection.recv_into(buffer)
            assert count
            moved += count
        if workload == "send":
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)
        return (time.monotonic_ns() - began) / moved


print(network(sys.argv[1], sys.argv[2]) if sys.argv[1] in ("send", "receive") else disk(sys.argv[1]))
