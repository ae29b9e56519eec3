//! The crate's error type.

use std::time::Duration;

use slingrail_topology::text::printable;

use crate::device::DeviceError;

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

pub(crate) const SETTING_NAMES: &str = "provider, nics, advertise, same_host, timeout, vni, traffic_class, topology, gpu_path, threads, profile, notification_limit, notification_overflow, log";

/// What went wrong. Each message names the cause and, where there is one, the cure.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)] // The messages document the variants.
pub enum Error {
    #[error("setting `{name}` cannot be {value:?}: it takes {takes}")]
    Setting { name: String, value: String, takes: &'static str },

    #[error("there is no setting `{}`; the settings are {SETTING_NAMES}", printable(.0))]
    UnknownSetting(String),

    #[error(
        "cannot use libfabric.so.1: {0}; load the site's libfabric module, or put release 1.17 \
         or newer on LD_LIBRARY_PATH"
    )]
    Library(String),

    #[error("no usable network: {}; `slingrail info` shows what libfabric offers", printable(.0))]
    NoProvider(String),

    #[error("cannot use the setting `topology`: {0}")]
    Topology(String),

    #[error("cannot use the setting `profile`: {0}")]
    Profile(String),

    #[error("{nic}: {reason}")]
    Fabric { nic: String, reason: String },

    #[error("cannot {action}: {reason}")]
    System { action: &'static str, reason: String },

    #[error(transparent)]
    Device(#[from] DeviceError),

    #[error("{0}")]
    InvalidArgument(String),

    /// A tensor's name, shape, type or pages differ between the two sides. Nothing has moved.
    #[error("{0}")]
    Mismatch(String),

    #[error("there is no tensor {0:?}")]
    UnknownTensor(String),

    #[error("the index does not fit {name:?}, of shape {shape:?}")]
    IndexOutOfRange { name: String, shape: Vec<usize> },

    #[error("the tensors have been closed")]
    TensorsClosed,

    #[error("tensor {name:?}: {cause}")]
    Registration { name: String, cause: Box<Error> },

    #[error("cannot use the store: {0}")]
    Store(String),

    #[error("the pull has timed out: {0}")]
    PullTimedOut(String),

    #[error("the pull has failed: {0}")]
    PullFailed(String),

    #[error("unusable metadata: {0}")]
    Metadata(String),

    #[error("{what} is limited to {limit}, but {asked} were asked for")]
    Limit { what: &'static str, limit: usize, asked: usize },

    #[error(
        "the heap has no {asked} bytes in one piece, and {free} in all; drop some slots, or make it larger"
    )]
    HeapFull { asked: usize, free: usize },

    #[error(
        "GPU memory would have to be staged through the host, since {0}; set gpu_path=auto to \
         allow that"
    )]
    StagingForbidden(String),

    #[error("no path leads to peer {peer:?}: {reason}")]
    Unreachable { peer: String, reason: String },

    #[error("lost peer {peer:?}: {reason}")]
    PeerLost { peer: String, reason: String },

    #[error(
        "a transfer with peer {peer:?} made no progress for {timeout:?}: {reason}, or raise `timeout`"
    )]
    Stalled { peer: String, timeout: Duration, reason: String },

    #[error("peer {peer:?} refused the transfer: {reason}")]
    Refused { peer: String, reason: String },

    #[error(
        "peer {0:?} has too many uncollected notifications; collect them there, raise its `notification_limit`, or set its `notification_overflow` to drop_oldest"
    )]
    NotificationsFull(String),

    #[error("the transfer was cancelled: {0}")]
    Cancelled(&'static str),

    #[error(
        "the transfer could not go on while a stream waited for it, so that stream went on without \
         it; between `hold` and the transfer's end, free no GPU memory and launch no kernel for the \
         first time: warm the model up first, or wait for the transfer on the host"
    )]
    StreamDeadlock,

    #[error("the transfer is still running; wait for it or cancel it before posting it again")]
    StillRunning,

    #[error("the transfer has not been posted")]
    NotPosted,

    #[error("the engine has been closed, or this is a forked child, which has to open its own")]
    Closed,
}

impl From<crate::wire::WireError> for Error {
    fn from(error: crate::wire::WireError) -> Self {
        Self::Metadata(error.to_string())
    }
}

impl Error {
    pub(crate) fn system(action: &'static str) -> impl FnOnce(std::io::Error) -> Self {
        move |error| Self::System { action, reason: error.to_string() }
    }

    pub(crate) fn check_limit(what: &'static str, limit: usize, asked: usize) -> Result<()> {
        if asked > limit { Err(Self::Limit { what, limit, asked }) } else { Ok(()) }
    }
}
