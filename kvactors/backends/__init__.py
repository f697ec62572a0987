"""All that calls OpenVINO to run a model."""
