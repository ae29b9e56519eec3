// Shows the simulated NICs in /sys/class/cxi and /sys/class/cxi_user, on a machine without the first.
#include "preload.hpp"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <unistd.h>

namespace {

constexpr char directory[] = "/sys/class/cxi", suffix[] = "_user";

bool is_stopped_handler(const char *path) {
  const char *stopped = getenv("SIM_CXI_NO_RETRY_HANDLER");
  char nic[16];
  int end = 0;
  sscanf(path, "/%15[^/]/device/properties/pct_eq%n", nic, &end);
  return stopped && end && strstr(stopped, nic);
}

} // namespace

bool find_in_sysfs(const char *path, char (&file)[PATH_MAX]) {
  if (strncmp(path, directory, strlen(directory))) return false;
  path += strlen(directory);
  if (!strncmp(path, suffix, strlen(suffix))) path += strlen(suffix);
  const char *nics = getenv("SIM_CXI_SYSFS");
  if (!nics || (*path && *path != '/') || access(directory, F_OK) == 0) return false;
  snprintf(file, sizeof file, "%s%s", nics, is_stopped_handler(path) ? "/../no-retry-handler" : path);
  return true;
}
