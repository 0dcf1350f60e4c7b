// Building messages.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace fanfold {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
void require(bool holds, const Parts&... message) {
  if (!holds) throw std::invalid_argument(concat(message...));
}

}  // namespace fanfold
