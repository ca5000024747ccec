"""Stands in for vai_c_xir, with vaikit's code generator and the habits that AMD's files and logs show.

It cuts a graph into a subgraph for each output, and leaves to the CPU the operator type that $REFUSED_TYPE names.
"""

import argparse
import dataclasses
import os
from pathlib import Path

from tests.vitis.files import imported, without_calibration
from vaikit import codegen, xmodel
from vaikit.arch import resolve_target
from vaikit.ir.subgraphs import dpu_graph, subgraphs
from vaikit.xmodel.assemble import assemble


def cut_at_outputs(graph):
    for output in graph.outputs:
        needed, steps = {output}, []
        for step in reversed(graph.steps):
            if step.output in needed:
                steps.insert(0, step)
                needed.update(step.inputs)
        inputs = tuple(tensor for tensor in graph.inputs if tensor in needed)
        yield dataclasses.replace(
            graph, name=f"subgraph_{steps[0].name}", inputs=inputs, outputs=(output,), steps=steps
        )


def main():
    parser = argparse.ArgumentParser()
    for flag in "xaon":
        parser.add_argument(f"-{flag}", required=True)
    given = parser.parse_args()
    target = resolve_target(given.a)
    parts = [part for part in subgraphs(without_calibration(imported(given.x))) if part.device == "DPU"]
    graphs = [graph for part in parts for graph in cut_at_outputs(dpu_graph(part))]
    compiled, _ = assemble(given.n, [(graph, codegen.generate(graph, target)) for graph in graphs], target)
    for op in xmodel.read_xmodel(given.x).ops:
        if op.type == os.environ.get("REFUSED_TYPE"):
            name = f"{op.name}(Replaced)"
            compiled.ops.append(xmodel.Op(name, "pool-fix", xmodel.XirTensor(name, op.output.shape)))
            compiled.root.children.append(xmodel.XirSubgraph(name, [name]))
            print(f"[UNILOG][WARNING] xir::Op{{name = {name}, type = pool-fix}} has been assigned to CPU: [Too wide].")
    Path(given.o, f"{given.n}.xmodel").write_bytes(xmodel.write_xmodel(compiled))


if __name__ == "__main__":
    main()
