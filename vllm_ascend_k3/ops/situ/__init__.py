"""SiTU, K3's activation."""
