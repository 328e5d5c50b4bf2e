#include "checkpoint/json_walk.hpp"

#include <utility>
#include <vector>

#include "base/text.hpp"
#include "weightcast/error.hpp"

namespace weightcast::checkpoint {
namespace {

using Json = nlohmann::json;

class Walker final : public Json::json_sax_t {
 public:
  explicit Walker(const JsonVisitor& visit) : visit_(visit) {}

  bool null() override { return show(nullptr); }
  bool boolean(bool value) override { return show(value); }
  bool number_integer(number_integer_t value) override { return show(value); }
  bool number_unsigned(number_unsigned_t value) override { return show(value); }
  bool number_float(number_float_t value, const string_t&) override { return show(value); }
  bool string(string_t& value) override { return show(std::move(value)); }
  bool binary(binary_t&) override { return show(nullptr); }

  bool start_object(std::size_t) override { return enter(object_); }
  bool start_array(std::size_t) override { return enter(array_); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }
  bool key(string_t& name) override {
    path_.back() = name;
    return true;
  }

  bool parse_error(std::size_t position, const std::string&, const Json::exception&) override {
    throw CheckpointError(text("it is not valid JSON in UTF-8, at byte ", position));
  }

 private:
  bool show(const Json& value) {
    if (path_.empty() && !value.is_object()) {
      throw CheckpointError("it is not a JSON object");
    }
    visit_(path_, value);
    return true;
  }

  bool enter(const Json& container) {
    if (path_.size() == kMaxJsonDepth) {
      throw CheckpointError(text("its JSON is nested beyond the limit of ", kMaxJsonDepth));
    }
    show(container);
    path_.emplace_back();
    return true;
  }

  bool leave() {
    path_.pop_back();
    return true;
  }

  const JsonVisitor& visit_;
  const Json object_ = Json::object();
  const Json array_ = Json::array();
  std::vector<std::string> path_;
};

}  // namespace

void walk_json(std::string_view json, const JsonVisitor& visit) {
  Walker walker(visit);
  Json::sax_parse(json, &walker);
}

std::string quote(std::string_view untrusted) {
  constexpr std::size_t kLongest = 200;
  const Json shown = untrusted.substr(0, kLongest);
  return shown.dump(-1, ' ', false, Json::error_handler_t::replace) +
         (untrusted.size() > kLongest ? "..." : "");
}

}  // namespace weightcast::checkpoint
