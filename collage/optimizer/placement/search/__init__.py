"""Choosing among measured candidates. Plain data in and out, with no TVM."""
