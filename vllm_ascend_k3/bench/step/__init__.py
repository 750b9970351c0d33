"""One rank's kernel time for a whole step, from recorded launches. Loads neither torch nor vLLM."""
