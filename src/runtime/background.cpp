#include "runtime/background.hpp"

namespace weightcast::runtime {
namespace {

thread_local int background_scopes = 0;

}  // namespace

BackgroundScope::BackgroundScope() { ++background_scopes; }
BackgroundScope::~BackgroundScope() { --background_scopes; }

bool is_background_thread() { return background_scopes > 0; }

}  // namespace weightcast::runtime
