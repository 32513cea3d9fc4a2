"""Runs in the lab, for as long as that does: the outside world, and a registry that has `tiny`."""

import signal
import tempfile
from pathlib import Path

from registry import MIRROR, Registry, read_image
from world import World

world = World(Path(tempfile.mkdtemp()))
world.start()
for host, private in [(MIRROR, False), ("127.0.0.1:5001", True)]:
    registry = Registry(Path(tempfile.mkdtemp()), host, private=private)
    registry.push("library/tiny", "latest", read_image("tiny"))
Path("/run/world-is-up").touch()
signal.pause()
