"""The routed experts in W4A8."""
