"""Mesh voxelization: quantization, topology, rasterization and hole filling. No file I/O."""
