"""What nnU-Net's predictors run for our models: reading, validating and reorienting scans, and writing masks."""
