"""Names that the kernels import and `compiler` fills in, for each box type and dtype."""

import numpy as np

from mixnms.formulas import axis_aligned, axis_aligned_2d

float_dtype = np.float32
shape = axis_aligned
gaussian = axis_aligned_2d
metric = axis_aligned_2d.compute_distance
"""The distance with which the candidates' leaders are selected."""

# The shape's own. Numba takes a global number as a literal, but not a module's attribute.
RAW_FIELDS, FIELDS, MOMENTS = axis_aligned.RAW_FIELDS, axis_aligned.FIELDS, axis_aligned.MOMENTS
