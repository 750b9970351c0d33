"""Runs a user's script, and checks and times its launches in the twin. See docs/source/twin-run.md."""
