"""`bench serve` and `bench profile`: a whole server under load."""
