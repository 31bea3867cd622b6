"""The trainer, which runs on each rank. A rank starts in `__main__`, and goes on in `rank` and `loop`."""
