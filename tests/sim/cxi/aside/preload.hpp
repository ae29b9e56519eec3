// The files that the preloaded library supplies.
#pragma once

#include <climits>

#pragma GCC visibility push(hidden)

// Opens the node's boot id.
int open_boot_id();
// Says whether a path in sysfs is a simulated NIC's, and which file stands for it.
bool find_in_sysfs(const char *path, char (&file)[PATH_MAX]);

#pragma GCC visibility pop
