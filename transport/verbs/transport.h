#pragma once

#include "afdlink/transport/transport.h"

namespace afdlink {

std::unique_ptr<Transport> open_verbs(const std::string& interface);

}  // namespace afdlink
