"""What a user runs to check an installation or a server."""
