"""Cleaning a model before it is imported."""
