// Where a process's NICs put the default protocol's messages, whether or not the process runs.
// It is large, so it is a segment of its own that only processes of that protocol make.
#pragma once

#include "run.hpp"

#include <functional>

namespace cxi {

// The provider's lock guards these.
void open_inbox();
// False when the inbox is full or gone. A writer that is suspended holds up only its own letter.
bool put_letter(Envelope envelope, const char *payload);
// In the order in which they were put.
void take_letters(const std::function<void(const Envelope &, const char *payload)> &take);

} // namespace cxi
