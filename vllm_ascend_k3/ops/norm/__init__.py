"""RMSNorm and the attention residual."""
