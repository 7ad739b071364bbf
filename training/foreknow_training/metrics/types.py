"""Type aliases for arrays of row indices, boolean masks or labels, and scores."""

import numpy as np
from numpy.typing import NDArray

IndexArray = NDArray[np.intp]
BoolArray = NDArray[np.bool_]
ScoreArray = NDArray[np.float64]
