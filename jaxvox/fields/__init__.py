"""Surface point sampling and signed distances. No file I/O."""
