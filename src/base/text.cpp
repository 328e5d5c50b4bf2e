#include "base/text.hpp"

#include <algorithm>

namespace weightcast {

std::string abridged(const std::vector<std::string>& items, std::size_t most) {
  const std::size_t shown = std::min(items.size(), most);
  std::string list;
  for (std::size_t i = 0; i < shown; ++i) {
    list += (i == 0 ? "" : ", ") + items[i];
  }
  return shown == items.size() ? list : text(list, " and ", items.size() - shown, " more");
}

}  // namespace weightcast
