// For builds that are not for x86-64, where layouts take their ATen form.
#include "kernels/host/kernels.hpp"

namespace weightcast::kernels::host {

const Kernels* find_kernels() { return nullptr; }

}  // namespace weightcast::kernels::host
