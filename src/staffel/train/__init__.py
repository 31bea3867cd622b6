"""The trainer, which runs on each rank. It starts in `__main__`, and goes on in `rank` and `loop`."""
