"""MLA: its prolog, and its attention for decode."""
