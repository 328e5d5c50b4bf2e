// Makes the shards of a large model at each update, with no Python object for any of them.
#include <torch/csrc/autograd/python_variable.h>

#include <cstdint>
#include <memory>

#include "base/tensor.hpp"
#include "python/core/module.hpp"
#include "python/core/tensors.hpp"

namespace weightcast::python {
namespace {

/// A shard, and where it lies in one of the table's sources.
struct TableRow {
  std::string name;
  Shape shape;
  Shape offset;
  Shape extent;
  std::size_t source = 0;
  Shape source_offset;
  Shape source_dims;  // negative where the extent is 1
  std::optional<DType> cast;
};

/// It refers to no tensor, so the trainer may move or free its memory between updates.
class ShardTable {
 public:
  ShardTable(py::handle source_shapes, py::handle rows)
      : source_shapes_(read<std::vector<Shape>>(source_shapes)) {
    for (const py::handle item : iterate(rows)) {
      const auto fields = item.cast<py::tuple>();
      rows_.push_back({.name = read<std::string>(fields[0]),
                       .shape = read<Shape>(fields[1]),
                       .offset = read<Shape>(fields[2]),
                       .extent = read<Shape>(fields[3]),
                       .source = read<std::size_t>(fields[4]),
                       .source_offset = read<Shape>(fields[5]),
                       .source_dims = read<Shape>(fields[6]),
                       .cast = read<std::optional<DType>>(fields[7])});
    }
  }

  [[nodiscard]] py::object misfits(const py::list& sources) const {
    std::vector<std::size_t> numbers;
    for (std::size_t number = 0; number < source_shapes_.size(); ++number) {
      if (find(sources, number) == nullptr) {
        numbers.push_back(number);
      }
    }
    return write(numbers);
  }

  [[nodiscard]] std::vector<Shard> shards(const py::list& sources, const py::list& more) const {
    std::vector<Shard> shards;
    shards.reserve(rows_.size() + more.size());
    for (const TableRow& row : rows_) {
      const at::Tensor* const source = find(sources, row.source);
      if (source == nullptr) {
        throw UsageError(row.name + " has been resized or replaced while its shards were made");
      }
      const DType held = to_dtype(source->scalar_type());
      shards.push_back({.name = row.name,
                        .shape = row.shape,
                        .offset = row.offset,
                        .view = view_of(*source, row),
                        .dtype = row.cast && is_wide_float(held) ? *row.cast : held});
    }
    for (const py::handle shard : more) {
      shards.push_back(read<Shard>(shard));
    }
    return shards;
  }

 private:
  /// Null unless it is a dense tensor of the expected shape, whose values lie in its own storage.
  [[nodiscard]] const at::Tensor* find(const py::list& sources, std::size_t number) const {
    PyObject* const object = PyList_GetItem(sources.ptr(), static_cast<Py_ssize_t>(number));
    if (object == nullptr) {
      throw py::error_already_set();
    }
    if (!is_tensor(object)) {
      return nullptr;
    }
    const at::Tensor& tensor = THPVariable_Unpack(object);
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    if (impl.is_python_dispatch() || impl.is_meta() || impl.is_quantized() || impl.is_nested() ||
        impl.layout() != at::kStrided) {
      return nullptr;
    }
    const Shape& shape = source_shapes_.at(number);
    return impl.sizes().equals({shape.data(), shape.size()}) ? &tensor : nullptr;
  }

  /// Unlike `as_strided`, this needs no dispatch, and takes a storage that has been freed.
  static at::Tensor view_of(const at::Tensor& source, const TableRow& row) {
    const at::IntArrayRef steps = source.strides();
    std::int64_t start = source.storage_offset();
    for (std::size_t dim = 0; dim < steps.size(); ++dim) {
      start += row.source_offset[dim] * steps[dim];
    }
    Shape strides;
    for (const std::int64_t dim : row.source_dims) {
      strides.push_back(dim < 0 ? 1 : steps.at(dim));
    }
    auto view = source.unsafeGetTensorImpl()->shallow_copy_and_detach(
        c10::VariableVersion(0), /*allow_tensor_metadata_change=*/true);
    view->set_sizes_and_strides(at::IntArrayRef(row.extent.data(), row.extent.size()),
                                at::IntArrayRef(strides.data(), strides.size()), start);
    return at::Tensor(std::move(view));
  }

  std::vector<Shape> source_shapes_;
  std::vector<TableRow> rows_;
};

/// What a `get_shards` hook may return. The shards are made as it is read.
struct TableShards {
  std::shared_ptr<const ShardTable> table;
  py::list sources;
  py::list more;

  [[nodiscard]] std::vector<Shard> make() const { return table->shards(sources, more); }
};

}  // namespace

std::vector<Shard> Converter<std::vector<Shard>>::read(py::handle object) {
  if (py::isinstance<TableShards>(object)) {
    return object.cast<const TableShards&>().make();
  }
  std::vector<Shard> shards;
  for (const py::handle item : iterate(object)) {
    shards.push_back(python::read<Shard>(item));
  }
  return shards;
}

py::object Converter<std::vector<Shard>>::write(const std::vector<Shard>& value) {
  py::list list;
  for (const Shard& shard : value) {
    list.append(python::write(shard));
  }
  return list;
}

void bind_shard_table(py::module_& module) {
  py::class_<TableShards>(module, "TableShards").def("__iter__", [](const TableShards& self) {
    return py::iter(write(self.table->shards(self.sources, py::list())) + self.more);
  });
  py::class_<ShardTable, std::shared_ptr<ShardTable>>(module, "ShardTable")
      .def(py::init<py::handle, py::handle>(), "source_shapes"_a, "rows"_a)
      .def("misfits", &ShardTable::misfits, "sources"_a)
      .def(
          "shards",
          [](std::shared_ptr<ShardTable> self, py::list sources, py::list more) {
            return TableShards{std::move(self), std::move(sources), std::move(more)};
          },
          "sources"_a, "more"_a);
}

}  // namespace weightcast::python
