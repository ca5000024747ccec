"""Reports put together directly, for sizes and corners that would be slow to compile."""

import itertools

from vaikit.records import PlacedNode, PlacedSubgraph, Reason, Report, TargetInfo, TensorInfo

TARGET = TargetInfo("DPUCZDX8G_ISA1_B4096", "0x101000056010407", "ZCU104", 2, 300, 0.26)
REASON = Reason("Softmax", "The DPU has no exponential.", "This node is a Softmax.", "Make it the last layer.")


def tensor(index):
    return TensorInfo(f"t{index}", (1, 8, 8, 4), "float32")


def report_of(devices, sources=lambda index: [index - 1], macs=10**6):
    """Node i runs on `devices[i - 1]`, reads the tensors `sources(i)`, and writes tensor i. Tensor 0 is the input."""
    nodes = [
        PlacedNode(
            name=f"node{index}",
            op="Conv" if device == "DPU" else "Softmax",
            layers=(f"layer{index}",),
            macs=macs * (device == "DPU"),
            inputs=tuple(map(tensor, sources(index))),
            outputs=(tensor(index),),
            reasons=(REASON,) * (device == "CPU"),
        )
        for index, device in enumerate(devices, 1)
    ]
    runs = [tuple(run) for _, run in itertools.groupby(nodes, lambda node: node.op)]
    takes = [
        [each for each in dict.fromkeys(each for node in run for each in node.inputs) if each not in made]
        for run in runs
        for made in [{node.outputs[0] for node in run}]
    ]
    needed = {tensor(len(nodes)), *itertools.chain(*takes)}
    subgraphs = []
    for index, (run, inputs) in enumerate(zip(runs, takes, strict=True)):
        device = "CPU" if run[0].reasons else "DPU"
        outputs = tuple(node.outputs[0] for node in run if node.outputs[0] in needed)
        subgraphs.append(PlacedSubgraph(f"{device.lower()}_{index // 2}", device, run, tuple(inputs), outputs))
    return Report("net", TARGET, (tensor(0),), (tensor(len(nodes)),), tuple(subgraphs))
