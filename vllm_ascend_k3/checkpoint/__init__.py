"""Checkpoints: their formats, and reading, checking and writing their folders. None of it needs vLLM."""
