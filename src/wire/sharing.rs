//! What an importer and an exporter of GPU memory say over their socket. Descriptors travel beside it.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{VERSION, WireError};

/// More than any record takes.
pub(crate) const MAX_BYTES: usize = 4096;

/// The first record. It comes with the importer's board, the revocation page, and the pipe for revocations.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub secret: u64,
    /// Tells the importer's process from all others, whatever their namespaces.
    pub process: u64,
}

/// Asks for the chunk under one segment of a region.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Ask {
    pub region: u64,
    pub segment: u32,
    pub runtime: String,
    /// The PCI address of the GPU that is to reach it.
    pub gpu: String,
    /// The importer could not open its IPC handle.
    pub avoids_handle: bool,
    /// The importer was told that it has the chunk already, and has no mapping of it for this GPU.
    pub lacks_chunk: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Answer {
    Chunk {
        /// The same for as long as the importer has been lent a region in this chunk, and never again.
        id: u64,
        len: u64,
        /// Where the segment begins in it.
        offset: u64,
        gpu: String,
        form: Form,
        /// The region's, whatever the importer's metadata says.
        is_read_only: bool,
    },
    NoSuchRegion,
    Refused {
        reason: String,
        is_lasting: bool,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Form {
    /// Within one process.
    Address(u64),
    Ipc(Vec<u8>),
    Fabric(Vec<u8>),
    /// These two come with a descriptor.
    DmaBuf {
        offset: u64,
    },
    Descriptor,
    /// The importer has been sent the chunk, for another region. An export can take a millisecond.
    SentBefore,
}

pub(crate) fn encode(record: &impl Serialize) -> Vec<u8> {
    // Writing plain records to a vector cannot fail.
    postcard::to_extend(record, vec![VERSION]).unwrap_or_default()
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, WireError> {
    match bytes {
        [VERSION, record @ ..] => postcard::from_bytes(record).map_err(|_| WireError::Damaged),
        [other, ..] => Err(WireError::Version(*other)),
        [] => Err(WireError::Damaged),
    }
}
