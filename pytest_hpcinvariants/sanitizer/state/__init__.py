"""What is in flight on this rank, and what it knows of the others. Nothing here judges."""
