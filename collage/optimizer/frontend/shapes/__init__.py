"""Working out the sizes of a model's inputs and values."""
