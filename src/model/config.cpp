#include <nlohmann/json.hpp>
#include <ostream>
#include <utility>

#include "base/limits.hpp"
#include "base/text.hpp"
#include "weightcast/error.hpp"
#include "weightcast/family.hpp"

namespace weightcast {
namespace {

using Json = nlohmann::json;

[[noreturn]] void refuse(std::string_view origin, std::string_view reason) {
  throw ModelError(text(origin, ": ", reason));
}

std::string clipped(std::string_view words) {
  constexpr std::size_t kLongest = 200;
  return text(words.substr(0, kLongest), words.size() > kLongest ? "..." : "");
}

// Lists and objects are not printed: that recurses as deeply as they are nested.
std::string describe(const Json& value) {
  return value.is_structured() ? text("an ", value.type_name())
                               : clipped(value.dump(-1, ' ', true));
}

Json parse_object(std::string_view json, std::string_view origin) {
  if (std::cmp_greater(json.size(), kMaxConfigBytes)) {
    refuse(origin, text("is over the limit of ", kMaxConfigBytes, " bytes for a config"));
  }
  Json parsed;
  try {
    parsed = Json::parse(json);
  } catch (const Json::exception& error) {
    refuse(origin, text("is not valid JSON in UTF-8: ", clipped(error.what())));
  }
  if (!parsed.is_object()) {
    refuse(origin, text("must hold a JSON object, not ", describe(parsed)));
  }
  return parsed;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Size& size) {
  return out << size.name << " (" << size.value << ')';
}

struct Config::Document {
  std::string origin;
  std::string path;                    ///< of a nested object, ending in a dot
  std::shared_ptr<const Json> fields;  ///< shares the whole file, since copying would recurse
  Json defaults;

  /// Null if the field is absent or null.
  [[nodiscard]] const Json* find(std::string_view field) const {
    const Json& object = fields->contains(field) ? *fields : defaults;
    const auto found = object.find(field);
    return found == object.end() || found->is_null() ? nullptr : &*found;
  }

  [[nodiscard]] const Json& require(std::string_view field) const {
    const Json* value = find(field);
    if (value == nullptr) {
      weightcast::refuse(origin, text(path, field, " is missing or null; this model needs it"));
    }
    return *value;
  }

  /// How messages spell a field.
  [[nodiscard]] std::string name(std::string_view field) const { return text(path, field); }

  void expect(bool holds, std::string_view field, const Json& value, std::string_view kind) const {
    if (!holds) {
      weightcast::refuse(origin, text(field, " must be ", kind, ", not ", describe(value)));
    }
  }

  [[nodiscard]] std::int64_t number(std::string_view field, const Json& value,
                                    std::int64_t least) const {
    expect(value.is_number_unsigned() && std::cmp_less_equal(least, value.get<std::uint64_t>()) &&
               std::cmp_less_equal(value.get<std::uint64_t>(), kMaxConfigNumber),
           field, value, text("a whole number from ", least, " to ", kMaxConfigNumber));
    return value.get<std::int64_t>();
  }

  [[nodiscard]] std::string string(std::string_view field, const Json& value) const {
    expect(value.is_string(), field, value, "a string");
    return value.get<std::string>();
  }

  template <typename Item>
  [[nodiscard]] std::vector<Item> list(std::string_view field, const auto& read) const {
    std::vector<Item> items;
    if (const Json* value = find(field)) {
      expect(value->is_array(), name(field), *value, "a list");
      const std::string each = text("each of ", name(field));
      for (const Json& item : *value) {
        items.push_back(read(each, item));
      }
    }
    return items;
  }
};

Config::Config(std::string_view json, std::string origin, std::string_view defaults) {
  auto fields = std::make_shared<const Json>(parse_object(json, origin));
  document_ = std::make_shared<const Document>(Document{
      std::move(origin), "", std::move(fields), parse_object(defaults, "the family's defaults")});
}

Config::Config(Document document)
    : document_(std::make_shared<const Document>(std::move(document))) {}

const std::string& Config::origin() const { return document_->origin; }

bool Config::has(std::string_view field) const { return document_->find(field) != nullptr; }

Size Config::size(std::string_view field) const {
  const std::string name = document_->name(field);
  return {document_->number(name, document_->require(field), 1), name};
}

Size Config::size(std::string_view field, const Size& fallback) const {
  return has(field) ? size(field) : fallback;
}

std::int64_t Config::count(std::string_view field) const {
  const Json* value = document_->find(field);
  return value == nullptr ? 0 : document_->number(document_->name(field), *value, 0);
}

std::vector<std::int64_t> Config::counts(std::string_view field) const {
  return document_->list<std::int64_t>(field, [this](std::string_view each, const Json& item) {
    return document_->number(each, item, 0);
  });
}

bool Config::flag(std::string_view field) const {
  const Json* value = document_->find(field);
  if (value == nullptr) {
    return false;
  }
  document_->expect(value->is_boolean(), document_->name(field), *value, "true or false");
  return value->get<bool>();
}

std::string Config::string(std::string_view field) const {
  const Json* value = document_->find(field);
  return value == nullptr ? std::string() : document_->string(document_->name(field), *value);
}

std::vector<std::string> Config::strings(std::string_view field) const {
  return document_->list<std::string>(field, [this](std::string_view each, const Json& item) {
    return document_->string(each, item);
  });
}

Config Config::object(std::string_view field) const {
  const std::string name = document_->name(field);
  const Json& value = document_->require(field);
  document_->expect(value.is_object(), name, value, "an object");
  return Config(Document{
      origin(), name + '.', {document_, &value}, document_->defaults.value(field, Json::object())});
}

std::vector<std::string> Config::fields() const {
  std::vector<std::string> names;
  for (const auto& item : document_->fields->items()) {
    names.push_back(item.key());
  }
  return names;
}

void Config::refuse(std::string_view reason) const { weightcast::refuse(origin(), reason); }

}  // namespace weightcast
