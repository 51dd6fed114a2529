"""The stages that turn a model into a module. `pipeline.py` runs them in order."""
