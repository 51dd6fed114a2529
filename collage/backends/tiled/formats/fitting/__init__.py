"""Rounding a product's operands to integers, in NumPy: fitted to data, and as kernels do it."""
