"""Times `Sandbox.create` and then `true`. Its arguments are the template and the number of samples.

It prints JSON with a pair for each sample: the milliseconds in all, and those of this process's CPU time.
"""

import json
import sys
import time

from e2b import Sandbox


def sample(template: str) -> tuple[float, float]:
    # The pool refills meanwhile.
    time.sleep(1)
    began = time.perf_counter()
    cpu_before = time.process_time()
    with Sandbox.create(template) as sandbox:
        sandbox.commands.run("true")
        cpu = time.process_time() - cpu_before
        whole = time.perf_counter() - began
    return whole * 1000, cpu * 1000


template = sys.argv[1]
# The first also connects, and imports more of the SDK.
sample(template)
print(json.dumps([sample(template) for _ in range(int(sys.argv[2]))]))
