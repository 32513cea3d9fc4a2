"""Prints the milliseconds from `Sandbox.create` to the result of `true`, once for each sample."""

import sys
import time

from e2b import Sandbox

# The first also connects.
for sample in range(int(sys.argv[2]) + 1):
    time.sleep(1)
    began = time.perf_counter()
    with Sandbox.create(sys.argv[1]) as sandbox:
        sandbox.commands.run("true")
        if sample:
            print((time.perf_counter() - began) * 1000)
