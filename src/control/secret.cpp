#include "control/secret.hpp"

#include <pwd.h>
#include <sodium.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <system_error>

#include "base/codec.hpp"
#include "base/failure.hpp"

namespace weightcast::control {
namespace {

namespace fs = std::filesystem;

constexpr const char* kVariable = "WEIGHTCAST_SECRET";
constexpr std::size_t kMaxSecretBytes = 4096;

const unsigned char* input(std::span<const std::byte> bytes) {
  return reinterpret_cast<const unsigned char*>(bytes.data());
}
unsigned char* output(std::span<std::byte> bytes) {
  return reinterpret_cast<unsigned char*>(bytes.data());
}

void start_sodium() {
  if (sodium_init() < 0) {
    throw Failure("libsodium could not start");
  }
}

[[noreturn]] void refuse_secret(const std::string& origin, const std::string& flaw) {
  throw UsageError(text("cannot take the job's secret from ", origin, ": ", flaw,
                        ". Every rank needs the same secret, which ", kVariable, " can give"));
}

fs::path secret_file() {
  const char* home = std::getenv("HOME");
  passwd account{};
  passwd* found = nullptr;
  std::array<char, 16384> strings{};
  if (home == nullptr || *home == '\0') {
    getpwuid_r(getuid(), &account, strings.data(), strings.size(), &found);
    if (found == nullptr) {
      refuse_secret("the home folder", "this user has none");
    }
    home = account.pw_dir;
  }
  return fs::path(home) / ".weightcast" / "secret";
}

/// Several ranks may call this at once, also over NFS. Each writes a complete file and links it
/// into place, and the first link wins.
void make_secret_file(const fs::path& path) {
  std::array<char, (2 * sizeof(Tag)) + 1> line{};
  sodium_bin2hex(line.data(), line.size(), input(random_tag()), sizeof(Tag));
  line.back() = '\n';

  mkdir(path.parent_path().c_str(), S_IRWXU);
  std::string draft = path.string() + ".XXXXXX";
  const int file = mkstemp(draft.data());
  const bool is_made = file >= 0 && write(file, line.data(), line.size()) == std::ssize(line) &&
                       fsync(file) == 0 &&
                       (link(draft.c_str(), path.c_str()) == 0 || errno == EEXIST);
  const int reason = errno;
  if (file >= 0) {
    close(file);
    unlink(draft.c_str());
  }
  if (!is_made) {
    refuse_secret(path, "it cannot be made (" + std::generic_category().message(reason) + ")");
  }
}

std::string read_secret_file(const fs::path& path) {
  std::error_code error;
  if (!fs::exists(path, error)) {
    make_secret_file(path);
  }
  const fs::file_status status = fs::status(path, error);
  if (!fs::is_regular_file(status)) {
    refuse_secret(path, error ? error.message() : "it is not an ordinary file");
  }
  if ((status.permissions() & (fs::perms::group_all | fs::perms::others_all)) != fs::perms::none) {
    refuse_secret(path, "other users have access to it; run chmod 600 on it");
  }
  std::ifstream file(path, std::ios::binary);
  if (!file) {
    refuse_secret(path, std::generic_category().message(errno));
  }
  std::string content(kMaxSecretBytes + 1, '\0');
  content.resize(file.read(content.data(), std::ssize(content)).gcount());
  return content;
}

/// Drops what editors and shells add: a byte order mark, and white space at both ends.
std::string_view trim_secret(std::string_view secret, const std::string& origin) {
  if (secret.size() > kMaxSecretBytes) {
    refuse_secret(origin, text("it is longer than ", kMaxSecretBytes, " bytes"));
  }
  if (secret.find('\0') != std::string_view::npos) {
    refuse_secret(origin, "it is binary or UTF-16; save it as UTF-8 text");
  }
  constexpr std::string_view kSpace = " \t\r\n";
  secret.remove_prefix(secret.starts_with("\xEF\xBB\xBF") ? 3 : 0);
  secret = secret.substr(0, secret.find_last_not_of(kSpace) + 1);
  if (secret.empty()) {
    refuse_secret(origin, "it is empty");
  }
  return secret.substr(secret.find_first_not_of(kSpace));
}

}  // namespace

Tag random_tag() {
  start_sodium();
  Tag tag;
  randombytes_buf(tag.data(), tag.size());
  return tag;
}

std::uint64_t random_id() {
  return decode<std::uint64_t>(std::span<const std::byte>(random_tag()).first(8)) | 1U;
}

Secret::Secret(const std::string& given) : origin_("the `secret` argument") {
  start_sodium();
  std::string secret = given;
  if (const char* value = std::getenv(kVariable); given.empty() && value != nullptr) {
    origin_ = kVariable;
    secret = value;
  } else if (given.empty()) {
    origin_ = secret_file();
    secret = read_secret_file(origin_);
  }
  const auto bytes = std::as_bytes(std::span(trim_secret(secret, origin_)));
  crypto_generichash(output(key_), key_.size(), input(bytes), bytes.size(), nullptr, 0);
}

Tag Secret::sign(const std::string& purpose, std::span<const std::byte> message) const {
  Bytes whole = encode(purpose);
  whole.insert(whole.end(), message.begin(), message.end());
  Tag tag;
  crypto_auth(output(tag), input(whole), whole.size(), input(key_));
  return tag;
}

bool Secret::verify(const std::string& purpose, std::span<const std::byte> message,
                    std::span<const std::byte> tag) const {
  return tag.size() == sizeof(Tag) &&
         sodium_memcmp(sign(purpose, message).data(), tag.data(), tag.size()) == 0;
}

Bytes Secret::encrypt(const std::string& purpose, std::span<const std::byte> plain) const {
  Bytes sealed(crypto_secretbox_NONCEBYTES + crypto_secretbox_MACBYTES + plain.size());
  std::copy_n(sign("nonce " + purpose, plain).begin(), crypto_secretbox_NONCEBYTES, sealed.begin());
  crypto_secretbox_easy(output(sealed) + crypto_secretbox_NONCEBYTES, input(plain), plain.size(),
                        input(sealed), input(sign("key " + purpose, {})));
  return sealed;
}

Bytes Secret::decrypt(const std::string& purpose, std::span<const std::byte> sealed) const {
  constexpr std::size_t kOverhead = crypto_secretbox_NONCEBYTES + crypto_secretbox_MACBYTES;
  Bytes plain(std::max(sealed.size(), kOverhead) - kOverhead);
  if (sealed.size() < kOverhead ||
      crypto_secretbox_open_easy(output(plain), input(sealed) + crypto_secretbox_NONCEBYTES,
                                 sealed.size() - crypto_secretbox_NONCEBYTES, input(sealed),
                                 input(sign("key " + purpose, {}))) != 0) {
    throw Failure("a process without the job's secret has changed a value in the store");
  }
  return plain;
}

}  // namespace weightcast::control
