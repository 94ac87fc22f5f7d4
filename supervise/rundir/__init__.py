"""The run directory: its layout, its lock, and writing and reading what it holds."""
