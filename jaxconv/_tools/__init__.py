"""explain, autotune, and the commands check and bench."""
