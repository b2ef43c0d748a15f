"""The Spark session, its jars, and Arrow kernels on the partitions of DataFrames."""
