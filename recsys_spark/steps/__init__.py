"""Steps shared by the stages and the Python API. They may read and publish a run's artifacts."""
