"""Writes the reference pages that come from the code, or with --check fails if one of them is stale.

The page of NixOS options is not among them, because it takes Nix: modules/reference.nix writes that one.
"""

import argparse
import difflib
import json
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]
COMMAND = "python3 tests/docs/generate.py PATH/TO/brood"


def page(title: str, introduction: str, source: str, blocks: Iterable[str]) -> str:
    note = f"This page is generated from {source}.\nTo make it again, run `{COMMAND}`."
    return "\n\n".join([f"# {title}", introduction, note, *blocks]) + "\n"


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(head), "|---" * len(head) + "|", *map(line, rows)])


@dataclass
class Help:
    """What `brood COMMAND -h` prints."""

    summary: str
    usage: str
    # For each heading, such as "Options", the name and description of each entry.
    sections: dict[str, list[tuple[str, str]]]


def read_help(brood: Path, words: Sequence[str]) -> Help:
    # The help would show the values of variables such as BROOD_HOST, so it gets none.
    text = subprocess.check_output([brood, *words, "-h"], env={}, text=True)
    # A description stands either beside its entry or, indented by ten spaces, on the next line.
    text = re.sub(r"\n {10}", "  ", text)
    summary, usage, *sections = text.strip().split("\n\n")
    parsed = Help(summary, usage.removeprefix("Usage: "), {})
    for section in sections:
        heading, *lines = section.splitlines()
        entries = [line.strip().partition("  ") for line in lines]
        parsed.sections[heading.removesuffix(":")] = [
            (name, description.strip())
            for name, _, description in entries
            if name not in ("help", "-h, --help")
        ]
    return parsed


def command_blocks(brood: Path, words: Sequence[str], inherited: set[tuple[str, str]]) -> Iterator[str]:
    """Describes a command and those below it. `inherited` has the options that its parents have shown."""
    command = read_help(brood, words)
    name = " ".join(["brood", *words])
    subcommands = command.sections.pop("Commands", [])
    options = [entry for entries in command.sections.values() for entry in entries if entry not in inherited]

    yield f"{'###' if len(words) > 1 else '##'} {name}"
    yield f"{command.summary}."
    yield f"```\n{command.usage}\n```"
    if options:
        # Markdown would take a star, as in *.example.com, for emphasis.
        rows = [(f"`{option}`", description.replace("*", r"\*")) for option, description in options]
        yield table(["argument or option", "meaning"], rows)
    if subcommands:
        anchor = name.replace(" ", "-")
        rows = [(f"[`{word}`](#{anchor}-{word})", description) for word, description in subcommands]
        yield table(["command", "what it does"], rows)
    for word, _ in subcommands:
        yield from command_blocks(brood, [*words, word], inherited | set(options))


def cli_page(brood: Path) -> str:
    introduction = (
        "An option that a command passes down to all of its subcommands, such as `--host`, is listed only once.\n"
        "[Commands and files](commands.md) has the rules that the help leaves out."
    )
    return page("CLI", introduction, "the CLI's own help", command_blocks(brood, [], set()))


def operations_page() -> str:
    paths = json.loads((REPO / "pkgs/brood/openapi.json").read_text())["paths"]
    rows_by_tag: dict[str, list[tuple[str, str]]] = {}
    for path, operations in paths.items():
        for method, operation in operations.items():
            row = (f"`{method.upper()} {path}`", f"{operation['summary']}.")
            rows_by_tag.setdefault(operation["tags"][0], []).append(row)
    blocks = [
        f"## {tag.capitalize()}\n\n{table(['operation', 'what it does'], rows)}"
        for tag, rows in sorted(rows_by_tag.items())
    ]
    introduction = (
        "[API](api.md) has the rules for these operations, and [Keys](keys.md) says which need an admin."
    )
    source = "[openapi.json](../../pkgs/brood/openapi.json), which also describes every field"
    return page("API operations", introduction, source, blocks)


def alert_row(rule: str) -> list[str]:
    """`rule` is the text of alerts.yml from an alert's name to the next alert."""
    name = rule.split()[0]

    def field(pattern: str) -> str:
        found = re.search(pattern, rule)
        if not found:
            sys.exit(f"alerts.yml: the alert {name} has no line that matches {pattern}")
        return " ".join(found[1].split())

    wait = field(r"for: (\w+)") if " for: " in rule else "at once"
    summary = field(r"summary: >-\n((?: {12}.*\n)+)")
    # Prometheus fills in these parts. The page names each one in capitals, and shows both sides of a choice.
    summary = re.sub(r"\{\{ if .*? \}\}(.*)\{\{ else \}\}(.*)\{\{ end \}\}", r"\1 Or: they \2", summary)
    summary = re.sub(r"\{\{ \$(?:labels\.)?(\w+).*?\}\}B?", lambda found: found[1].upper(), summary)
    return [f"`{name}`", field(r"severity: (\w+)"), field(r"# Fires when (.*)\."), wait, summary]


def alerts_page() -> str:
    _, *rules = (REPO / "pkgs/brood/prometheus/alerts.yml").read_text().split("- alert: ")
    head = ["alert", "severity", "fires when", "for", "what it says"]
    introduction = "[Monitor a host](../monitoring.md#collect-metrics) says how to load these rules."
    source = "[alerts.yml](../../pkgs/brood/prometheus/alerts.yml)"
    return page("Alerts", introduction, source, [table(head, map(alert_row, rules))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("brood", type=Path, help="the CLI, built from this checkout")
    parser.add_argument("--check", action="store_true", help="write nothing, and show what is stale")
    arguments = parser.parse_args()

    pages = {
        "cli.md": cli_page(arguments.brood.resolve()),
        "operations.md": operations_page(),
        "alerts.md": alerts_page(),
    }
    differences: list[str] = []
    for name, text in pages.items():
        path = REPO / "docs/reference" / name
        if arguments.check:
            stored = path.read_text().splitlines(keepends=True)
            differences += difflib.unified_diff(stored, text.splitlines(keepends=True), name, "generated")
        else:
            path.write_text(text)
    if differences:
        sys.exit(f"{''.join(differences)}The reference is stale. Run: {COMMAND}")


if __name__ == "__main__":
    main()
