// What a site and its launcher decide: which NICs are listed, the traffic classes and the memory monitor.
#include "client.hpp"

#include <cstdlib>
#include <fcntl.h>
#include <string>
#include <unistd.h>

namespace {

std::string listed_nics() {
  fi_info *info;
  std::string names;
  for (get_info(new_hints(), &info); info; info = info->next) names += info->domain_attr->name;
  return names;
}

char first_character(const char *path) {
  char character = 0;
  EQUAL(read(open64(path, O_RDONLY), &character, 1), 1);
  return character;
}

TEST(a_device_name_hides_the_other_nics) {
  setenv("FI_CXI_DEVICE_NAME", "cxi3,cxi1", 1);
  CHECK(listed_nics() == "cxi1cxi3");
}

TEST(a_stopped_retry_handler_hides_its_nic_and_shows_in_sysfs) {
  setenv("SIM_CXI_NO_RETRY_HANDLER", "cxi1,cxi2", 1);
  CHECK(listed_nics() == "cxi0cxi3");
  EQUAL(first_character("/sys/class/cxi/cxi1/device/properties/pct_eq"), '0');
  EQUAL(first_character("/sys/class/cxi_user/cxi2/device/properties/pct_eq"), '0');
  EQUAL(first_character("/sys/class/cxi/cxi3/device/properties/pct_eq"), '1');
  EQUAL(first_character("/sys/class/cxi/cxi4/device/net/hsn4/operstate"), 'd');
}

TEST(a_granted_traffic_class_is_used) {
  Client client({.traffic_class = FI_TC_LOW_LATENCY});
  EQUAL(sim_cxi_own_figure("low_latency_endpoints"), 1);
}

TEST(another_traffic_class_becomes_best_effort) {
  setenv("SLINGSHOT_TCS", "0x08", 1);
  Client client({.traffic_class = FI_TC_LOW_LATENCY});
  OK(client.written(pages(page), page, client.expose(pages(page), page)));
  EQUAL(sim_cxi_own_figure("low_latency_endpoints"), 0);
}

int64_t mappings_with_memhooks(const char *monitor) {
  setenv("FI_MR_CACHE_MONITOR", monitor, 1);
  Client client;
  client.expose(pages(page), page);
  client.expose(gpu_memory(page), page);
  return sim_cxi_own_figure("gpu_mappings_with_memhooks");
}

TEST(gpu_memory_under_memhooks_is_counted) { EQUAL(mappings_with_memhooks("memhooks"), 1); }
TEST(gpu_memory_under_another_monitor_is_not) { EQUAL(mappings_with_memhooks("disabled"), 0); }

} // namespace
