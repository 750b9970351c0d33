"""`compare`: whether two servers agree token by token."""
