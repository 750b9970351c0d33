"""What the plugin puts into vLLM: on Ascend, on the host, and on both."""
