"""Reading a dataset for training: shapes one at a time, and batches."""
