"""Checks a spec, freezes it as a submission, and queues its job."""
