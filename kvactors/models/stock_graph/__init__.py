"""The OpenVINO lowering: a spec and a source become a stateful graph of stock operations."""
