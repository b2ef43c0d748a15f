# For development on one machine. Every setting is optional; docs/configuration.md lists them.
timezone: UTC

spark:
  spark.master: local[*]
  spark.driver.memory: 4g
