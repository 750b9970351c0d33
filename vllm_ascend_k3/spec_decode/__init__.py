"""Speculative decoding: keeps rejected draft tokens out of KDA's state."""
