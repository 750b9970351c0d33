"""The copy of KDA's states between cache blocks."""
