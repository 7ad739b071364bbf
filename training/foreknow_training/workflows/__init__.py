"""End-to-end runs: train, evaluate, calibrate, import and export probes."""
