"""Training and calibration of models from samples."""
