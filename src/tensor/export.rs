//! The metadata of tensors: four bytes of magic, the version, a postcard record, and a CRC-32 of all
//! that.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use super::layout::Layout;
use crate::error::{Error, Result};
use crate::sys::fork::PerProcess;
use crate::sys::sync::lock;

const MAGIC: &[u8] = b"SLRt";
const VERSION: u8 = 1;

/// The metadata of this process's engines that have exported tensors.
static EXPORTERS: PerProcess<Mutex<BTreeSet<Arc<[u8]>>>> = PerProcess::new();

#[derive(Serialize, Deserialize)]
pub(super) struct Export {
    pub engine: Arc<[u8]>,
    pub regions: Vec<Vec<u8>>,
    pub layouts: Vec<Layout>,
}

impl Export {
    pub fn encode(&self) -> Vec<u8> {
        lock(EXPORTERS.get()).insert(self.engine.clone());
        // Writing plain records to a vector cannot fail.
        let mut blob = postcard::to_extend(self, [MAGIC, &[VERSION]].concat()).unwrap_or_default();
        blob.extend(crc32fast::hash(&blob).to_le_bytes());
        blob
    }

    pub fn decode(blob: &[u8]) -> Result<Self> {
        postcard::from_bytes(checked_body(blob)?).map_err(|_| damaged())
    }

    pub fn is_of_this_process(&self) -> bool {
        lock(EXPORTERS.get()).contains(&self.engine)
    }
}

pub(super) fn damaged() -> Error {
    Error::Metadata("it is truncated or was altered on the way; export it again".into())
}

/// Checks the blob's magic, version and CRC, and returns the serialized `Export`.
fn checked_body(blob: &[u8]) -> Result<&[u8]> {
    let refuse = |reason: String| Err(Error::Metadata(reason));
    match (blob.strip_prefix(MAGIC), blob.split_last_chunk()) {
        (None, _) => {
            refuse("it is not the `metadata` of tensors; pass on those bytes, whole".into())
        }
        (Some([VERSION, record @ .., _, _, _, _]), Some((all, crc)))
            if crc32fast::hash(all).to_le_bytes() == *crc =>
        {
            Ok(record)
        }
        (Some([VERSION, ..] | []), _) => Err(damaged()),
        (Some([version, ..]), _) => refuse(format!(
            "it has version {version}, and this release reads {VERSION}; use the same slingrail release on both sides"
        )),
    }
}

/// The metadata of the engine that exported these tensors, for
/// [`Engine::add_peer`](crate::Engine::add_peer).
pub fn engine_of(metadata: &[u8]) -> Result<Vec<u8>> {
    Ok(postcard::take_from_bytes(checked_body(metadata)?).map_err(|_| damaged())?.0)
}
