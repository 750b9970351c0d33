#pragma once

#include "machine.h"

namespace twin {

// Runs a launch to its end, with the slower checks or without them. Returns the reports.
std::vector<std::string> RunLaunch(const Launch& launch, bool checks);

}  // namespace twin
