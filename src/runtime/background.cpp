#include "runtime/background.hpp"

namespace weightcast::runtime {
namespace {

thread_local bool is_marked_as_background = false;

}  // namespace

void mark_background_thread() { is_marked_as_background = true; }

bool is_background_thread() { return is_marked_as_background; }

}  // namespace weightcast::runtime
