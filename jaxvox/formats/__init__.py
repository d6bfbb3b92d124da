"""Input file readers, one module per format. `registry` maps file suffixes to them."""
