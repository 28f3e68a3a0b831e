import numpy as np
from numpy.typing import NDArray

def log_bands(
    spectra: NDArray[np.float64],
    weights: NDArray[np.float64],
    spans: NDArray[np.int64],
    out: NDArray[np.float32],
    first: int,
) -> float:
    """Writes a column of `out` for each spectrum, from column `first`. Returns the largest value written."""
