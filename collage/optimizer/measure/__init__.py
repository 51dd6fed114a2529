"""Measuring candidates: what is run, and what it costs."""
