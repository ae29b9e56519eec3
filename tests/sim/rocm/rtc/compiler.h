// Compiles HIP source for the CPU with g++.
#pragma once

#include <string>
#include <vector>

namespace sim::rtc {

struct Compilation {
  std::string code_object; // Empty after a failure.
  std::string log;
};

Compilation compile(const std::string &source, const std::vector<std::string> &macro_options);

} // namespace sim::rtc
