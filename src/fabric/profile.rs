//! How providers differ, as data. No other module compares a provider's name.

use crate::sys::libfabric::version;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// The sizes at which a path runs best.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tuning {
    /// The most bytes in one operation: the unit of striping, of fairness and of replay.
    pub operation_bytes: usize,
    /// The most bytes in flight on one link. A cancelled transfer has to drain no more.
    pub window_bytes: usize,
    /// Pieces of host memory below this size are packed.
    pub pack_below: usize,
    /// Packing starts at this many small pieces; fewer are quicker on their own.
    pub pack_from_pieces: usize,
    /// The largest message, and so the size of a staging buffer.
    pub message_bytes: usize,
    /// The most packed or staged messages in flight on one link.
    pub window_messages: usize,
    /// Staging buffers in each direction, which all peers share.
    pub buffers: usize,
}

#[derive(Debug)]
pub(crate) struct Profile {
    pub name: &'static str,
    /// Links are connections, each of which can be closed alone. Otherwise they share endpoints.
    pub connected: bool,
    /// The CPU moves the bytes, so posting is work and the same-host path is always better.
    pub software: bool,
    /// A target takes no part in RMA, and its keys are checked, unguessable and die with their
    /// region. Without that, an initiator needs the target's leave for each region.
    pub one_sided: bool,
    /// Offer `FI_MR_PROV_KEY` and `FI_MR_VIRT_ADDR`. On cxi and shm they turn key checks off.
    pub provider_keys: bool,
    /// Ask for `FI_DELIVERY_COMPLETE` in the hints. Every write asks for it regardless.
    pub hint_delivery: bool,
    /// It acts on `FI_MORE`.
    pub batches: bool,
    /// It uses a dma-buf that the caller exported.
    pub takes_dmabuf: bool,
    /// It needs Slingshot's service, VNI and domain options.
    pub slingshot: bool,
    /// The first release of libfabric in which its queues have a descriptor to sleep on.
    pub sleeps_from: u32,
    /// Larger regions are registered in parts of this size.
    pub registration_bytes: usize,
    pub tuning: Tuning,
}

/// Any other provider with reliable datagrams, when it is named.
const OTHER: Profile = Profile {
    name: "",
    connected: false,
    software: false,
    one_sided: false,
    provider_keys: true,
    hint_delivery: true,
    batches: true,
    takes_dmabuf: false,
    slingshot: false,
    sleeps_from: 0,
    registration_bytes: usize::MAX,
    tuning: Tuning {
        operation_bytes: MIB,
        window_bytes: 16 * MIB,
        pack_below: 2 * KIB,
        pack_from_pieces: 64,
        message_bytes: 512 * KIB,
        window_messages: 8,
        buffers: 16,
    },
};

const TCP: Profile = Profile {
    name: "tcp",
    connected: true,
    software: true,
    provider_keys: false,
    batches: false,
    tuning: Tuning {
        // Linux sends in segments of just under 64 KiB, and heeds acknowledgements only between
        // calls or after 16 segments. These sizes, with a header, fill 12 and 8 of them.
        operation_bytes: 764 * KIB,
        window_bytes: 4 * MIB,
        pack_below: 128 * KIB,
        pack_from_pieces: 5,
        message_bytes: 508 * KIB,
        window_messages: 12,
        buffers: 32,
    },
    ..OTHER
};

/// Used only for GPU memory between the processes of one host.
pub(crate) const SHM: Profile = Profile {
    name: "shm",
    software: true,
    provider_keys: false,
    batches: false,
    tuning: Tuning {
        window_bytes: 2 * MIB,
        pack_below: 16 * KIB,
        pack_from_pieces: 8,
        ..OTHER.tuning
    },
    ..OTHER
};

/// In order of preference.
const NETWORKS: &[Profile] = &[
    Profile {
        name: "cxi",
        one_sided: true,
        provider_keys: false,
        slingshot: true,
        // Earlier ones watch a sysfs file for input, and such a file is always readable.
        sleeps_from: version(2, 1),
        // libfabric 1.22 slows down on regions above about 1.5 GiB.
        registration_bytes: 1 << 30,
        ..OTHER
    },
    Profile { name: "efa", takes_dmabuf: true, ..OTHER },
    // Core verbs does not list delivery-complete, but rxm takes it per operation.
    Profile { name: "verbs", takes_dmabuf: true, hint_delivery: false, ..OTHER },
    TCP,
];

impl Profile {
    /// The providers that are tried when none is named, best first.
    pub fn networks() -> impl Iterator<Item = &'static Self> {
        NETWORKS.iter()
    }

    /// The profile for a name such as `cxi` or `tcp;ofi_rxm`.
    pub fn of(provider: &str) -> &'static Self {
        let core = Self::core_of(provider);
        NETWORKS.iter().chain([&SHM]).find(|known| known.name == core).unwrap_or(&OTHER)
    }

    /// The provider under any utility layers.
    pub fn core_of(provider: &str) -> &str {
        provider.split(';').next().unwrap_or(provider)
    }
}
