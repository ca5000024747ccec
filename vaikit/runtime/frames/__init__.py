"""This package takes a camera's frames to a task's results: classes, boxes or masks."""
