"""The blocks of code in the README and the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page):
    """Each block's language and text, in order."""
    return re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def example(page, language, containing=""):
    (block,) = (text for own, text in blocks(page) if own == language and containing in text)
    return block
