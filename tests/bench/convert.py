"""Converts images of growing size, and fails if that takes much memory or more than linear time.

It needs umoci, mkfs.erofs, and 8 GiB of room in the current folder. It needs no KVM.
"""

import argparse
import contextlib
import io
import os
import random
import resource
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

SIZES_GIB = (0.5, 1, 2)
LAYER_BYTES = 128 << 20
# With a median of 3 KiB they fill a third of a layer, and a few large files fill the rest.
SMALL_FILES = 5000
LARGE_BYTES = 32 << 20
MAX_MEMORY_MIB = 200
MAX_GROWTH = 1.5


def write_layer(number: int, material: bytes) -> int:
    """Writes layer.tar, and returns how many files it has."""
    chance = random.Random(number)
    sizes = [min(int(chance.lognormvariate(8, 1.5)), 1 << 20) for _ in range(SMALL_FILES)]
    count, rest = divmod(LAYER_BYTES - sum(sizes), LARGE_BYTES)
    sizes += [LARGE_BYTES] * count + [rest]
    with tarfile.open("layer.tar", "w") as tar:
        for index, size in enumerate(sizes):
            info = tarfile.TarInfo(
                f"usr/lib/layer-{number}/package-{index // 100}/{index // 10}/file-{index}"
            )
            info.size, info.mtime = size, 1_700_000_000
            start = chance.randrange(len(material) - size)
            tar.addfile(info, io.BytesIO(material[start : start + size]))
    return len(sizes)


def umoci(*arguments: str) -> None:
    subprocess.run(["umoci", *arguments], check=True)


def memory_kib(root: int) -> int:
    """The peaks so far of a process and its children, added up."""
    total = 0
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            words = Path("/proc", pid, "status").read_text().split()
            if "VmHWM:" in words and str(root) in (pid, words[words.index("PPid:") + 1]):
                total += int(words[words.index("VmHWM:") + 1])
    return total


def children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def convert(daemon: str) -> tuple[float, float, float]:
    """Seconds on the wall, seconds of CPU, and MiB of memory."""
    os.mkdir("state")
    began, cpu, peak = time.monotonic(), children_cpu(), 0
    with subprocess.Popen([daemon, "import", "state", "large", f"oci:{Path.cwd()}/image"]) as process:
        while process.poll() is None:
            peak = max(peak, memory_kib(process.pid))
            time.sleep(0.02)
    if process.returncode:
        sys.exit(f"the conversion failed with status {process.returncode}")
    figures = time.monotonic() - began, children_cpu() - cpu, peak / 1024
    shutil.rmtree("state")
    return figures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("daemon", help="the path of brood-daemon")
    daemon = parser.parse_args().daemon
    # Real code and text, which compress as an image's do.
    sample = Path(sys.executable).read_bytes() + Path(tarfile.__file__).read_bytes()
    material = sample * (LARGE_BYTES // len(sample) + 2)
    umoci("init", "--layout", "image")
    umoci("new", "--image", "image:latest")

    print(f"{'GiB':>4}{'files':>8}{'wall s':>8}{'CPU s':>8}{'CPU s/GiB':>11}{'memory MiB':>12}", flush=True)
    layers, files, rates, peaks = 0, 0, [], []
    for gib in SIZES_GIB:
        while layers * LAYER_BYTES < gib * 2**30:
            files += write_layer(layers, material)
            umoci("raw", "add-layer", "--image", "image:latest", "layer.tar")
            layers += 1
        wall, cpu, memory = convert(daemon)
        rates.append(cpu / gib)
        peaks.append(memory)
        print(f"{gib:4}{files:8}{wall:8.1f}{cpu:8.1f}{rates[-1]:11.1f}{memory:12.0f}", flush=True)

    small, linear = max(peaks) < MAX_MEMORY_MIB, max(rates) <= MAX_GROWTH * rates[0]
    print(f"\nmemory {'stays under' if small else 'REACHES'} {MAX_MEMORY_MIB} MiB;", end=" ")
    print("time is linear" if linear else "TIME GROWS FASTER THAN SIZE")
    return 0 if small and linear else 1


if __name__ == "__main__":
    sys.exit(main())
