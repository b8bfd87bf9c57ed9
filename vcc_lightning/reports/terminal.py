"""Prose for a terminal, which would break a long line in the middle of a word."""

import shutil
import sys
import textwrap


def wrapped(text: str, indent: int = 0) -> str:
    """Each line broken between words, with `indent` spaces after a break. A file or a pipe gets whole lines."""
    if not (sys.stdout and sys.stdout.isatty()):
        return text
    wrapper = textwrap.TextWrapper(
        shutil.get_terminal_size().columns,
        subsequent_indent=" " * indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return "\n".join(map(wrapper.fill, text.split("\n")))
