"""Finds the loops and conditionals in a graph of Enter, Merge, Switch and Exit nodes.

Each node is given its guards: the loop frames it runs in, and the branches that must be taken for it to run. A body
is then the nodes that its results need and that carry its guard.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from vaikit.frontends.tensorflow.nodes import CHOICE, LOOP, PARAMETERS, Body, Endpoint, TfNode, damaged
from vaikit.ir.limits import check_nesting
from vaikit.ir.traversal import in_order

# A frame's name, or a predicate with the branch taken.
Guard = bytes | tuple[Endpoint, int]

SWITCHES = {"Switch", "RefSwitch", "_SwitchN"}
EXITS = {"Exit", "RefExit"}
_ENTERS = {"Enter", "RefEnter"}
_MERGES = {"Merge", "RefMerge"}
_BACK_EDGES = {"NextIteration", "RefNextIteration"}
OPERATORS = SWITCHES | EXITS | _ENTERS | _MERGES | _BACK_EDGES | {"LoopCond", "ControlTrigger"}


def _forward_sources(node: TfNode) -> list[TfNode]:
    return [source for source in node.sources if not (node.op in _MERGES and source.op in _BACK_EDGES)]


def _is_loop_merge(node: TfNode) -> bool:
    return node.op in _MERGES and any(ref.node.op in _BACK_EDGES for ref in node.inputs)


def _predicate(switch: TfNode) -> Endpoint:
    ref = switch.inputs[1]
    while ref.node.op == "Identity":
        ref = ref.node.inputs[0]
    return ref


def _is_loop_switch(node: TfNode) -> bool:
    return node.op in SWITCHES and _predicate(node).node.op == "LoopCond"


class ControlFlow:
    def __init__(self, nodes: Iterable[TfNode]) -> None:
        self.guards: dict[TfNode, frozenset[Guard]] = {}
        self.mixes_frames = False
        """A node reads values of different loop frames, with no Enter or Exit between. TensorFlow forbids that."""
        self._frame: dict[TfNode, tuple[bytes, ...]] = {}
        self._loop_merges: dict[bytes, list[TfNode]] = defaultdict(list)
        self._tests: dict[bytes, TfNode] = {}
        self._exits: dict[bytes, list[TfNode]] = defaultdict(list)
        # Merges that choose by one predicate, after as many other choices, cannot depend on each other.
        self._choices_before: dict[TfNode, int] = {}
        self._choice_key: dict[TfNode, tuple] = {}
        self._choices: dict[tuple, list[TfNode]] = defaultdict(list)
        self._needs: dict[TfNode, list[TfNode]] = {}
        for node in in_order(nodes, _forward_sources):
            self._survey(node)

    def _guards_of(self, ref: Endpoint) -> frozenset[Guard]:
        guards = self.guards[ref.node]
        if ref.node.op in SWITCHES and not _is_loop_switch(ref.node):
            return guards | {(_predicate(ref.node), ref.output)}
        return guards

    def _survey(self, node: TfNode) -> None:
        """Finds the node's guards and frames from those of its sources, and files it under its loop or choice."""
        sources = _forward_sources(node)
        arriving = [self._guards_of(ref) for ref in node.inputs if ref.node in sources]
        guards = frozenset().union(*arriving, *(self.guards[control] for control in node.controls))
        frames = max((self._frame[source] for source in sources), key=len, default=())
        self.mixes_frames |= any(self._frame[source] != frames for source in sources)
        choices = max((self._choices_before[source] for source in sources), default=0)
        if node.op in _ENTERS:
            frames += (node.attribute("frame_name").s,)
            guards |= {frames[-1]}
        elif node.op in EXITS:
            self._exits[frames[-1]].append(node)
            guards, frames = guards - {frames[-1]}, frames[:-1]
        elif node.op == "LoopCond":
            self._tests[frames[-1]] = node
        elif _is_loop_merge(node):
            self._loop_merges[frames[-1]].append(node)
        elif node.op in _MERGES and len(node.inputs) > 1:
            branches = self._branches(node)
            guards -= set(branches)
            self._choice_key[node] = (branches[0][0], guards, choices)
            self._choices[self._choice_key[node]].append(node)
            choices += 1
        check_nesting(len(guards))
        self.guards[node], self._frame[node], self._choices_before[node] = guards, frames, choices

    def _branches(self, merge: TfNode) -> list[tuple[Endpoint, int]]:
        """Returns for each input of a Merge the branch that brings it."""
        taken = [dict(guard for guard in self._guards_of(ref) if isinstance(guard, tuple)) for ref in merge.inputs]
        for predicate in taken[0]:
            branches = [choices.get(predicate, -1) for choices in taken]
            if sorted(branches) == list(range(len(taken))):
                return [(predicate, branch) for branch in branches]
        raise damaged(f"the Merge {merge.name!r} does not join the branches of one conditional")

    def region(
        self, results: Sequence[Endpoint], controls: Sequence[TfNode], guard: Guard | None = None
    ) -> tuple[Body, list[TfNode]]:
        """Returns what the results and controls need: a body of the nodes under the guard, and the nodes outside it.

        Each loop or conditional in the body is one node.
        """
        outside: dict[TfNode, None] = {}

        def inside(nodes: Iterable[TfNode]) -> list[TfNode]:
            needed = [node for node in nodes if node.op != PARAMETERS]
            outside.update((node, None) for node in needed if guard is not None and guard not in self.guards[node])
            return [node for node in needed if node not in outside]

        roots = inside([*(ref.node for ref in results), *controls])
        order = in_order(roots, lambda node: inside(self._sources(node)))
        return Body(order, list(results)), list(outside)

    def _sources(self, node: TfNode) -> list[TfNode]:
        """On the first visit, a node of the old control flow becomes an Identity of what it stands for."""
        if node not in self._needs:
            if node.op in EXITS:
                self._recover_loop(self._frame[node.inputs[0].node][-1])
            elif node in self._choice_key:
                self._recover_choice(self._choice_key[node])
            self._needs[node] = node.sources
        return self._needs[node]

    def _stand_for(self, node: TfNode, ref: Endpoint) -> None:
        node.op, node.inputs = "Identity", [ref]

    def _add(self, node: TfNode, like: TfNode, needs: list[TfNode]) -> None:
        self.guards[node] = self.guards[like]
        self._needs[node] = [*(ref.node for ref in node.inputs), *needs]

    def _recover_loop(self, frame: bytes) -> None:
        """Makes one node of a frame. Each Merge is a loop variable, and each Exit gives the last value of one."""
        merges, exits, test = self._loop_merges[frame], self._exits[frame], self._tests[frame]
        loop = TfNode(test.name.rpartition("/")[0] or "while", LOOP)
        loop.parameters = TfNode(loop.name, PARAMETERS)
        steps, before = [], []
        for index, merge in enumerate(merges):
            first, step = sorted(merge.inputs, key=lambda ref: ref.node.op in _BACK_EDGES)
            loop.inputs.append(first.node.inputs[0])
            before += first.node.controls
            steps.append(step)
            self._stand_for(merge, Endpoint(loop.parameters, index))
        for exit_node in exits:
            variable = exit_node.inputs[0].node
            while variable not in merges:
                variable = variable.inputs[0].node
            self._stand_for(exit_node, Endpoint(loop, merges.index(variable)))
            exit_node.controls = []
        for results in ([Endpoint(test, 0)], steps):
            body, outside = self.region(results, (), frame)
            loop.bodies.append(body)
            before += outside
        self._add(loop, exits[0], before)

    def _recover_choice(self, key: tuple) -> None:
        """Makes one node of the Merges that choose together. Each is an output, with one input from each branch."""
        merges, predicate = self._choices[key], key[0]
        choice = TfNode(merges[0].name.rpartition("/")[0] or "cond", CHOICE, inputs=[predicate])
        by_branch = [
            {branch: ref for (_, branch), ref in zip(self._branches(merge), merge.inputs, strict=True)}
            for merge in merges
        ]
        before = []
        for branch in range(len(merges[0].inputs)):
            body, outside = self.region([refs[branch] for refs in by_branch], (), (predicate, branch))
            choice.bodies.append(body)
            before += outside
        for index, merge in enumerate(merges):
            self._stand_for(merge, Endpoint(choice, index))
            del self._choice_key[merge]
        self._add(choice, merges[0], before)
