"""K3's shapes for each operator."""
