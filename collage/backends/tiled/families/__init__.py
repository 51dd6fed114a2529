"""Each kind of kernel. A file that defines a `Family` is all that a new one needs."""
