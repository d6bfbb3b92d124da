"""The implementations that jaxvox is timed against."""
