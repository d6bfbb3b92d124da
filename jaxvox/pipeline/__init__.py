"""The pipeline from source files to a store or an export."""
