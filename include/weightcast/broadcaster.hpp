// Moves each new version of the weights from the trainer into every engine.
//
//   // A trainer rank
//   Broadcaster trainer(world, Trainer{.shards = shards});
//   trainer.update(step);
//
//   // A rollout rank
//   Broadcaster rollout(world, Rollout{.parameters = parameters, .engine = replica});
//   auto service = rollout.serve();
//   while (running) {
//     auto step = rollout.gate().enter();
//     decode_one_token(step.version());
//   }
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "weightcast/dense_cause.hpp"
#include "weightcast/error.hpp"
#include "weightcast/gate.hpp"
#include "weightcast/layout.hpp"
#include "weightcast/options.hpp"
#include "weightcast/server.hpp"
#include "weightcast/shard.hpp"
#include "weightcast/world.hpp"

namespace weightcast {

/// Whole tensors that a trainer makes one after another, perhaps by gathering them.
///
/// In each update and check, every trainer rank reads its stream to the end, on the calling thread
/// and while it has nothing on the wire. So the n-th items of all ranks may share collectives.
///
/// A rank reads `Options::max_open_bytes` at a time, and engines that are updated in place are
/// paused from the second portion on. A parameter keeps its scratch memory from its first tensor to
/// its last, so give a layer's tensors together.
struct Stream {
  using Item = std::pair<std::string, at::Tensor>;
  /// Returns nothing at the end of the stream. A tensor's memory may be reused or freed at the next
  /// call.
  using Reader = std::function<std::optional<Item>()>;

  std::function<Reader()> open;
  /// The tensors that the stream gives, in order. Without a manifest, the constructor reads the
  /// stream once to learn them.
  std::optional<std::vector<TensorSpec>> manifest = std::nullopt;
  /// Declares casts, as `Shard::dtype` does. It is asked once for each tensor of the manifest.
  std::function<DType(const TensorSpec& held)> dtype_of = {};
};

/// What a rank sends: `shards`, `get_shards` or `stream`. Hooks, here and in Rollout, run on the
/// thread that takes the update.
struct Trainer {
  /// Ranks that hold the same elements share the sending while their values agree, and otherwise
  /// the lowest of them sends. A view's storage may be reallocated between updates, but a view does
  /// not follow a tensor that is rebound to another storage.
  std::vector<Shard> shards = {};
  /// For a trainer that offloads or rebinds its tensors. The constructor calls it for the shapes
  /// alone, and each update and check calls it again, for the same boxes in the same order. No view
  /// is kept in between. On a rank with both roles, `sleep()` calls it too, on its own thread.
  std::function<std::vector<Shard>()> get_shards = {};
  std::optional<Stream> stream = std::nullopt;
  /// Tensors that engines may lack, wholly or in part, as whole names in which `*` matches
  /// anything.
  std::vector<std::string> ignore = {};
  /// Returns when the shards hold `version`, or the work that writes them is on the current
  /// stream. Engines are still generating.
  std::function<void(Version version)> source_ready = {};
  /// Tensors that may hold NaNs, or gain infinities, on purpose. They are named as in `ignore`.
  std::vector<std::string> non_finite = {};
  /// The text of the model's `config.json`, if it has one, for `Rollout::check_config`.
  std::string config = {};
  /// The engines that act only on request. Only the first trainer rank's list counts. A job that
  /// has any admits a late engine only through `Broadcaster::add_server`.
  std::vector<Server> servers = {};
  /// Tensors that training does not change, named as in `ignore`. An update omits them while every
  /// engine is known to hold them. Both sides check that by digests, so one that changes after all
  /// is sent. It has no effect if any rank streams.
  ///
  /// Such a tensor is always sent if some rank does not name it. It is also sent if it shares a
  /// global scale, or a parameter whose layout cannot be inverted, with a tensor that is trained.
  std::vector<std::string> untrained = {};
  /// Runs on every trainer rank in each update and check, just before `get_shards`. This is the
  /// place for collectives, since the constructor and `sleep()` call `get_shards` without it.
  std::function<void()> gather = {};
};

/// What an engine gives up while it sleeps, under the tags `weights` and `kv_cache`.
struct Memory {
  /// Sleeping drops these tensors, at either level.
  Tensors kv_cache = {};
  /// Tensors that lie among the weights but are never sent, such as rotary tables. Sleeping keeps
  /// them, at either level.
  Tensors buffers = {};
  /// The engine's allocator unmaps and maps a tag's GPU memory. Host memory needs neither hook.
  std::function<void(const std::string& tag)> unmap = {};
  std::function<void(const std::string& tag)> map = {};
};

/// What a rank receives.
struct Rollout {
  std::vector<Parameter> parameters = {};
  /// For a rank that learns the model from the trainer. The constructor calls it with the tensors
  /// that the trainer has and does not ignore, and adds the result to `parameters`.
  std::function<std::vector<Parameter>(const std::vector<TensorSpec>& offered)> get_parameters = {};
  /// Ranks with the same number generate together, and have all of the model between them. Without
  /// one, a rank is in the engine that it joined its World with, or else an engine by itself.
  std::optional<int> engine = std::nullopt;
  /// Tensors that keep their present values, named as in `Trainer::ignore`.
  std::vector<std::string> frozen = {};
  /// Says that the parameters are already loaded. Otherwise the first update opens the gate, as it
  /// always does in an elastic World.
  std::optional<Version> initial_version = std::nullopt;

  /// Runs first in each update and check, while the engine still generates. It throws to refuse,
  /// as when the engine no longer computes on `parameters`.
  std::function<void()> target_ready = {};
  /// Stops an engine that does not use the gate. Calls alternate with `resume`. After a failure in
  /// mid-transfer, `resume` is not called until a later update succeeds.
  std::function<void()> pause = {};
  /// Drops what was computed from the old weights. It runs before the last vote, so an exception
  /// fails the update. In staged mode the old weights are then still in place, so compute nothing
  /// from them here.
  std::function<void()> invalidate_caches = {};
  std::function<void(Version version)> resume = {};

  Memory memory = {};  ///< for `sleep`

  /// Receives `Trainer::config` whenever this rank connects to a trainer that has one, before
  /// `get_parameters`. Throwing a ModelError refuses that trainer, and every rank gets a PlanError.
  std::function<void(const std::string& config)> check_config = {};

  /// Derives what depends on several parameters, once all of them hold the new version. In staged
  /// mode that is after the commit.
  std::function<void()> finish = {};
  /// In staged mode, keeps the new version in pinned host memory, and not beside the parameters.
  bool stages_on_host = false;
  /// In staged mode, leaves the paused part of each update to the thread that calls
  /// `Broadcaster::install`. That part begins with a second call of `target_ready`.
  bool installs_on_request = false;
};

/// An engine that the job went on without.
struct DroppedEngine {
  std::optional<int> engine = std::nullopt;  ///< its number, if it had one
  std::vector<int> ranks = {};
  std::string reason = {};
};

/// The job's engines, by number. One that has lost a rank, or was dropped, is in neither list.
struct Fleet {
  /// The last committed version. It is empty while an update overwrites the weights, and after one
  /// has failed part-way.
  std::optional<Version> version = std::nullopt;
  std::vector<int> current = {};  ///< engines that hold `version`, if there is one
  std::vector<int> waiting = {};  ///< engines that joined late, and have yet to get a version
};

/// Seconds, which add up to those of the update.
struct PhaseTimes {
  double prepare = 0;   ///< until every rank had come, planned, found its tensors and connected
  double drain = 0;     ///< until the last generation step had ended
  double transfer = 0;  ///< until the last rank had post-processed
  double resume = 0;    ///< in staged mode, with the local copy
};

/// Every rank gets the same report. Byte counts are of payload between ranks, and include what a
/// rank relays.
struct Report {
  Version version = 0;
  double seconds = 0;        ///< from the announcement until the last rank had resumed
  double pause_seconds = 0;  ///< the longest that this update kept any gate closed
  PhaseTimes phases = {};
  /// The rank that spent longest on its own work, as against waiting for others, and how long.
  int slowest_rank = 0;
  double slowest_seconds = 0;
  std::int64_t bytes_sent_max = 0;
  std::int64_t bytes_received_max = 0;
  std::int64_t buckets = 0;
  std::int64_t delta_buckets = 0;  ///< how many of `buckets` carried only changes
  /// With `Options::delta`, the bytes that all trainer ranks together sent whole, by cause.
  std::map<DenseCause, std::int64_t> dense_bytes = {};

  int engines = 0;  ///< how many now serve `version`
  /// The engines that were dropped since the last update that succeeded.
  std::vector<DroppedEngine> dropped = {};
  std::vector<int> joined = {};  ///< engines, by number

  /// False if the update sent no bytes, or the same bytes as the update before. That may mean that
  /// the tensors which train are not being sent.
  bool changed = true;
  /// `receive()` took part in a `check()`, which passed, and not in an update.
  bool is_check = false;
  /// Tensors whose replicas on the trainer differ. Engines got the values of the lowest rank.
  std::vector<std::string> diverged = {};
};

/// An update that goes on while the trainer works.
class PendingUpdate {
 public:
  PendingUpdate(PendingUpdate&&) noexcept;
  PendingUpdate& operator=(PendingUpdate&&) noexcept;
  /// Waits for the update to end, and logs a failure that `result()` never threw.
  ~PendingUpdate();

  /// Waits until this rank's shards may change again, whether or not the update succeeds. An update
  /// that may drop an engine and start over needs them until every rank has received everything.
  void wait_source_free() const;
  /// The same, but returns false if `timeout` passes first. Throws UsageError if that is NaN.
  [[nodiscard]] bool wait_source_free(Seconds timeout) const;
  /// Waits, and returns or throws what `update()` would.
  Report result() const;  // NOLINT(modernize-use-nodiscard): it is also called only to throw

  /// These say whether `wait_source_free()` and `result()` would return at once.
  [[nodiscard]] bool source_free() const;
  [[nodiscard]] bool done() const;

  /// Has the update's thread call `callback` once `done()`, or calls it now if that is so already.
  /// It replaces any earlier callback, and it may destroy this object.
  void when_done(std::function<void()> callback);

 private:
  friend class Broadcaster;
  struct State;
  explicit PendingUpdate(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

/// Callbacks for each update that `serve()` takes, which run on its thread. Without `on_error`,
/// errors are logged.
struct Observer {
  std::function<void(const Report&)> on_update = {};
  std::function<void(const Error&)> on_error = {};
};

/// One rank's end of the job. One update, check or service runs at a time. `gate()`, `sleep()`,
/// `wake_up()`, `forget_delta_base()` and `release()` are safe from any thread.
class Broadcaster {
 public:
  /// Every rank of `world` constructs one. Together they agree on a plan, or all throw.
  Broadcaster(const World& world, Trainer trainer, const Options& options = {});
  Broadcaster(const World& world, Rollout rollout, const Options& options = {});
  /// A rank with both roles, whose `update()` does both halves.
  Broadcaster(const World& world, Trainer trainer, Rollout rollout, const Options& options = {});

  Broadcaster(Broadcaster&&) noexcept;
  Broadcaster& operator=(Broadcaster&&) noexcept;
  /// Tells the other ranks that this one has left, which takes at most a few seconds. While a
  /// `serve()` thread or an asynchronous update goes on, that is put off until it ends.
  ~Broadcaster();

  /// Every trainer rank calls this with the same arguments. It returns once every engine has
  /// resumed with `version`, or throws on every rank.
  Report update(Version version);
  /// Sends only the tensors that `only` names, as in `Trainer::ignore`. The rest keep their bytes.
  Report update(Version version, std::vector<std::string> only);

  /// Like `update()`, but `Trainer::servers` stay paused until `resume_servers()`.
  Report update_paused(Version version,
                       std::optional<std::vector<std::string>> only = std::nullopt);
  /// Every trainer rank calls this. It throws EngineError unless all servers hold a whole version.
  void resume_servers();

  /// Every trainer rank calls this. It sends the last committed version to the engines that wait
  /// for their first, and no other engine takes part. One that fails is dropped. It throws
  /// WeightsError if any waits, and the trainer's weights have changed since that version.
  Report catch_up();

  /// These three are for the first trainer rank, and are safe from any thread, during a call too.
  [[nodiscard]] Fleet fleet() const;
  /// Call it once the server's workers have made their Broadcasters in this elastic World. It
  /// throws PlanError if they cannot take the model. Otherwise the next full update or `catch_up()`
  /// admits them. Any engine with their number is removed at the next call.
  void add_server(Server server);
  /// From the next call on, the job goes on without that server, which is neither paused nor
  /// retired.
  void remove_server(int engine);

  /// Runs `source_ready` and `get_shards`, and leaves the rest of `update()` to a new thread. No
  /// other update or check may begin until it is done. A Stream cannot be sent this way.
  [[nodiscard]] PendingUpdate update_async(Version version);
  [[nodiscard]] PendingUpdate update_async(Version version, std::vector<std::string> only);

  /// Proves that every engine holds the bytes of the trainer's shards, and that trainer replicas
  /// agree, or throws MismatchError on every rank. It cannot tell whether the shards and parameters
  /// are what the two models compute with. Only digests travel, and generation goes on. Every
  /// trainer rank calls it, after an update and before its weights change again.
  ///
  /// A parameter that the engine casts or quantises is compared by the digests of what arrived. If
  /// an engine with another sharding has since joined or left, this throws PlanError until a full
  /// update has run.
  void check();

  /// Every trainer rank calls this, and no other rank takes part. Each runs its own `work`, which
  /// has no deadline. If that throws on any of them, a HookError is thrown on all.
  void together(const std::function<void()>& work);
  /// The ticket of this trainer rank's latest call, which may be under way.
  [[nodiscard]] Ticket ticket() const;

  /// Waits, with no deadline, for the next update or check, and takes part. Returns nothing once
  /// the trainer has left, this rank has left or been dropped, or `stop` is requested. For ranks
  /// that are rollout alone. It throws LostRankError once if the trainer has died, except in an
  /// elastic World, where it waits for the next trainer and joins it.
  ///
  /// An engine that receives only on request has missed the updates for which no request reached
  /// it. So a request brings the ticket of the trainer's previous call, which `Server::receive` is
  /// given, and calls up to `after` are passed over.
  std::optional<Report> receive(const std::stop_token& stop = {}, Ticket after = 0);

  /// Calls `receive()` over and over on a new thread, failed updates notwithstanding. `join()`
  /// waits until the trainer leaves; destroying the thread stops it between updates. If the process
  /// runs out of memory or threads, it ends with a ClosedError to `on_error`.
  ///
  /// On a GPU, this thread and that of `update_async` run copies and layouts on a high-priority
  /// stream, so a layout must use the current stream. The hooks `target_ready`, `pause` and
  /// `resume` run on the default stream.
  [[nodiscard]] std::jthread serve(Observer observer = {});
  /// The same on the calling thread, until the trainer leaves or `stop` is requested.
  void serve(const Observer& observer, const std::stop_token& stop);

  /// With `Rollout::installs_on_request`, runs the paused part of the staged update that `serve()`
  /// is taking, and returns once that update has ended. `after` is what `Server::receive` is given.
  /// A failure goes to the service's observer.
  void install(Ticket after);

  /// Leaves the job for good. On a rollout rank it closes the gate, and the next update goes on
  /// without that whole engine. On the trainer's ranks it ends the job. During an update or a
  /// service it throws UsageError.
  void leave();

  /// Waits for the steps and any update in progress, then releases this rank's weights and cache.
  /// Level 1 keeps the weights' contents. Level 2 keeps only buffers and frozen parameters, so a
  /// full update must follow. Until then, and while a tag sleeps, the gate throws AsleepError.
  void sleep(int level);
  /// Regains `weights`, `kv_cache`, or with no tags both. An update needs only the weights awake.
  void wake_up(const std::vector<std::string>& tags = {});

  /// Says that the engine has dropped or changed its weights by its own means, so that the next
  /// update is no delta, and omits no untrained tensor. `sleep(2)` needs no such call.
  void forget_delta_base();

  /// Waits for any update in progress, then frees this rank's buffers, communicator and staged
  /// copy. The plan stays, and the next update makes them again. NCCL frees its memory only
  /// together with the other ranks of the node, so call it on all of them at once.
  void release();

  [[nodiscard]] Gate gate() const;

  /// The transport that the ranks now use; never `automatic`.
  [[nodiscard]] Transport transport() const;

 private:
  class Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace weightcast
