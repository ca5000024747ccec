"""Exports a PyTorch model to ONNX, imports that, and holds the result to PyTorch's own outputs."""

import ast
import contextlib
import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.utils import _pytree as pytree

from vaikit.errors import ModelError
from vaikit.frontends.agreement import COARSE_TOLERANCE, TOLERANCE, as_real, difference
from vaikit.frontends.explanations import explained, root_cause_of
from vaikit.frontends.onnx.reader import OnnxReader
from vaikit.frontends.options import ReadOptions
from vaikit.frontends.pytorch.examples import Inputs, Signature, as_array, candidates
from vaikit.ir.interface import interface_of, set_interface
from vaikit.ir.names import UniqueNames
from vaikit.records import Note
from vaikit.reference import FloatExecutor

# The exporter writes this opset itself. Any other goes through a version converter.
_OPSET = 18
_SCOPES = "pkg.torch.onnx.name_scopes"

Imported = tuple[ir.Model, list[Note]]
_explained = functools.partial(explained, cause=root_cause_of)


class _FlatModule(torch.nn.Module):
    """Presents a module as a function from a list of tensors to another, whatever containers it uses itself."""

    def __init__(self, module: Any, names: Sequence[str]) -> None:
        super().__init__()
        self.wrapped, self.input_names, self._signature = module, list(names), Signature(module)

    def forward(self, *tensors: Any) -> list[Any]:
        return list(self.named_outputs(tensors).values())

    def named_outputs(self, tensors: Sequence[Any]) -> dict[str, Any]:
        args, kwargs = self._signature.arguments(dict(zip(self.input_names, tensors, strict=True)))
        return _named_tensors(self.wrapped(*args, **kwargs))

    def run(self, inputs: Inputs) -> Inputs:
        """Calls the module in PyTorch, and refuses one that keeps a state, which the exporter would silently drop."""
        before = {name: buffer.clone() for name, buffer in self.wrapped.named_buffers()}
        outputs = self.named_outputs(_tensors(inputs))
        for name, buffer in list(self.wrapped.named_buffers()):
            old = before.get(name)
            if old is not None and old.shape == buffer.shape and not torch.allclose(old, buffer, 0, 0, equal_nan=True):
                buffer.copy_(old)
                raise _keeps_state(name)
        return {name: as_array(tensor) for name, tensor in outputs.items()}


def read_live(source: Any, options: ReadOptions) -> Imported:
    if isinstance(source, torch.export.ExportedProgram):
        return _read_program(source, options)
    if isinstance(source, torch.jit.ScriptModule):
        raise ModelError(
            "This is a TorchScript module, which torch.export does not take. Give the nn.Module that it was made "
            "from, or the file that torch.onnx.export(..., dynamo=False) writes."
        )
    with _for_inference(source) as module, torch.no_grad():
        flat, inputs, takes_any_batch = _working_inputs(module, options)
        output_names = list(flat.run(inputs))
        shapes = {name: array.shape for name, array in inputs.items()}
        options = dataclasses.replace(options, shapes={k: v for k, v in options.shapes.items() if k} | shapes)

        def read(example: Inputs, dynamic: Any) -> Imported:
            with _explained("torch.export cannot trace this module", "Its code must not branch on a tensor's values."):
                program = torch.export.export(flat, _tensors(example), dynamic_shapes=dynamic, strict=False)
            exported = _as_onnx(program, list(inputs), output_names, "wrapped")
            return _import(exported, options, inputs, flat.run)

        if takes_any_batch:
            # Only a graph for an unknown batch shows whether samples mix. PyTorch would fix a size of 1.
            batched = _batched(inputs)
            with contextlib.suppress(ModelError):
                axes = tuple({0: torch.export.Dim.AUTO} if name in batched else None for name in inputs)
                return read(_doubled(inputs), (axes,))
        model, notes = read(inputs, None)
    if takes_any_batch:
        set_interface(model, dataclasses.replace(interface_of(model), independent_samples=False))
        notes.append(Note("The module can be exported only for one batch size, so `run` takes only that one."))
    return model, notes


def read_file(path: Path, options: ReadOptions) -> Imported:
    # Given a path, PyTorch minds its suffix.
    with _explained(f"PyTorch cannot load {path}", "Save it again with torch.export.save."), path.open("rb") as file:
        program = torch.export.load(file)
    return _read_program(program, options)


def _read_program(program: Any, options: ReadOptions) -> Imported:
    if program.example_inputs is None:
        raise ModelError("This exported program holds no example inputs. Export and save it again, with them.")
    leaves, structure = pytree.tree_flatten(program.example_inputs)
    names = program.graph_signature.user_inputs
    examples = {name: leaf for name, leaf in zip(names, leaves, strict=True) if isinstance(leaf, torch.Tensor)}
    for name in program.run_decompositions({}).graph_signature.buffers_to_mutate.values():
        raise _keeps_state(name)

    def run(inputs: Inputs) -> Inputs:
        given = {name: torch.tensor(array).to(examples[name]) for name, array in inputs.items()}
        args, kwargs = pytree.tree_unflatten([given.get(*pair) for pair in zip(names, leaves, strict=True)], structure)
        with _explained("The exported program fails", "Check --shape."), torch.no_grad():
            outputs = _named_tensors(program.module()(*args, **kwargs))
        return {name: as_array(tensor) for name, tensor in outputs.items()}

    # Programs are often exported on zeros, which would hide a wrong weight.
    random = np.random.default_rng(0)
    inputs = {name: as_array(tensor) for name, tensor in examples.items()}
    inputs |= {name: random.random(x.shape, np.float32) for name, x in inputs.items() if x.dtype.kind == "f"}
    exported = _as_onnx(program, list(inputs), list(run(inputs)), "")
    return _import(exported, options, inputs, run)


@contextlib.contextmanager
def _for_inference(module: Any) -> Iterator[Any]:
    """Gives the module in evaluation mode, in float32 and on the CPU, and leaves the user's as it was."""
    module = module.module if isinstance(module, torch.nn.DataParallel) else getattr(module, "_orig_mod", module)
    tensors = itertools.chain(module.parameters(), module.buffers())
    if any(not x.is_cpu or (x.is_floating_point() and x.dtype != torch.float32) for x in tensors):
        with _explained("The module cannot be copied to the CPU", "Call .float().cpu() on it first."):
            module = copy.deepcopy(module).cpu().float()
    modes = {part: part.training for part in module.modules()}
    try:
        yield module.eval()
    finally:
        for part, training in modes.items():
            part.training = training


def _working_inputs(module: Any, options: ReadOptions) -> tuple[_FlatModule, Inputs, bool]:
    """Finds inputs that the module takes, and says whether it also takes twice their batch."""
    tried, failures = list(candidates(Signature(module), options)), []
    for takes_any_batch, inputs in itertools.product((True, False), tried):
        flat = _FlatModule(module, list(inputs))
        try:
            flat.run(_doubled(inputs) if takes_any_batch else inputs)
            flat.run(inputs)
        except ModelError:
            raise
        except Exception as error:
            failures.append(error)
        else:
            return flat, inputs, takes_any_batch
    given = ", ".join(f"{name} {array.dtype}{list(array.shape)}" for name, array in tried[0].items())
    raise ModelError(
        f"The module fails on {given}: {root_cause_of(failures[len(tried)])}. Give each input's shape with its "
        "batch, as in shape=(1, 3, 224, 224), or give batches that the module takes as `calib`."
    )


def _batched(inputs: Inputs) -> list[str]:
    size = next((len(array) for array in inputs.values() if array.ndim), None)
    return [name for name, array in inputs.items() if array.shape[:1] == (size,)]


def _doubled(inputs: Inputs) -> Inputs:
    return inputs | {name: np.concatenate([inputs[name]] * 2) for name in _batched(inputs)}


def _tensors(inputs: Inputs) -> tuple[Any, ...]:
    return tuple(map(torch.tensor, inputs.values()))


def _named_tensors(result: Any, path: str = "") -> dict[str, Any]:
    """Names a result's tensors after their keys, fields or places. Anything else, such as a cache, is left out."""
    if isinstance(result, torch.Tensor):
        return {path or "output": result}
    if dataclasses.is_dataclass(result) and not isinstance(result, Mapping):
        result = vars(result)
    elif hasattr(result, "_asdict"):
        result = result._asdict()
    if isinstance(result, Mapping):
        parts = {f"{path}.{key}" if path else str(key): part for key, part in result.items()}
    else:
        items = result if isinstance(result, list | tuple) else ()
        parts = {f"{path or 'output'}_{index}": part for index, part in enumerate(items)}
    return {name: tensor for key, part in parts.items() for name, tensor in _named_tensors(part, key).items()}


def _as_onnx(program: Any, input_names: list[str], output_names: list[str], root: str) -> ir.Model:
    """`root` is the path of the user's module inside the program."""
    if not output_names:
        raise ModelError("The module returns no tensor. Return tensors, alone or in a tuple, a list or a dict.")
    output_names = list(map(UniqueNames(input_names).claim, output_names))
    with _explained("PyTorch cannot write this model as ONNX", "Write that step with other operators."):
        # The exporter's optimizer takes quadratic time, and would fold each batch norm's name away.
        model = torch.onnx.export(
            program,
            input_names=input_names,
            output_names=output_names,
            opset_version=_OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        ).model
    _separate_ports(model.graph, input_names, output_names)
    _name_after_modules(model, root)
    return model


def _separate_ports(graph: ir.Graph, input_names: Sequence[str], output_names: Sequence[str]) -> None:
    """An output that is also an input, or another output, has only the last of those names, so it is copied."""
    for name, value in zip(input_names, graph.inputs, strict=False):
        value.name = name
    for index, (name, value) in enumerate(zip(output_names, graph.outputs, strict=False)):
        if value.is_graph_input() or value in graph.outputs[index + 1 :]:
            graph.append(ir.node("Identity", [value], outputs=[ir.Value(name=name, type=value.type)], name=name))
            graph.outputs[index] = graph[-1].outputs[0]


def _name_after_modules(model: ir.Model, root: str) -> None:
    """A node of an innermost module is named by that module's path, and any other by the path and its operator."""
    scopes = {}
    for node in model.graph.all_nodes():
        *modules, operator = ast.literal_eval(node.metadata_props.pop(_SCOPES, "[]")) or [node.name]
        scopes[node] = [path.removeprefix(root).removeprefix(".") for path in modules] or [""], operator
    parents = {"", *(path for paths, _ in scopes.values() for path in paths[:-1] if path != paths[-1])}
    for node, (paths, operator) in scopes.items():
        node.name = f"{paths[-1]}/{operator}".removeprefix("/") if paths[-1] in parents else paths[-1]


def _import(exported: ir.Model, options: ReadOptions, examples: Inputs, run: Callable[[Inputs], Inputs]) -> Imported:
    """The whole model is checked, even where --inputs or --outputs then cut it."""
    # In ONNX, a complex tensor has a last axis of 2 for its parts.
    pairs = {name for name, example in examples.items() if example.dtype.kind == "c"}
    only = next(iter(examples), "")  # A shape with no name is meant for this input.
    given = {name: (*shape, 2) if (name or only) in pairs else shape for name, shape in options.shapes.items()}
    shapes = {name: shape for name, shape in given.items() if name in examples or name not in options.inputs}
    model, notes = OnnxReader(exported, Path("model"), ReadOptions(shapes)).read()
    feeds = {}
    for port in interface_of(model).inputs:
        example = examples[port.name]
        sizes = [size or tried for size, tried in zip(port.shape or (), example.shape, strict=False)]
        feeds[port.name] = np.resize(example, sizes)
    expected, tolerance = run(feeds), _tolerance(exported)
    found = FloatExecutor(model).run({name: as_real(array) for name, array in feeds.items()})
    for port, array in zip(interface_of(model).outputs, expected.values(), strict=False):
        if text := difference(as_real(array), found[port.name], tolerance):
            raise ModelError(
                f"The exported model does not agree with PyTorch: its output {port.name!r} {text}. Check that the "
                "module draws no random numbers, as dropout does unless the module was exported after .eval()."
            )
        if array.dtype.kind == "c":
            pairs.add(port.name)
    if options.inputs or options.outputs or options.bindings or pairs:
        return OnnxReader(exported, Path("model"), dataclasses.replace(options, shapes=given)).read(pairs)
    return model, notes


def _tolerance(exported: ir.Model) -> float:
    """vaikit computes in float32 where the model rounds to half precision."""
    types = {value.dtype for node in exported.graph.all_nodes() for value in (*node.inputs, *node.outputs) if value}
    return COARSE_TOLERANCE if types & {ir.DataType.FLOAT16, ir.DataType.BFLOAT16} else TOLERANCE


def _keeps_state(buffer: str) -> ModelError:
    return ModelError(
        f"The model changes its buffer {buffer!r} when it is called. Export it after .eval(); if that is a state of "
        "its own, make `forward` take it and return it."
    )
