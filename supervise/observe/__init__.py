"""What a running job shows from outside: ranks, output and processes."""
