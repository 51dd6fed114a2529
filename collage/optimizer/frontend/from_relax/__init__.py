"""A Relax function as a `Model`, so that every backend, engines too, takes it like any other."""
