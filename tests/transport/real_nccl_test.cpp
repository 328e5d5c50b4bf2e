// This program has no double in it.
#include <dlfcn.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <nccl.h>

#include "transport/nccl.hpp"

namespace weightcast::transport {
namespace {

TEST(RealNccl, IsLinkedAndAnswers) {
  EXPECT_FALSE(describe_nccl().everywhere.empty());
  int version = 0;
  ASSERT_EQ(ncclGetVersion(&version), ncclSuccess);
  EXPECT_GE(version, NCCL_VERSION_CODE);

  Dl_info origin{};
  ASSERT_NE(dladdr(dlsym(RTLD_DEFAULT, "ncclSend"), &origin), 0);
  EXPECT_THAT(origin.dli_fname, testing::HasSubstr("libnccl.so"));
}

}  // namespace
}  // namespace weightcast::transport
