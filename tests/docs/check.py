"""Checks the manual's links, and that its hand-written tables name exactly what the code has."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]
DOCS = REPO / "docs"


def prose(page: Path) -> str:
    """A page without its code blocks, in which `#` starts no heading and brackets make no link."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page: Path) -> set[str]:
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page: Path) -> Iterator[tuple[Path, str]]:
    """The file and the anchor of each relative link."""
    without_code = re.sub(r"`[^`]*`", "", prose(page))
    for link in re.findall(r"\]\(([^)\s]+)\)", without_code):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def broken_links() -> Iterator[str]:
    for page in [*REPO.glob("*.md"), *DOCS.rglob("*.md")]:
        name = page.relative_to(REPO)
        for target, anchor in links(page):
            if not target.exists():
                yield f"{name} links to {target}, which does not exist"
            elif anchor and anchor not in anchors(target):
                yield f"{name} links to #{anchor}, which is no heading of {target}"


def unlisted_pages() -> Iterator[str]:
    contents = DOCS / "README.md"
    listed = {target for target, _ in links(contents)}
    for page in set(DOCS.rglob("*.md")) - listed - {contents}:
        yield f"docs/README.md does not list {page.relative_to(DOCS)}"


def compare_table(page: str, heading: str, in_code: set[str]) -> Iterator[str]:
    """Compares the code's names with those in the first column of the table under a heading."""
    after_heading = (DOCS / page).read_text().partition(f"\n## {heading}\n")[2]
    section = after_heading.partition("\n## ")[0]
    rows = section.partition("|---")[2]
    first_cells = re.findall(r"^\| (.*?) \|", rows, flags=re.MULTILINE)
    in_table = {name for cell in first_cells for name in re.findall(r"`(\w+)`", cell)}
    for name in in_code - in_table:
        yield f"docs/{page} lacks a row for {name} under {heading}"
    for name in in_table - in_code:
        yield f"docs/{page} has {name} under {heading}, and the code does not"


def stale_tables() -> Iterator[str]:
    schemas = json.loads((REPO / "pkgs/brood/openapi.json").read_text())["components"]["schemas"]
    yield from compare_table("reference/errors.md", "Error codes", set(schemas["ErrorCode"]["enum"]))
    yield from compare_table("reference/errors.md", "Why a sandbox ended", set(schemas["EndCause"]["enum"]))

    source = "".join(path.read_text() for path in (REPO / "pkgs/brood/crates/config/src").glob("*.rs"))
    fields = source.partition("pub struct Config {")[2].partition("\n}")[0]
    settings = set(re.findall(r"pub (\w+):", fields))
    yield from compare_table("reference/configuration.md", "Settings", settings)


if __name__ == "__main__":
    sys.exit("\n".join(sorted([*broken_links(), *unlisted_pages(), *stale_tables()])) or None)
