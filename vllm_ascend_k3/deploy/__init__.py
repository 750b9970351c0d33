"""Starts servers, a store and a router on this machine, for the demo, rehearsals and tests."""
