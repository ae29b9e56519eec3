// Hides NIXL's logging header from the layout check. It needs Abseil, which NIXL does not install.
#pragma once

#include <iostream>

#define NIXL_ASSERT(condition) static_cast<void>(condition)
#define NIXL_ERROR std::cerr
