"""Occupancy grids: bit packing, pooling, boundary bands, transforms and solidifying. No I/O."""
