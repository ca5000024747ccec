// Debian packages VART without its Python modules. This module has the calls of `xir` and `vart` that vaikit and its
// manual use. Like AMD's, it keeps no graph alive for its subgraphs, and takes arrays by position as they lie.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <vart/runner.hpp>
#include <xir/graph/graph.hpp>

namespace py = pybind11;

namespace {

struct ArrayBuffer : vart::TensorBuffer {
  ArrayBuffer(const xir::Tensor* tensor, py::buffer_info array) : TensorBuffer(tensor), array(std::move(array)) {}
  std::pair<uint64_t, size_t> data(const std::vector<int> index) override {
    size_t offset = 0;
    for (size_t axis = 0; axis < index.size(); ++axis) offset = offset * tensor_->get_shape()[axis] + index[axis];
    return {reinterpret_cast<uint64_t>(array.ptr) + offset, tensor_->get_element_num() - offset};
  }
  py::buffer_info array;
};

// Where AMD's binding would silently take the wrong bytes, this one raises.
std::vector<vart::TensorBuffer*> wrap(const std::vector<py::buffer>& arrays, std::vector<const xir::Tensor*> tensors,
                                      std::vector<std::unique_ptr<ArrayBuffer>>& owner) {
  std::vector<vart::TensorBuffer*> buffers;
  for (size_t index = 0; index < tensors.size(); ++index) {
    auto array = arrays.at(index).request(/*writable=*/true);
    if (array.format != "b" || array.size != tensors[index]->get_element_num() ||
        !PyBuffer_IsContiguous(array.view(), 'C'))
      throw py::value_error("a buffer must be dense int8 of its tensor's size");
    buffers.push_back(owner.emplace_back(std::make_unique<ArrayBuffer>(tensors[index], std::move(array))).get());
  }
  return buffers;
}

template <typename... Types>
py::object to_python(const xir::any& value) {
  if (value.type() == typeid(std::vector<char>)) {
    const auto& bytes = xir::stdx::any_cast<const std::vector<char>&>(value);
    return py::bytes(bytes.data(), bytes.size());
  }
  py::object result;
  ((value.type() == typeid(Types) && (result = py::cast(xir::stdx::any_cast<const Types&>(value)))) || ...);
  return result;
}

template <typename Element>
py::object get_attr(const Element& element, const std::string& name) {
  using std::map, std::string;
  return to_python<int, uint64_t, string, map<string, int>, map<string, string>>(element.get_attr(name));
}

}  // namespace

PYBIND11_MODULE(vart_binding, module) {
  using vart::Runner, xir::Graph, xir::Subgraph, xir::Tensor;
  constexpr auto reference = py::return_value_policy::reference;
  py::class_<Tensor>(module, "Tensor")
      .def_property_readonly("name", &Tensor::get_name)
      .def_property_readonly("dims", &Tensor::get_shape)
      .def("get_attr", &get_attr<Tensor>);
  py::class_<Subgraph>(module, "Subgraph")
      .def("get_name", &Subgraph::get_name)
      .def("has_attr", [](const Subgraph& self, const std::string& name) { return self.has_attr(name); })
      .def("get_attr", &get_attr<Subgraph>)
      .def("toposort_child_subgraph", [](Subgraph& self) { return self.children_topological_sort(); }, reference);
  py::class_<Graph>(module, "Graph")
      .def_static("deserialize", [](const std::string& path) { return Graph::deserialize(path); })
      .def("get_attr", &get_attr<Graph>)
      .def("get_root_subgraph", [](Graph& self) { return self.get_root_subgraph(); }, reference);
  py::class_<Runner>(module, "Runner")
      .def_static("create_runner", py::overload_cast<const Subgraph*, const std::string&>(&Runner::create_runner))
      .def("get_input_tensors", &Runner::get_input_tensors, reference)
      .def("get_output_tensors", &Runner::get_output_tensors, reference)
      .def("execute_async",
           [](Runner& self, const std::vector<py::buffer>& inputs, const std::vector<py::buffer>& outputs) {
             std::vector<std::unique_ptr<ArrayBuffer>> owner;
             auto sources = wrap(inputs, self.get_input_tensors(), owner);
             auto results = wrap(outputs, self.get_output_tensors(), owner);
             py::gil_scoped_release unlocked;
             return self.execute_async(sources, results);
           })
      .def("wait", [](Runner& self, std::pair<uint32_t, int> job) { return self.wait(job.first, -1); });
}
