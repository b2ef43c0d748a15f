"""One module per command, which defines its flags and prints its summary.

Stages are imported lazily, so that `--help` and `recommend` do not wait for PySpark to load.
"""
