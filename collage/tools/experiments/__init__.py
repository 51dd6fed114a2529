"""Ablations: a matrix of models and settings, built, raced, tabulated and plotted."""
