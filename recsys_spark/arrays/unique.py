from typing import Any

import numpy as np
from numpy.typing import NDArray


def find_unique_rows(matrix: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """Return the distinct rows of `matrix`, and the index of each input row among them.

    Rows are compared bytewise, so NaN equals NaN.

    >>> rows, indices = find_unique_rows(np.array([[0.0, np.nan], [-0.0, np.nan], [0.0, 2]]))
    >>> len(rows), bool(indices[0] == indices[1])
    (2, True)
    """
    matrix = np.ascontiguousarray(matrix + 0.0)
    as_bytes = matrix.view(f"V{matrix.itemsize * matrix.shape[1]}").ravel()
    _, first_indices, inverse_indices = np.unique(as_bytes, return_index=True, return_inverse=True)
    return matrix[first_indices], inverse_indices
