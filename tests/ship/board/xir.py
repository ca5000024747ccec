from vart_binding import Graph  # noqa: F401
