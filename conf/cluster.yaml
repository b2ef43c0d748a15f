# A starting point for nightly runs. spark-submit's own flags set the master and the driver.
#   spark-submit --master URL --driver-memory 4g jobs/run_all.py --conf conf/cluster.yaml
spark:
  # YARN and Kubernetes need the number of executors, here or as spark-submit's --num-executors.
  # spark.executor.instances: 8
  spark.executor.memory: 3g
  # LightGBM and the Python workers live outside the heap. This much is for each core.
  spark.executor.memoryOverhead: 4g
  # Wait for all executors, because training and shuffles are sized by their number.
  spark.scheduler.minRegisteredResourcesRatio: 1.0
