// Worlds, and joining one at a store.
#include <pybind11/conduit/pybind11_conduit_v1.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "base/build_id.hpp"
#include "control/secret.hpp"
#include "python/core/module.hpp"
#include "python/core/tensors.hpp"
#include "weightcast/store.hpp"

namespace weightcast::python {
namespace {

using Backend = c10::intrusive_ptr<c10d::Backend>;

constexpr auto kOtherPybind =
    "weightcast was built with a pybind11 or a compiler that does not match torch's. Build it "
    "again with the pybind11 that torch was built with, or name the store as \"host:port\" and "
    "leave out `backend`";

/// What stands behind one of torch's Python objects. The conduit works across versions of pybind11.
template <class T>
c10::intrusive_ptr<T> unwrap(py::handle object, const char* torch_class) {
  if (!py::isinstance(object,
                      py::module_::import("torch._C._distributed_c10d").attr(torch_class))) {
    refuse(object, std::string("a ") + torch_class + " of torch.distributed");
  }
  T* const pointer = pybind11_conduit_v1::get_type_pointer_ephemeral<T>(object.ptr());
  if (!pointer) {
    PyErr_Clear();
    throw UsageError(std::string("cannot take torch's ") + torch_class + ": " + kOtherPybind);
  }
  return c10::intrusive_ptr<T>::reclaim_copy(pointer);
}

/// A store that Python only hands back, so that torch's pybind11 need not know of it.
struct OwnStore {
  Store store;
};

}  // namespace

template <>
struct Converter<Store> {
  static Store read(py::handle object) {
    return py::isinstance<OwnStore>(object) ? object.cast<const OwnStore&>().store
                                            : unwrap<c10d::Store>(object, "Store");
  }
  static py::object write(const Store& store) {
    if (!py::detail::get_type_info(typeid(c10d::Store))) {
      throw UsageError(std::string("cannot give a Store to torch: ") + kOtherPybind);
    }
    return py::cast(store);
  }
};

template <>
struct Converter<Backend> {
  static Backend read(py::handle object) { return unwrap<c10d::Backend>(object, "Backend"); }
};

template <>
struct Converter<OwnStore> : Wrapped<OwnStore> {};

template <>
struct Converter<HostedStore> {
  static py::object write(const HostedStore& hosted) {
    return py::make_tuple(python::write(hosted.store), hosted.port);
  }
};

template <>
struct Converter<StoreOptions> {
  static StoreOptions read(py::handle fields) {
    const auto take = [&]<class T>(const char* name, T& member) {
      member = read_at<T>(fields[name], name);
    };
    StoreOptions options;
    take("name", options.name);
    take("address", options.address);
    take("elastic", options.elastic);
    take("backend", options.backend);
    take("backend_device", options.backend_device);
    take("join_timeout", options.join_timeout);
    take("secret", options.secret);
    take("on_wait", options.on_wait);
    options.on_wait = watching_signals(std::move(options.on_wait));
    return options;
  }
};

void bind_worlds(py::module_& module) {
  // Their destructors join threads, which may be waiting for the GIL.
  py::class_<World>(module, "World",
                    "The processes that take part in updates. See docs/library.md.",
                    py::dynamic_attr(), py::release_gil_before_calling_cpp_dtor())
      .def_property_readonly("rank", &World::rank)
      .def_property_readonly("size", &World::size);
  const py::class_<OwnStore> own(module, "OwnStore", py::release_gil_before_calling_cpp_dtor());

  module.attr("_BUILD_ID") = build_id();
  module.def(
      "derive_key",
      [](const std::string& purpose) {
        const control::Tag key = control::Secret("").sign(purpose, {});
        return py::bytes(reinterpret_cast<const char*>(key.data()), key.size());
      },
      "purpose"_a);
  module.def("host_store", bridge(&host_store), "address"_a = "127.0.0.1", "port"_a = 0);
  module.def("host_own_store", bridge([](const std::string& address, std::uint16_t port) {
               return OwnStore{host_store(address, port).store};
             }),
             "address"_a, "port"_a);
  module.def(
      "connect_own_store",
      bridge([](const std::string& address, std::uint16_t port, const StoreOptions& options) {
        return OwnStore{connect_store(address, port, options)};
      }),
      "address"_a, "port"_a, "options"_a);
  module.def(
      "join_trainer",
      bridge([](const Store& store, int rank, int size, int engines, const StoreOptions& options) {
        return join_trainer(store, TrainerSeat{rank, size, engines}, options);
      }),
      "store"_a, "rank"_a, "size"_a, "engines"_a, "options"_a);
  module.def(
      "join_engine",
      bridge([](const Store& store, int engine, int rank, int size, const StoreOptions& options) {
        return join_engine(store, EngineSeat{engine, rank, size}, options);
      }),
      "store"_a, "engine"_a, "rank"_a, "size"_a, "options"_a);
}

}  // namespace weightcast::python
