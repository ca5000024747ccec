from vart_binding import Runner  # noqa: F401
