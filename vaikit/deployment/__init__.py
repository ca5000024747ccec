"""This package writes a deployment folder safely, and opens it on a host."""
