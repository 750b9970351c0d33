"""`bench ops`: one operator, modelled in the twin or measured on a device, beside its peers."""
