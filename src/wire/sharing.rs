//! The records on the socket between a GPU importer and exporter. Descriptors are ancillary data.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{VERSION, WireError};

/// An upper bound on a record's size.
pub(crate) const MAX_BYTES: usize = 4096;

/// The first record. It carries the importer's fence page, revocation page and revocation pipe.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub secret: u64,
    /// Identifies the importer's process, across namespaces.
    pub process: u64,
}

/// Asks for the chunk under one segment of a region.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ChunkRequest {
    pub region: u64,
    pub segment: u32,
    pub runtime: String,
    /// The PCI address of the GPU that will access the chunk.
    pub gpu: String,
    /// The importer could not open an IPC handle, and needs another form.
    pub avoids_handle: bool,
    /// The importer got `SentBefore`, but has no mapping of the chunk for this GPU.
    pub lacks_chunk: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ChunkReply {
    Chunk {
        /// Stable while any region in this chunk is exported to the importer, and never reused.
        id: u64,
        len: u64,
        /// The segment's offset in the chunk.
        offset: u64,
        gpu: String,
        form: HandleKind,
        /// The region's real access, whatever the importer's metadata says.
        is_read_only: bool,
    },
    NoSuchRegion,
    Refused {
        reason: String,
        is_permanent: bool,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum HandleKind {
    /// Within one process.
    Address(u64),
    Ipc(Vec<u8>),
    Fabric(Vec<u8>),
    /// This and `Descriptor` come with a file descriptor.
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
