"""Turns tiles into tasks for the four engines, orders them by start time, and derives their tokens."""
