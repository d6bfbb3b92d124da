"""Writers for the dataset layouts of other trainers, one module per layout."""
