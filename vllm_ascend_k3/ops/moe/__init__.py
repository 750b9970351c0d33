"""The router, and what surrounds the experts."""
