"""The native module, in C++: checks, routes, streams, guards and jumps. And Python's side of it.

It is built with Collage, and is in no module's file, so the tables that it reads may change freely.
"""
