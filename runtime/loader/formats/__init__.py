"""Weight formats. A checkpoint may mix several, so `choice.py` finds one for each matrix.

A reader only describes its tensors, as a `Format`. `loader/matrices.py` slices them and packs them for the kernels.
"""
