#pragma once

#include <gmock/gmock.h>

namespace weightcast::test {

/// Matches a callable that throws `ErrorType`, with all these words in its message.
template <typename ErrorType>
auto throws(const auto&... words) {
  return testing::ThrowsMessage<ErrorType>(testing::AllOf(testing::HasSubstr(words)...));
}

}  // namespace weightcast::test
