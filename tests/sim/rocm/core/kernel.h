// Runs a kernel on the calling thread, with the memory that its GPU may use and no other.
#pragma once

#include "core/machine.h"
#include "rtc/launch.h"

namespace sim {

void run_kernel(Gpu gpu, const Kernel &kernel, Launch launch);

} // namespace sim
