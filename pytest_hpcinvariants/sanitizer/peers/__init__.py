"""What ranks tell each other: messages to come, collectives to compare, and whom they wait for."""
