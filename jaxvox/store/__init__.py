"""The on-disk dataset format: its settings, manifest and records, with readers and a writer."""
