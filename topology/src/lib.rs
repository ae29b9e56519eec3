//! Pairs GPUs and NUMA nodes with their nearest NICs.
