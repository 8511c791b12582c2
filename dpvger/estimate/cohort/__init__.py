"""At the server, for the encoder `curves`: from noisy moments to each label's likely rows.

All of it is post-processing, in NumPy and float64. docs/explanation/curves.md gives the method.
"""
