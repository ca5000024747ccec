"""Decides what is computed when, and where it lies in the image banks. No instruction is made here."""
