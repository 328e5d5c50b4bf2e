#pragma once

#include <gtest/gtest.h>

#include "device/device.hpp"
#include "support/eventually.hpp"

namespace weightcast::device {

/// The Await of a test, which fails if the event is never done.
inline void await(Event& event) {
  ASSERT_TRUE(test::eventually([&] { return event.done(); }));
}

}  // namespace weightcast::device
