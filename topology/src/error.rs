use std::io;
use std::path::PathBuf;

const EXPORT: &str = "export the topology with `lstopo --whole-io node.xml`";

/// Why a topology could not be loaded, or an address not parsed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages explain the fields")]
pub enum Error {
    /// The file could not be opened or read.
    #[error("cannot read the topology file {path:?}: {cause}")]
    Unreadable { path: PathBuf, cause: io::Error },

    /// The file is larger than 64 MiB.
    #[error("{path:?} is over the 64 MiB limit for a topology file; {EXPORT}")]
    TooLarge { path: PathBuf },

    /// The file ends before the topology does.
    #[error("the topology file {path:?} is truncated; copy it again, or {EXPORT}")]
    Truncated { path: PathBuf },

    /// The file holds something other than an hwloc topology.
    #[error("{path:?} is not an hwloc XML topology: {reason}; {EXPORT}")]
    Foreign { path: PathBuf, reason: String },

    /// The file is an hwloc topology, but a damaged one.
    #[error("the topology file {path:?} is damaged: {reason}; {EXPORT}")]
    Damaged { path: PathBuf, reason: String },

    /// The file's format is newer than the hwloc library in use.
    #[error(
        "{path:?} is in hwloc XML format {version}, which the hwloc library in use cannot read; \
         use a newer hwloc, or export the topology again with the `lstopo` of hwloc 2"
    )]
    UnsupportedFormat { path: PathBuf, version: String },

    /// The file that `HWLOC_XMLFILE` names could not be loaded.
    #[error("HWLOC_XMLFILE: {0}")]
    Environment(Box<Error>),

    /// hwloc could not examine this machine.
    #[error(
        "hwloc cannot examine this machine: {0}; check that /sys is mounted, or use an XML export"
    )]
    Discovery(String),

    /// The text is not a PCI address.
    #[error("{0:?} is not a PCI address such as 0000:c1:00.0")]
    BadAddress(String),
}
