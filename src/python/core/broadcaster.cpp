// The Broadcaster, its roles and its gate. _broadcaster.py keeps calls and `close` apart.
#include "weightcast/broadcaster.hpp"

#include "base/fork_safe.hpp"
#include "base/text.hpp"
#include "python/core/module.hpp"
#include "python/core/tensors.hpp"

namespace weightcast::python {
namespace {

/// One reading of a Stream. Dropping it closes the iterator, so that a generator's `finally` runs
/// then and not when a traceback lets go of it.
class Reading {
 public:
  explicit Reading(py::handle iterable) : iterator_(hold(iterate(iterable).ptr())) {}
  Reading(const Reading&) = delete;
  Reading& operator=(const Reading&) = delete;

  ~Reading() {
    try {
      with_gil([&] { close(); });
    } catch (const std::exception&) {
      // An interrupt, which the call in progress has noted and will raise.
    }
  }

  [[nodiscard]] std::optional<Stream::Item> next() const {
    std::optional<Stream::Item> item;
    with_gil([&] {
      if (const auto object = py::reinterpret_steal<py::object>(PyIter_Next(iterator_.get()))) {
        item = read<Stream::Item>(object);
      } else if (PyErr_Occurred()) {
        throw py::error_already_set();
      }
    });
    return item;
  }

 private:
  void close() const {
    try {
      if (const py::handle iterator = iterator_.get(); py::hasattr(iterator, "close")) {
        iterator.attr("close")();
      }
    } catch (py::error_already_set& error) {
      if (!error.matches(PyExc_Exception)) {
        throw;
      }
      error.discard_as_unraisable("closing a weightcast.Stream");
    }
  }

  Held iterator_;
};

}  // namespace

template <>
struct Converter<Stream::Reader> {
  static Stream::Reader read(py::handle iterable) {
    return [reading = std::make_shared<Reading>(iterable)] { return reading->next(); };
  }
};

template <>
struct Converter<Stream> : Mirrored<Stream> {
  static constexpr auto kClass = "Stream";
  static constexpr std::tuple kFields{Field{"open", &Stream::open},
                                      Field{"manifest", &Stream::manifest},
                                      Field{"dtype_of", &Stream::dtype_of}};
};

template <>
struct Converter<Server> : Mirrored<Server> {
  static constexpr auto kClass = "Server";
  static constexpr std::tuple kFields{Field{"name", &Server::name},
                                      Field{"engine", &Server::engine},
                                      Field{"receive", &Server::receive},
                                      Field{"inspect", &Server::inspect},
                                      Field{"pause", &Server::pause},
                                      Field{"finish", &Server::finish},
                                      Field{"set_version", &Server::set_version},
                                      Field{"resume", &Server::resume},
                                      Field{"abandon", &Server::abandon},
                                      Field{"check_whole", &Server::check_whole},
                                      Field{"wake", &Server::wake},
                                      Field{"retire", &Server::retire},
                                      Field{"pause_timeout", &Server::pause_timeout}};
};

template <>
struct Converter<Trainer> : Mirrored<Trainer> {
  static constexpr auto kClass = "Trainer";
  static constexpr std::tuple kFields{Field{"shards", &Trainer::shards},
                                      Field{"get_shards", &Trainer::get_shards},
                                      Field{"stream", &Trainer::stream},
                                      Field{"ignore", &Trainer::ignore},
                                      Field{"source_ready", &Trainer::source_ready},
                                      Field{"non_finite", &Trainer::non_finite},
                                      Field{"config", &Trainer::config},
                                      Field{"servers", &Trainer::servers},
                                      Field{"untrained", &Trainer::untrained},
                                      Field{"gather", &Trainer::gather}};
};

template <>
struct Converter<Memory> : Mirrored<Memory> {
  static constexpr auto kClass = "Memory";
  static constexpr std::tuple kFields{Field{"kv_cache", &Memory::kv_cache},
                                      Field{"buffers", &Memory::buffers},
                                      Field{"unmap", &Memory::unmap}, Field{"map", &Memory::map}};
};

template <>
struct Converter<Rollout> : Mirrored<Rollout> {
  static constexpr auto kClass = "Rollout";
  static constexpr std::tuple kFields{Field{"parameters", &Rollout::parameters},
                                      Field{"get_parameters", &Rollout::get_parameters},
                                      Field{"engine", &Rollout::engine},
                                      Field{"frozen", &Rollout::frozen},
                                      Field{"initial_version", &Rollout::initial_version},
                                      Field{"target_ready", &Rollout::target_ready},
                                      Field{"pause", &Rollout::pause},
                                      Field{"invalidate_caches", &Rollout::invalidate_caches},
                                      Field{"resume", &Rollout::resume},
                                      Field{"memory", &Rollout::memory},
                                      Field{"check_config", &Rollout::check_config},
                                      Field{"finish", &Rollout::finish},
                                      Field{"stages_on_host", &Rollout::stages_on_host},
                                      Field{"installs_on_request", &Rollout::installs_on_request}};
};

template <>
struct Converter<Mode> : Named<Mode> {
  static constexpr std::array kNames{"in_place", "staged"};
};

template <>
struct Converter<Schedule> : Named<Schedule> {
  static constexpr std::array kNames{"relay", "broadcast"};
};

template <>
struct Converter<Transport> : Named<Transport> {
  static constexpr std::array kNames{"auto", "mpi", "nccl", "ucx", "torch"};
  static py::object write(Transport value) { return py::str(kNames.at(static_cast<int>(value))); }
};

template <>
struct Converter<Options> : Mirrored<Options> {
  static constexpr auto kClass = "Options";
  static constexpr std::tuple kFields{Field{"mode", &Options::mode},
                                      Field{"schedule", &Options::schedule},
                                      Field{"transport", &Options::transport},
                                      Field{"share_rings", &Options::share_rings},
                                      Field{"checksums", &Options::checksums},
                                      Field{"delta", &Options::delta},
                                      Field{"delta_base_on_gpu", &Options::delta_base_on_gpu},
                                      Field{"bucket_bytes", &Options::bucket_bytes},
                                      Field{"ring_slots", &Options::ring_slots},
                                      Field{"max_open_bytes", &Options::max_open_bytes},
                                      Field{"timeout", &Options::timeout},
                                      Field{"join_timeout", &Options::join_timeout},
                                      Field{"min_engines", &Options::min_engines},
                                      Field{"gpu", &Options::gpu},
                                      Field{"on_wait", &Options::on_wait}};

  static Options read(py::handle object) {
    Options options = Mirrored::read(object);
    using Path = std::optional<std::filesystem::path>;
    options.trace = read_at<Path>(object.attr("trace"), "Options.trace").value_or("").string();
    return options;
  }
};

template <>
struct Converter<double> {
  static py::object write(double value) { return py::float_(value); }
};

template <>
struct Converter<DroppedEngine> : Mirrored<DroppedEngine> {
  static constexpr auto kClass = "DroppedEngine";
  static constexpr std::tuple kFields{Field{"engine", &DroppedEngine::engine},
                                      Field{"ranks", &DroppedEngine::ranks},
                                      Field{"reason", &DroppedEngine::reason}};
};

template <>
struct Converter<Fleet> : Mirrored<Fleet> {
  static constexpr auto kClass = "Fleet";
  static constexpr std::tuple kFields{Field{"version", &Fleet::version},
                                      Field{"current", &Fleet::current},
                                      Field{"waiting", &Fleet::waiting}};
};

template <>
struct Converter<PhaseTimes> : Mirrored<PhaseTimes> {
  static constexpr auto kClass = "PhaseTimes";
  static constexpr std::tuple kFields{
      Field{"prepare", &PhaseTimes::prepare}, Field{"drain", &PhaseTimes::drain},
      Field{"transfer", &PhaseTimes::transfer}, Field{"resume", &PhaseTimes::resume}};
};

template <>
struct Converter<std::map<DenseCause, std::int64_t>> {
  static py::object write(const std::map<DenseCause, std::int64_t>& bytes_by_cause) {
    py::dict causes;
    for (const auto& [cause, bytes] : bytes_by_cause) {
      causes[py::str(text(cause))] = bytes;
    }
    return causes;
  }
};

template <>
struct Converter<Report> : Mirrored<Report> {
  static constexpr auto kClass = "Report";
  static constexpr std::tuple kFields{Field{"version", &Report::version},
                                      Field{"seconds", &Report::seconds},
                                      Field{"pause_seconds", &Report::pause_seconds},
                                      Field{"phases", &Report::phases},
                                      Field{"slowest_rank", &Report::slowest_rank},
                                      Field{"slowest_seconds", &Report::slowest_seconds},
                                      Field{"bytes_sent_max", &Report::bytes_sent_max},
                                      Field{"bytes_received_max", &Report::bytes_received_max},
                                      Field{"buckets", &Report::buckets},
                                      Field{"delta_buckets", &Report::delta_buckets},
                                      Field{"dense_bytes", &Report::dense_bytes},
                                      Field{"engines", &Report::engines},
                                      Field{"dropped", &Report::dropped},
                                      Field{"joined", &Report::joined},
                                      Field{"changed", &Report::changed},
                                      Field{"is_check", &Report::is_check},
                                      Field{"diverged", &Report::diverged}};
};

template <>
struct Converter<Error> {
  static py::object write(const Error& error) { return exception_with_cause(error); }
};

template <>
struct Converter<std::stop_source> : Wrapped<std::stop_source> {};

template <>
struct Converter<Gate> : Wrapped<Gate> {};

template <class T>
  requires std::same_as<T, Broadcaster> || std::same_as<T, PendingUpdate>
struct Converter<std::shared_ptr<T>> {
  static std::shared_ptr<T> read(py::handle object) { return object.cast<std::shared_ptr<T>>(); }
  static py::object write(const std::shared_ptr<T>& value) { return py::cast(value); }
};

using SharedBroadcaster = std::shared_ptr<Broadcaster>;
using SharedUpdate = std::shared_ptr<PendingUpdate>;

namespace {

SharedBroadcaster make_broadcaster(const World& world, std::optional<Trainer> trainer,
                                   std::optional<Rollout> rollout, Options options,
                                   const std::stop_source& give_up) {
  options.on_wait = watching_signals([give_up, own = std::move(options.on_wait)] {
    if (give_up.stop_requested()) {
      throw ClosedError("its Broadcaster is being closed");
    }
    if (own) {
      own();
    }
  });
  if (trainer && rollout) {
    return std::make_shared<Broadcaster>(world, std::move(*trainer), std::move(*rollout), options);
  }
  return trainer ? std::make_shared<Broadcaster>(world, std::move(*trainer), options)
                 : std::make_shared<Broadcaster>(world, std::move(rollout.value()), options);
}

/// A SystemExit or the like from a hook ends the service, and is then raised as itself.
void serve(const SharedBroadcaster& self, std::stop_source stop,
           const std::function<void(const Report&)>& on_update,
           const std::function<void(const Error&)>& on_error) {
  const auto tell = [&](const auto& observer, const auto& news) {
    if (is_interrupted()) {
      stop.request_stop();
    } else {
      observer(news);
      forget_failure();
    }
  };
  self->serve({.on_update = [&](const Report& report) { tell(on_update, report); },
               .on_error = [&](const Error& error) { tell(on_error, error); }},
              stop.get_token());
}

template <class Result, class... Argument>
auto forward(Result (Broadcaster::*method)(Argument...)) {
  return bridge(std::function<Result(const SharedBroadcaster&, Argument...)>(method));
}

/// An open gate is passed with the GIL: handing it over would slow every step of an engine.
py::object try_enter(const Gate& gate, double timeout) {
  std::optional<Gate::Step> step = gate.try_enter();
  if (!step && timeout > 0) {
    without_gil([&] {
      if (std::optional<Gate::Step> late = gate.try_enter(Seconds(timeout))) {
        step.emplace(std::move(*late));
      }
    });
  }
  return step ? py::cast(std::move(*step)) : py::none();
}

}  // namespace

void bind_broadcaster(py::module_& module) {
  py::class_<std::stop_source>(module, "Stop")
      .def(py::init())
      .def("request", [](std::stop_source& stop) { stop.request_stop(); })
      .def_property_readonly("requested",
                             [](const std::stop_source& stop) { return stop.stop_requested(); });

  py::class_<Gate::Step>(module, "Step")
      .def_property_readonly("version", &Gate::Step::version)
      .def("leave", [](Gate::Step& step) { const Gate::Step left = std::move(step); });
  py::class_<Gate>(module, "Gate")
      .def("try_enter", &try_enter, "timeout"_a)
      .def_property_readonly("invalidations", &Gate::invalidations)
      .def_property_readonly("version", [](const Gate& gate) { return write(gate.version()); });

  // Its thread may be waiting for the GIL, and destroying it waits for that thread.
  py::class_<PendingUpdate, SharedUpdate>(module, "PendingUpdate",
                                          py::release_gil_before_calling_cpp_dtor())
      .def("wait_source_free", bridge([](const SharedUpdate& self, Seconds timeout) {
             return self->wait_source_free(timeout);
           }),
           "timeout"_a)
      .def("when_done", bridge([](const SharedUpdate& self, std::function<void()> callback) {
             self->when_done(std::move(callback));
           }),
           "callback"_a)
      .def("source_free", &PendingUpdate::source_free)
      .def("result", bridge([](const SharedUpdate& self) { return self->result(); }));
  module.def("is_library_thread", &is_library_thread);

  py::class_<Broadcaster, SharedBroadcaster>(module, "Broadcaster",
                                             py::release_gil_before_calling_cpp_dtor())
      .def_static("make", bridge(&make_broadcaster), "world"_a, "trainer"_a, "rollout"_a,
                  "options"_a, "give_up"_a)
      .def("close",
           bridge([](const SharedBroadcaster& self) { const Broadcaster gone = std::move(*self); }))
      .def("update",
           bridge([](const SharedBroadcaster& self, Version version,
                     std::optional<std::vector<std::string>> only) {
             return only ? self->update(version, std::move(*only)) : self->update(version);
           }),
           "version"_a, "only"_a)
      .def(
          "update_async",
          bridge([](const SharedBroadcaster& self, Version version,
                    std::optional<std::vector<std::string>> only) {
            return make_fork_safe<PendingUpdate>(
                only ? self->update_async(version, std::move(*only)) : self->update_async(version));
          }),
          "version"_a, "only"_a)
      .def("leave", forward(&Broadcaster::leave))
      .def("check", forward(&Broadcaster::check))
      .def("together", forward(&Broadcaster::together), "work"_a)
      .def("update_paused", forward(&Broadcaster::update_paused), "version"_a, "only"_a)
      .def("resume_servers", forward(&Broadcaster::resume_servers))
      .def("catch_up", forward(&Broadcaster::catch_up))
      .def("fleet", bridge([](const SharedBroadcaster& self) { return self->fleet(); }))
      .def("add_server", forward(&Broadcaster::add_server), "server"_a)
      .def("remove_server", forward(&Broadcaster::remove_server), "engine"_a)
      .def("install", forward(&Broadcaster::install), "after"_a)
      .def("receive",
           bridge([](const SharedBroadcaster& self, const std::stop_source& stop, Ticket after) {
             return self->receive(stop.get_token(), after);
           }),
           "stop"_a, "after"_a)
      .def("serve", bridge(&serve), "stop"_a, "on_update"_a, "on_error"_a)
      .def("sleep", forward(&Broadcaster::sleep), "level"_a)
      .def("wake_up", forward(&Broadcaster::wake_up), "tags"_a)
      .def("forget_delta_base", forward(&Broadcaster::forget_delta_base))
      .def("release", forward(&Broadcaster::release))
      .def("gate", &Broadcaster::gate)
      .def("ticket", &Broadcaster::ticket)
      .def("transport", [](const Broadcaster& self) { return write(self.transport()); });
}

}  // namespace weightcast::python
