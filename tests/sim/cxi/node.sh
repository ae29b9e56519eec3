#!/usr/bin/env bash
# Prints the hwloc 2 XML of a node wired like an HPE Cray EX235a: 4 NUMA nodes, each with one
# MI250X (two GPUs) and one Cassini NIC. Only the second GPU shares the NIC's host bridge.
set -euo pipefail

module_of_numa_node=(2 1 3 0)
index=0

open() { printf '<object type="%s" gp_index="%d" %s>\n' "$1" $((++index)) "$2"; }
close() { printf '</object>\n'; }
sets() { printf 'cpuset="0x%08x" complete_cpuset="0x%08x" nodeset="0x%08x" complete_nodeset="0x%08x"' "$1" "$1" "$2" "$2"; }
buses() { printf 'bridge_pci="0000:[%02x-%02x]"' "$1" "$2"; }
pci() { printf 'pci_busid="0000:%02x:%s" pci_type="%s" pci_link_speed="31.507692"' "$1" "$2" "$3"; }

# device ROOT_BUS PORT BUS PCI_TYPE OS_DEVICE: a device behind its own root port.
device() {
  open Bridge "bridge_type=\"1-1\" depth=\"1\" $(buses "$3" "$3") $(pci "$1" "$2" '0604 [1022:14bf] [1022:14bf] 00')"
  open PCIDev "$(pci "$3" 00.0 "$4")"
  open OSDev "$5"
  close && close && close
}

gpu() { device "$1" 07.1 "$2" '0380 [1002:7408] [1002:0b0c] 00' "name=\"rsmi$3\" subtype=\"RSMI\" osdev_type=\"1\""; }
nic() { device "$1" 01.1 "$2" '0200 [17db:0501] [17db:0000] 02' "name=\"hsn$3\" osdev_type=\"2\""; }

# cache_group NUMA_NODE HALF: opens an L3 cache with its two cores.
cache_group() {
  local first=$((4 * $1 + 2 * $2)) core
  open L3Cache "$(sets $((3 << first)) $((1 << $1))) cache_size=\"33554432\" depth=\"3\" cache_linesize=\"64\" cache_type=\"0\""
  for core in $first $((first + 1)); do
    open Core "os_index=\"$core\" $(sets $((1 << core)) $((1 << $1)))"
    open PU "os_index=\"$core\" $(sets $((1 << core)) $((1 << $1)))"
    close && close
  done
}

host_bridge() { open Bridge "bridge_type=\"0-1\" depth=\"0\" $(buses "$1" "$2")"; }

numa_node() {
  local module=${module_of_numa_node[$1]} own
  local bus=$((0xc0 + 8 * module))
  own=$(sets $((15 << 4 * $1)) $((1 << $1)))
  open Group "$own kind=\"1001\" subkind=\"0\""
  open NUMANode "os_index=\"$1\" $own local_memory=\"137438953472\""
  close

  cache_group "$1" 0
  host_bridge $bus $((bus + 1))
  gpu $bus $((bus + 1)) $((2 * module))
  close && close

  cache_group "$1" 1
  host_bridge $((bus + 4)) $((bus + 6))
  nic $((bus + 4)) $((bus + 5)) "$module"
  gpu $((bus + 4)) $((bus + 6)) $((2 * module + 1))
  close && close
  close
}

printf '<?xml version="1.0" encoding="UTF-8"?>\n<!DOCTYPE topology SYSTEM "hwloc2.dtd">\n<topology version="2.0">\n'
open Machine "os_index=\"0\" $(sets 0xffff 15) allowed_cpuset=\"0x0000ffff\" allowed_nodeset=\"0x0000000f\""
printf '<info name="DMIBoardName" value="HPE CRAY EX235A"/>\n'
open Package "os_index=\"0\" $(sets 0xffff 15)"
for node in 0 1 2 3; do numa_node $node; done
close && close
printf '</topology>\n'
