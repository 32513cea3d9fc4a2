"""Checks that the rules, their tests, the dashboard and the manual use only the host's metrics and labels.

Prometheus takes a misspelt name for a metric with no samples, and the alert then never fires.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]
SOURCE = (REPO / "pkgs/brood/crates/core/src/host/metrics.rs").read_text()
MANUAL = "docs/reference/metrics.md"
FILES = [
    "pkgs/brood/prometheus/alerts.yml",
    "pkgs/brood/prometheus/dashboard.json",
    "tests/alerts/rules.yml",
    MANUAL,
]
COMMON_LABELS = ("host", "instance", "template")

LISTS = dict(re.findall(r'const (\w+): &str =\s*"([^"]*)"', SOURCE))
# A name stands before its help, which is a sentence. A counter's row goes on with its label and values.
GAUGES = {f"brood_{name}" for name in re.findall(r'\(\s*"(\w+)",\s*"[A-Z]', SOURCE)}
APPLIANCE = (REPO / "pkgs/brood-appliance/brood_appliance/status/metrics.py").read_text()
GAUGES |= set(re.findall(r"brood_appliance_\w+", APPLIANCE))
COUNTERS = {
    f"brood_{name}_total": (label, LISTS.get(values, values).split())
    for name, label, values in re.findall(r'\[\s*"(\w+)",\s*"[A-Z][^"]*",\s*"(\w+)",\s*"?([\w ]+)', SOURCE)
}


def mistakes(text: str) -> Iterator[str]:
    # JSON escapes a query's quotes.
    for name, selector in re.findall(r"\b(brood_\w+)(\{[^}]*\})?", text.replace('\\"', '"')):
        if name in COUNTERS:
            own_label, known = COUNTERS[name]
            for label, values in re.findall(r'(\w+)[=!]~?=?"([^"]*)"', selector):
                for value in values.split("|"):
                    if label not in COMMON_LABELS and (label != own_label or value not in known):
                        yield f'{name} with {label}="{value}"'
        elif name.removesuffix("_bucket") not in GAUGES:
            yield name


def missing_from_manual() -> list[str]:
    page = (REPO / MANUAL).read_text()
    return [name for name in sorted([*GAUGES, *COUNTERS]) if f"`{name}`" not in page]


if __name__ == "__main__":
    found = [f"{path}: no host has {it}" for path in FILES for it in mistakes((REPO / path).read_text())]
    found += [f"{MANUAL} lacks a row for {name}" for name in missing_from_manual()]
    sys.exit("\n".join(found) or None)
