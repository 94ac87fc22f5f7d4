"""What stack frames mean. No I/O."""
