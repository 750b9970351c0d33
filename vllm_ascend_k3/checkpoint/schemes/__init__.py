"""The ways of storing one matrix, a module each."""
