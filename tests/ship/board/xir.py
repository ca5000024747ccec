"""A stand-in for the part of the board's `xir` module that a runner uses. vaikit's own reader opens the file."""

import weakref

from link import ask


class Tensor:
    def __init__(self, name, dims, position):
        self.name, self.dims, self._position = name, list(dims), position

    def get_attr(self, name):
        return {"fix_point": self._position}[name]


class Subgraph:
    def __init__(self, graph, description):
        self._graph = weakref.ref(graph)
        self.description = description

    @property
    def path(self):
        graph = self._graph()
        assert graph is not None, "the graph was freed while a subgraph was in use, which crashes the real runtime"
        return graph.path

    def get_name(self):
        return self.description["name"]

    def has_attr(self, name):
        return name in self.description["attributes"]

    def get_attr(self, name):
        return self.description["attributes"][name]

    def toposort_child_subgraph(self):
        return [Subgraph(self._graph(), child) for child in ask("describe", self.path)]


class Graph:
    def __init__(self, path):
        self.path = path

    @staticmethod
    def deserialize(path):
        assert isinstance(path, str), "the binding takes no Path"
        return Graph(path)

    def get_root_subgraph(self):
        return Subgraph(self, {"name": "root", "attributes": {}})
