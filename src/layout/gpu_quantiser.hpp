// Gathers work for the GPU's quantising kernel, launches it together, and later says whether every
// float was finite. Only `check` waits for the GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "layout/windows.hpp"

namespace weightcast::kernels {
struct QuantiseWindow;
}

namespace weightcast::layouts {

/// A quantiser serves one GPU, whose current stream must be the same in all calls.
class GpuQuantiser {
 public:
  /// Where a run of a crop's elements goes.
  struct Output {
    plan::Crop crop;
    DType dtype;
    std::byte* origin;  ///< of the crop's first element, which need not be in the run
    Shape strides;      ///< in elements
    std::int64_t first;
    std::int64_t count;
    std::uint64_t key = 0;  ///< by which its digest is multiplied

    /// A run that is packed from `start` on, as in a bucket.
    [[nodiscard]] static Output packed(const plan::Crop& crop, DType dtype, std::byte* start,
                                       std::int64_t first, std::int64_t count, std::uint64_t key);
  };

  /// While it lives, `use` on this thread gives that quantiser, and leaves `check` to its owner.
  class Scope {
   public:
    explicit Scope(GpuQuantiser& quantiser);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    GpuQuantiser* outer_;
  };

  /// Launches what `work` gives a quantiser. Outside a Scope, it also checks the floats.
  static void use(const std::function<void(GpuQuantiser&)>& work);

  GpuQuantiser();
  GpuQuantiser(const GpuQuantiser&) = delete;
  GpuQuantiser& operator=(const GpuQuantiser&) = delete;
  ~GpuQuantiser();

  /// The kernel makes 8-bit codes, under scales that cover whole rows or a multiple of 16 columns.
  [[nodiscard]] bool takes(const plan::Recipe& recipe, at::Device device, const Shape& shape) const;
  /// Whether it can also write the crops to these tensors.
  [[nodiscard]] bool takes(const plan::Recipe& recipe, const Floats& floats,
                           std::span<const plan::Crop> crops = {}, const Tensors& to = {}) const;

  // The floats that lie in place, and the outputs, must live until `launch`.

  /// As `layouts::find_largest`, for a recipe whose scales cover whole rows or matrices.
  [[nodiscard]] at::Tensor find_largest(const plan::Recipe& recipe,
                                        std::span<const Floats> partners);
  /// `sum`, unless it is null, is in GPU memory and gains each packed output's digest times its
  /// key.
  void quantise(const plan::Recipe& recipe, const Floats& floats, const at::Tensor& largest,
                std::span<const Output> outputs, std::uint64_t* sum = nullptr);
  void quantise(const plan::Recipe& recipe, const Floats& floats, const at::Tensor& largest,
                std::span<const plan::Crop> crops, const Tensors& to);

  /// Puts all that has been gathered on the current stream.
  void launch();

  [[nodiscard]] bool has_unchecked() const { return !flagged_.empty(); }
  /// Waits for the stream if anything is unchecked, and throws UsageError, with its position, for
  /// the first NaN or infinity that the kernel has met.
  void check();

 private:
  /// The floats of one of the kernel's windows, which has the flag of the same index.
  struct Flagged {
    std::shared_ptr<const LocalTensor> local;
    plan::Recipe recipe;
    Box window;
  };
  /// Outputs that come from the same floats.
  struct Pair {
    const Output* codes = nullptr;
    const Output* scales = nullptr;
  };
  using Windows = std::vector<kernels::QuantiseWindow>;

  void quantise_pair(const plan::Recipe& recipe, const Floats& floats, const at::Tensor& largest,
                     Pair pair, std::uint64_t* sum);
  /// Calls `visit` with boxes that cover `box`, each with a window that reads its floats.
  void read(const plan::Recipe& recipe, const Floats& floats, const Box& box,
            const std::function<void(const Box&, kernels::QuantiseWindow)>& visit);
  void add(const plan::Recipe& recipe, const Floats& floats, const Box& box,
           kernels::QuantiseWindow window);
  /// Zeros of float32, which last at least until `launch`.
  [[nodiscard]] at::Tensor take_zeros(const Shape& shape);

  std::optional<at::Device> device_;
  Windows finding_;  // these run before the others
  Windows writing_;
  Tensors held_;  // temporaries that the windows use
  std::int64_t copied_bytes_ = 0;

  at::Tensor zeros_;  // one operator clears the maxima of many windows
  std::int64_t zeros_taken_ = 0;
  Tensors flags_;
  std::vector<Flagged> flagged_;
};

}  // namespace weightcast::layouts
