"""Settings files: YAML for one optimization, or for an experiment."""
