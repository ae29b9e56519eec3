//! Everything that crosses between processes: metadata and messages, each with its version.
//!
//! Decoders trust nothing. They allocate no more than their input's size, give or take a constant.

#![forbid(unsafe_code)]

mod message;
mod metadata;
mod note;
pub(crate) mod sharing;
#[cfg(test)]
mod tests;

pub(crate) use message::*;
pub(crate) use metadata::*;
pub(crate) use note::*;

/// The one version that this release speaks. Any change to metadata or messages raises it.
pub(crate) const VERSION: u8 = 4;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum WireError {
    #[error("it is not {0}; pass on the bytes that the peer exported, whole")]
    Foreign(&'static str),
    #[error(
        "it has wire version {0}, and this release speaks version {VERSION}; use the same slingrail release on both sides"
    )]
    Version(u8),
    #[error("it is truncated or was altered on the way; export it again")]
    Damaged,
}
