"""`vaikit probe` writes a folder that tests and times a real board. docs/probe.md explains the method.

`folder` and `timing` run on the host. `on_board` is shipped in the folder and runs on Python 3.9. This file is shipped
with it, and so imports nothing.
"""
