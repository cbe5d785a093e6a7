"""Settings, presets, network geometry and memory sizing."""
