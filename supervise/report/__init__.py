"""Reads a run directory or logs, and renders them for people. Writes nothing into a run."""
