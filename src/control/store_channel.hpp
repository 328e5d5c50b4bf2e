#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "control/channel.hpp"
#include "control/post_office.hpp"

namespace weightcast::control {

/// The office's channel with that number, among `members`, who are listed by rank.
[[nodiscard]] std::unique_ptr<Channel> store_channel(std::shared_ptr<PostOffice> office,
                                                     std::uint32_t number,
                                                     std::vector<MemberId> members);

}  // namespace weightcast::control
