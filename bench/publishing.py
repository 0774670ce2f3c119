"""Writing tables into docs/performance.md."""

from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"


def table(rows: list[list[str]]) -> str:
    head, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([head, "|---" * len(rows[0]) + "|", *body])


def publish(name: str, text: str, short: bool) -> None:
    """Puts `text` between the manual's marks for `name`."""
    print(f"{text}\n", flush=True)
    page = DOCS / "performance.md"
    before, rest = page.read_text().split(start := f"<!-- {name} -->")
    _, after = rest.split(end := "<!-- end -->", 1)
    if not short:
        page.write_text(f"{before}{start}\n{text}\n{end}{after}")
