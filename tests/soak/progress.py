"""All that the soak carries over a power cut, in the folder that the lab shares with its caller."""

import os
import pickle
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from faults import Flight
from model import Model
from schedule import Event

SHARE = Path("/share")
# It exists only from just before a power cut until the next boot. soak.sh tells a cut from a failure by that.
CARRIED = SHARE / "power-cut"


@dataclass
class Progress:
    model: Model
    schedule: list[Event]
    done: int = 0
    # The change that was in flight when the power went.
    flight: Flight | None = None
    started: float = field(default_factory=time.time)
    step_started: float = field(default_factory=time.time)
    counts: Counter[str] = field(default_factory=Counter)
    seconds: dict[str, float] = field(default_factory=dict)
    # Changes that faults were aimed at, by their kind and by whether they were acknowledged.
    struck: Counter[tuple[str, bool]] = field(default_factory=Counter)
    log: list[str] = field(default_factory=list)

    def note(self, line: str) -> None:
        self.log.append(f"{self.done:5} {time.strftime('%H:%M:%S')} {line}")

    def finish_step(self, kind: str) -> None:
        now = time.time()
        self.counts[kind] += 1
        self.seconds[kind] = self.seconds.get(kind, 0) + now - self.step_started
        self.step_started = now

    def elapsed(self) -> str:
        minutes, seconds = divmod(round(time.time() - self.started), 60)
        return f"{minutes}m{seconds:02}s"

    def summary(self) -> str:
        lines = [f"{'':24}{'count':>6}{'seconds':>9}{'each':>8}"]
        for kind, count in self.counts.most_common():
            lines.append(f"{kind:24}{count:6}{self.seconds[kind]:9.0f}{self.seconds[kind] / count:8.2f}")
        for kind in sorted({kind for kind, _ in self.struck}):
            cut, acknowledged = self.struck[kind, False], self.struck[kind, True]
            lines.append(f"faults amid a {kind}: {cut} cut it, and {acknowledged} left it acknowledged")
        rate = self.done / (time.time() - self.started)
        lines.append(f"{self.done} operations in {self.elapsed()}, {rate:.1f} a second")
        return "\n".join(lines)

    def carry_over(self) -> None:
        with open(CARRIED, "wb") as file:
            pickle.dump(self, file)
            file.flush()
            os.fsync(file.fileno())


def take_carried() -> Progress | None:
    if not CARRIED.exists():
        return None
    progress: Progress = pickle.loads(CARRIED.read_bytes())
    CARRIED.unlink()
    return progress
