//! How providers differ, as data. No other module compares a provider's name.

use std::ffi::CStr;
use std::time::Duration;

use super::cxi;
use crate::sys::libfabric::version;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// The sizes at which a path runs best.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tuning {
    /// The most bytes in one operation: the unit of replay, and a bound on a small transfer's wait.
    pub operation_bytes: usize,
    /// The smallest stripe that is worth another lane.
    pub stripe_bytes: usize,
    /// The most bytes given to a worker at once, and so the length of one transfer's turn.
    pub slice_bytes: usize,
    /// The most bytes in one GPU-to-GPU launch, which bounds the wait of a release.
    pub launch_bytes: usize,
    /// A transfer up to this size goes ahead of larger ones, on a lane of its own if there is one.
    pub small_bytes: usize,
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
    /// Staging buffers for sending and for receiving, which all peers share.
    pub send_buffers: usize,
    pub receive_buffers: usize,
    /// How long the NIC may go on retrying RMA whose endpoint has been closed.
    pub retry_window: Duration,
}

/// A "receiver not ready" protocol, which refuses a message that finds no posted receive. The
/// provider then buffers no unexpected messages, and sends are unordered.
#[derive(Debug)]
pub(crate) struct Rnr {
    /// The value for `fi_ep_attr::protocol`.
    pub protocol: u32,
    /// The provider error codes that mean "receiver not ready".
    pub not_ready: &'static [i32],
    /// The name of the `fi_set_val` option for the provider's own retry time, in microseconds.
    pub retry_time: i32,
}

/// One of a provider's own error codes.
#[derive(Debug)]
pub(crate) struct ErrorCode {
    pub code: i32,
    /// The target refused the operation. Otherwise the network lost it, and a retry may work.
    pub is_refusal: bool,
    pub meaning: &'static str,
}

#[derive(Debug)]
pub(crate) struct Profile {
    pub name: &'static str,
    /// Links are connections, each of which can be closed alone. Otherwise they share endpoints.
    pub connected: bool,
    /// The CPU moves the bytes, so posting is work and the same-host path is always better.
    pub software: bool,
    /// If set, the NIC moves RMA by DMA on pinned pages, and the CPU reads only inline writes of up
    /// to this size. Otherwise the provider may copy any operation, and crash on a bad page.
    pub inline_bytes: Option<u64>,
    /// The target's CPU takes no part in RMA, and its rkeys are checked, unguessable and
    /// invalidated with their region. Otherwise an initiator needs a lease on each region.
    pub one_sided: bool,
    /// A target can stop an incoming write by closing its link or its MR. Otherwise writes go as
    /// active messages or, where those are forbidden, the target waits for the writer to confirm.
    pub stops_writes: bool,
    /// Offer `FI_MR_PROV_KEY` and `FI_MR_VIRT_ADDR`. On cxi and shm they turn key checks off.
    pub provider_keys: bool,
    /// Ask for `FI_DELIVERY_COMPLETE` in the hints. Every write asks for it regardless.
    pub hint_delivery: bool,
    /// A write completes at the target's NIC, whatever the flags. Only a following read proves that
    /// the data has crossed PCIe.
    pub flushes_by_read: bool,
    /// The provider honours `FI_MORE`.
    pub batches: bool,
    /// The protocol to request, where the provider's default does not survive many senders.
    pub rnr: Option<Rnr>,
    /// The provider registers a dma-buf that the caller exported.
    pub takes_dmabuf: bool,
    /// A domain needs a service and a VNI, and reaches only peers on that VNI.
    pub virtual_networks: bool,
    /// The provider looks up each operation's buffer, unless told to use our MR descriptors.
    pub ignores_descriptors: bool,
    /// The provider classifies and exports GPU memory itself, by whole allocations, and can pair an
    /// export with the wrong offset.
    pub exports_allocations: bool,
    /// How long to let the NIC fail hung RMA by itself before its endpoint is closed.
    pub closing_wait: Option<Duration>,
    /// A job's quota of list entries on a NIC, over all its processes. Each remotely accessible MR
    /// takes one, and so does each posted receive.
    pub list_entries: Option<usize>,
    /// Closing an MR does not stop incoming RMA, but closing its endpoint does. So MRs get a
    /// dedicated endpoint, which is replaced, with all rkeys, to cut off an initiator that has not
    /// confirmed that it is done.
    pub changes_keys: bool,
    /// By default the provider caches MRs, so that an rkey outlives its region.
    pub caches_keys: bool,
    /// An endpoint with receive capabilities takes more NIC resources than one without.
    pub costly_receivers: bool,
    /// The first libfabric release that survives a disconnect in the middle of a read.
    pub reads_from: u32,
    /// An environment variable without which the provider can crash on a disconnect.
    pub required_variable: Option<&'static str>,
    /// The name under which to open the fabric. A domain that fails to open is freed but stays in
    /// its fabric's list, and `fi_getinfo` would crash if it found that fabric by its usual name.
    pub fabric_name: Option<&'static CStr>,
    /// The meanings of the provider's error codes.
    pub error_codes: &'static [ErrorCode],
    /// Lists the NICs that the kernel has, so that a fallback to tcp can be reported.
    pub installed_nics: fn() -> Vec<String>,
    pub tuning: Tuning,
}

/// Any other provider with reliable datagrams, when it is named.
const OTHER: Profile = Profile {
    name: "",
    connected: false,
    software: false,
    inline_bytes: None,
    one_sided: false,
    stops_writes: false,
    provider_keys: true,
    hint_delivery: true,
    flushes_by_read: false,
    batches: true,
    rnr: None,
    takes_dmabuf: false,
    virtual_networks: false,
    ignores_descriptors: false,
    exports_allocations: false,
    closing_wait: None,
    list_entries: None,
    changes_keys: false,
    caches_keys: false,
    costly_receivers: false,
    reads_from: 0,
    required_variable: None,
    fabric_name: None,
    error_codes: &[],
    installed_nics: Vec::new,
    tuning: Tuning {
        operation_bytes: MIB,
        stripe_bytes: 128 * KIB,
        slice_bytes: 8 * MIB,
        launch_bytes: 512 * MIB,
        small_bytes: 256 * KIB,
        window_bytes: 16 * MIB,
        pack_below: 2 * KIB,
        pack_from_pieces: 64,
        message_bytes: 512 * KIB,
        window_messages: 8,
        send_buffers: 16,
        receive_buffers: 16,
        retry_window: Duration::ZERO,
    },
};

const TCP: Profile = Profile {
    name: "tcp",
    connected: true,
    stops_writes: true,
    software: true,
    provider_keys: false,
    batches: false,
    reads_from: version(1, 18),
    tuning: Tuning {
        // Linux sends segments of just under 64 KiB, and processes ACKs only between calls or after
        // 16 segments. These sizes, with a header, fill 12 and 8 segments.
        operation_bytes: 764 * KIB,
        stripe_bytes: 500 * KIB,
        slice_bytes: 4 * 764 * KIB,
        small_bytes: 256 * KIB,
        window_bytes: 4 * MIB,
        pack_below: 128 * KIB,
        pack_from_pieces: 5,
        message_bytes: 508 * KIB,
        window_messages: 12,
        send_buffers: 24,
        receive_buffers: 32,
        ..OTHER.tuning
    },
    ..OTHER
};

/// The kernel's cross-process copy, and mailboxes in shared memory. libfabric has no part in it.
pub(crate) const HOST: Profile = Profile {
    name: "host",
    software: true,
    one_sided: true,
    stops_writes: true,
    tuning: Tuning {
        stripe_bytes: 256 * KIB,
        slice_bytes: 2 * MIB,
        window_bytes: 4 * MIB,
        pack_below: 8 * KIB,
        message_bytes: 128 * KIB,
        ..OTHER.tuning
    },
    ..OTHER
};

/// Used only for GPU memory between the processes of one host.
pub(crate) const SHM: Profile = Profile {
    name: "shm",
    fabric_name: Some(c"SHM"),
    stops_writes: true,
    software: true,
    provider_keys: false,
    batches: false,
    tuning: Tuning {
        slice_bytes: 2 * MIB,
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
        // cxi inlines writes only for keys below `FIRST_KEY`, which we never use.
        inline_bytes: Some(0),
        stops_writes: true,
        provider_keys: false,
        // The default protocol's flow control aborts, or stays blocked, if a sender has died.
        rnr: Some(cxi::RNR),
        virtual_networks: true,
        ignores_descriptors: true,
        exports_allocations: true,
        // Long enough for the first retry. The last one is half a minute away.
        closing_wait: Some(Duration::from_millis(1500)),
        // Slurm's limit.
        list_entries: Some(16_384),
        // On closing an MR, the driver looks for its incoming operations by the wrong number.
        changes_keys: true,
        costly_receivers: true,
        error_codes: cxi::RETURN_CODES,
        installed_nics: cxi::installed_nics,
        tuning: Tuning { retry_window: Duration::from_secs(28), ..OTHER.tuning },
        ..OTHER
    },
    Profile {
        name: "efa",
        stops_writes: true,
        takes_dmabuf: true,
        // A send to self, with which we end a batch, would go through shm and ring no doorbell.
        batches: false,
        // Closing blocks for ever on a stuck send, so the device is left to fail the RMA.
        closing_wait: Some(Duration::MAX),
        ..OTHER
    },
    Profile {
        name: "verbs",
        // Above any device's inline limit.
        inline_bytes: Some(1024),
        stops_writes: true,
        takes_dmabuf: true,
        // Core verbs does not list delivery-complete, but rxm takes it per operation.
        hint_delivery: false,
        flushes_by_read: true,
        caches_keys: true,
        required_variable: Some("FI_OFI_RXM_USE_SRX"),
        ..OTHER
    },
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
