"""What the ranks tell each other."""
