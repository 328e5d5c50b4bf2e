// Where a job's secret comes from. Each test has a home folder of its own.
#include "control/secret.hpp"

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <future>
#include <latch>

#include "base/failure.hpp"
#include "base/throws.hpp"

namespace weightcast::control {
namespace {

namespace fs = std::filesystem;
using test::throws;

constexpr fs::perms kPrivate = fs::perms::owner_read | fs::perms::owner_write;

/// Equal for equal secrets.
Tag fingerprint(const std::string& given = {}) { return Secret(given).sign("test", {}); }

class Secrets : public testing::Test {
 protected:
  Secrets() {
    fs::create_directory(home_);
    setenv("HOME", home_.c_str(), 1);
    unsetenv("WEIGHTCAST_SECRET");
  }
  void TearDown() override { fs::remove_all(home_); }

  void write(const std::string& content, fs::perms permissions = kPrivate) const {
    fs::create_directory(file_.parent_path());
    std::ofstream(file_, std::ios::binary) << content;
    fs::permissions(file_, permissions);
  }

  void expect_refusal(const std::string& cause) const {
    EXPECT_THAT([] { fingerprint(); },
                throws<UsageError>(file_.string(), cause, "WEIGHTCAST_SECRET"));
  }

  fs::path home_ = text(testing::TempDir(), "home", random_id());
  fs::path file_ = home_ / ".weightcast" / "secret";
};

TEST_F(Secrets, ManyRanksAtOnceMakeOnePrivateFile) {
  std::vector<std::future<Tag>> ranks(32);
  std::latch together(std::ssize(ranks));
  for (std::future<Tag>& rank : ranks) {
    rank =
        std::async(std::launch::async, [&] { return together.arrive_and_wait(), fingerprint(); });
  }
  for (std::future<Tag>& rank : ranks) {
    const Tag its = rank.get();
    EXPECT_EQ(its, fingerprint());
  }
  EXPECT_EQ(fs::status(file_).permissions(), kPrivate);
  EXPECT_EQ(fs::status(file_.parent_path()).permissions(), fs::perms::owner_all);
  EXPECT_EQ(std::distance(fs::directory_iterator(file_.parent_path()), {}), 1);

  const Tag first = fingerprint();
  fs::remove(file_);
  EXPECT_NE(fingerprint(), first);
}

TEST_F(Secrets, TheArgumentBeatsTheVariableAndTheVariableBeatsTheFile) {
  setenv("WEIGHTCAST_SECRET", "variable", 1);
  EXPECT_EQ(fingerprint(), fingerprint("variable"));
  EXPECT_NE(fingerprint("argument"), fingerprint());
  EXPECT_FALSE(fs::exists(file_));
}

TEST_F(Secrets, AnEmptyVariableIsRefused) {
  setenv("WEIGHTCAST_SECRET", "", 1);
  EXPECT_THAT([] { fingerprint(); }, throws<UsageError>("from WEIGHTCAST_SECRET", "empty"));
}

TEST_F(Secrets, WhatEditorsAddToTheFileIsIgnored) {
  for (const char* content : {"two words", "two words\n", "\xEF\xBB\xBFtwo words\r\n"}) {
    write(content);
    EXPECT_EQ(fingerprint(), fingerprint("two words"));
  }
}

TEST_F(Secrets, AFileThatHoldsNoSecretIsRefused) {
  for (const char* content : {"", " \r\n", "\xEF\xBB\xBF"}) {
    write(content);
    expect_refusal("it is empty");
  }
  write({"\xFF\xFEw\0", 4});
  expect_refusal("UTF-16");
  write(std::string(5000, 'x'));
  expect_refusal("longer than 4096 bytes");
  fs::remove(file_);
  fs::create_directory(file_);
  expect_refusal("not an ordinary file");
}

TEST_F(Secrets, AFileThatIsOpenToOthersIsRefused) {
  for (const fs::perms open : {fs::perms::group_read, fs::perms::others_write}) {
    write("words", kPrivate | open);
    expect_refusal("chmod 600");
  }
}

TEST_F(Secrets, AHomeThatCannotBeWrittenIsRefused) {
  fs::remove(home_);
  std::ofstream(home_) << "a file, in which not even root can make a folder";
  expect_refusal("cannot be made");
}

TEST_F(Secrets, TagsAndCiphertextsServeOneSecretAndOnePurpose) {
  const Secret ours("ours");
  const Bytes message(40, std::byte{7});
  EXPECT_TRUE(ours.verify("one", message, ours.sign("one", message)));
  EXPECT_FALSE(ours.verify("two", message, ours.sign("one", message)));
  EXPECT_FALSE(ours.verify("one", message, Secret("theirs").sign("one", message)));
  EXPECT_FALSE(ours.verify("one", message, {}));

  const Bytes sealed = ours.encrypt("one", message);
  EXPECT_EQ(ours.decrypt("one", sealed), message);
  EXPECT_TRUE(std::ranges::search(sealed, message).empty());
  EXPECT_THROW(std::ignore = ours.decrypt("two", sealed), Failure);
  EXPECT_THROW(std::ignore = Secret("theirs").decrypt("one", sealed), Failure);
  EXPECT_THROW(std::ignore = ours.decrypt("one", {}), Failure);
}

}  // namespace
}  // namespace weightcast::control
