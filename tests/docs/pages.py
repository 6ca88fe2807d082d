"""Documentation pages, and parsing of their code blocks."""

import re
import shlex

from testkit.programs import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
_CODE_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read_code_blocks(page):
    """Return (language, text) for each code block; the language of a shell block is empty."""
    return _CODE_BLOCK_PATTERN.findall(page.read_text(encoding="utf-8"))


def read_prose(page):
    return _CODE_BLOCK_PATTERN.sub("", page.read_text(encoding="utf-8"))


def parse_commands(text, program):
    """Return the arguments of each line of `text` that invokes `program`."""
    lines = (line.strip() for line in text.replace("\\\n", " ").splitlines())
    return [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith(f"{program} ")
    ]


def list_documented_commands(program):
    return [
        (page, arguments)
        for page in PAGES
        for language, text in read_code_blocks(page)
        for arguments in parse_commands(text, program)
        if not language
    ]
