#pragma once

#include <cstdint>
#include <memory>

#include "control/address_book.hpp"
#include "control/channel.hpp"
#include "control/post_office.hpp"

namespace weightcast::control {

/// The office's channel with that number. Mail to or from anyone who is not in the book is dropped.
/// A member's goodbye gives an obituary, whatever its last message said.
[[nodiscard]] std::unique_ptr<Channel> store_channel(std::shared_ptr<PostOffice> office,
                                                     std::uint32_t number,
                                                     std::shared_ptr<AddressBook> book);

}  // namespace weightcast::control
