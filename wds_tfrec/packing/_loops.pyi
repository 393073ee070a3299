import numpy as np

def best_fit(lengths: np.ndarray, capacities: np.ndarray, rows: np.ndarray, /) -> None:
    """Writes to `rows` the row of each document, which it takes in the order given.

    `lengths` has a column for each key. A document goes to the row with the least room over all
    keys in which each key fits, the earliest of equals, or else to a new row. All are int64.
    """

def fill_rows(
    chunks: tuple[tuple[np.ndarray, ...], ...],
    owners: np.ndarray,
    numbers: np.ndarray,
    rows: np.ndarray,
    segments: np.ndarray,
    positions: np.ndarray,
    /,
) -> None:
    """Fills the last three. Row r is row `numbers[r]` of the chunk `owners[r]`.

    A chunk is `(values, starts, lengths, bounds, padding)`. Its row n has the pieces of `values`
    from `bounds[n]` to `bounds[n + 1]`, and `padding` is a row with nothing else. Segments are
    int32, and the other indices int64.
    """
