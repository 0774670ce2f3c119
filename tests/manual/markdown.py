"""The code blocks, links and anchors of a Markdown page."""

import re
import textwrap
from collections import Counter
from dataclasses import dataclass

FENCED = re.compile(r"^ *```(.*)\n((?:.*\n)*?) *```$", re.MULTILINE)


@dataclass
class Block:
    line: int  # of the opening fence, from 1
    language: str
    options: list[str]
    text: str

    @property
    def file(self):
        return next((word[5:] for word in self.options if word.startswith("file=")), None)


def blocks(page):
    text = page.read_text()
    for match in FENCED.finditer(text):
        language, *options = match[1].split() or [""]
        line = text.count("\n", 0, match.start()) + 1
        yield Block(line, language, options, textwrap.dedent(match[2]))


def prose(page):
    return FENCED.sub("", page.read_text())


def relative_links(page):
    links = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    return [link for link in links if not re.match(r"[a-z]+:", link)]


def anchors(page):
    """As GitHub derives them from the headings."""
    seen = Counter()
    for heading in re.findall(r"^#+ +(.*)$", prose(page), re.MULTILINE):
        heading = re.sub(r"\]\([^)]*\)", "", heading)
        seen[re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")] += 1
    return {f"{name}-{n}" if n else name for name, count in seen.items() for n in range(count)}
