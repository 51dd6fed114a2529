"""The rules that rewrite a model, one in each file, and the cleaning that applies them."""
