"""The number formats that a product can be computed in. `table.py` has a record for each."""
