# shellcheck shell=bash disable=SC2154
# Sourced by scripts/with-sim, which sets $root, $cache and $libfabric: builds the simulated cxi
# provider, and starts a run of it.

# What the real provider reads of each NIC. pct_eq is its retry handler's event queue, or 0 for none.
write_sysfs() {
  local nic device state
  for nic in 0 1 2 3 4; do
    device=$1/cxi$nic/device state=up
    [ $nic != 4 ] || state=down
    mkdir -p "$device"/{properties,net/hsn$nic}
    echo 1 >"$device/properties/pct_eq"
    echo $state >"$device/net/hsn$nic/operstate"
    echo 3 >"$device/net/hsn$nic/addr_assign_type"
  done
  echo 0 >"$1/../no-retry-handler"
}

build_cxi() {
  local sources=$root/tests/sim/cxi
  local compile=(g++ -std=c++20 -O1 -g1 -Wall -Wextra -Werror -pthread -isystem "$libfabric/include")
  say "building the simulated cxi provider"
  mkdir "$1/provider"
  # As one unit, it compiles in a third of the time.
  printf '#include "%s"\n' "$sources"/*.cpp >"$1/provider.cpp"
  "${compile[@]}" -shared -fPIC -fvisibility=hidden -Wl,-z,nodelete,-z,defs "$1/provider.cpp" \
    -L"$libfabric/lib" -lfabric -o "$1/provider/libcxi-fi.so"
  "${compile[@]}" "$sources/aside/keeper.cpp" -o "$1/keeper"
  "${compile[@]}" -shared -fPIC -fno-exceptions -fno-threadsafe-statics "$sources"/aside/{preload,sysfs,boot_id}.cpp -o "$1/sysfs.so"
  write_sysfs "$1/class"
  "$sources/node.sh" >"$1/ex235a.xml"
}

need_packages g++
cxi=$cache/sim-cxi-$(cat "$root"/tests/sim/cxi/{*.{cpp,hpp,h,sh},aside/*} | sha256sum | cut -c1-16)
once "$cxi" build_cxi "$cxi"

# shellcheck source=tests/sim/cxi/job.sh
. "$root/tests/sim/cxi/job.sh"
