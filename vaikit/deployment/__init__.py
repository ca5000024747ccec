"""The deployment folder: writing it safely, opening it on a host, and verifying it."""
