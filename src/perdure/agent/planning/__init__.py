"""What an operation does next. Nothing here does I/O, reads a clock or runs users' code."""
