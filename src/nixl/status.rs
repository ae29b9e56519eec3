//! NIXL's status codes, and the code for each error.

use crate::device::DeviceError;
use crate::error::Error;

#[repr(i32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Status {
    InProgress = 1,
    Success = 0,
    NotPosted = -1,
    InvalidParameter = -2,
    Backend = -3,
    NotFound = -4,
    Mismatch = -5,
    NotAllowed = -6,
    RepostActive = -7,
    NotSupported = -9,
    /// Before NIXL 1.5, the agent then drops the peer's metadata.
    RemoteDisconnect = -10,
    Cancelled = -11,
}

/// A status, and the reason for the log, since NIXL passes on none.
pub(super) struct Rejection(pub Status, pub String);

impl From<Error> for Rejection {
    fn from(error: Error) -> Self {
        let status = match &error {
            Error::Setting { .. }
            | Error::UnknownSetting(_)
            | Error::InvalidArgument(_)
            | Error::Limit { .. } => Status::InvalidParameter,
            Error::Device(
                DeviceError::Unmapped { .. }
                | DeviceError::NoAccess { .. }
                | DeviceError::Managed { .. },
            ) => Status::InvalidParameter,
            Error::Metadata(_) => Status::Mismatch,
            Error::StagingForbidden(_) | Error::Device(DeviceError::NoRuntime) => {
                Status::NotSupported
            }
            Error::PeerLost { .. } => Status::RemoteDisconnect,
            Error::NotificationsFull(_) => Status::NotAllowed,
            Error::Cancelled(_) | Error::Closed => Status::Cancelled,
            Error::StillRunning => Status::RepostActive,
            Error::NotPosted => Status::NotPosted,
            _ => Status::Backend,
        };
        Self(status, error.to_string())
    }
}
