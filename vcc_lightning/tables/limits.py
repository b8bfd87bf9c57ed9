"""The sizes past which a table is refused, before memory runs out."""

from vcc_lightning.errors import InputError

MOST_BYTES = 2 * 10**9
MOST_CELLS = 10**8
# The solver holds about ten float64 copies of a lexicon.
MOST_LEXICON_CELLS = 5 * 10**7


def require_bytes_fit(source: object, size: int) -> None:
    if size > MOST_BYTES:
        raise InputError(f"{source} holds {size / 1e9:.1f} GB, and the limit for a table is {MOST_BYTES / 1e9:g} GB")


def require_cells_fit(source: object, cells: int, most: int) -> None:
    if cells > most:
        raise InputError(f"{source} has {cells:,} cells or more, and the limit is {most:,}")


def require_lexicon_fits(source: object, data: int, hypotheses: int) -> None:
    if data * hypotheses > MOST_LEXICON_CELLS:
        raise InputError(
            f"{source} has {data:,} data and {hypotheses:,} hypotheses: as a matrix that is {data * hypotheses:,} "
            f"cells, and the limit for a lexicon is {MOST_LEXICON_CELLS:,}"
        )
