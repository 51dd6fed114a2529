"""The measurements that the manual publishes."""
