"""Network architectures and model serialization."""
