"""`optimize`, `load` and `Module`. Nothing is imported here, so that loading needs no compiler."""
