//! The metadata that an engine exports about itself and its regions.
//!
//! A blob is four bytes of magic, the version, a postcard record, and a CRC-32 of all that.

use std::net::SocketAddr;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{VERSION, WireError};

/// The most rails that an engine has, so that a set of them is one word.
pub(crate) const MAX_RAILS: usize = 64;
pub(crate) const MAX_LISTEN_ADDRESSES: usize = 56;
pub(crate) const MAX_PEERS: usize = 65_536;
pub(crate) const MAX_NAME_BYTES: usize = 4096;

pub(crate) trait Metadata: Serialize + DeserializeOwned {
    const MAGIC: [u8; 4];
    const DESCRIPTION: &'static str;

    fn is_sound(&self) -> bool;

    fn encode(&self) -> Vec<u8> {
        let head = [&Self::MAGIC[..], &[VERSION]].concat();
        // Writing plain records to a vector cannot fail.
        let mut blob = postcard::to_extend(self, head).unwrap_or_default();
        blob.extend(crc32fast::hash(&blob).to_le_bytes());
        blob
    }

    fn decode(blob: &[u8]) -> Result<Self, WireError> {
        match *blob.strip_prefix(&Self::MAGIC).ok_or(WireError::Foreign(Self::DESCRIPTION))? {
            [VERSION, ..] | [] => {}
            [other, ..] => return Err(WireError::Version(other)),
        }
        let (checked, crc) = blob.split_last_chunk().ok_or(WireError::Damaged)?;
        let record = checked
            .get(Self::MAGIC.len() + 1..)
            .filter(|_| crc32fast::hash(checked).to_le_bytes() == *crc);
        match record.map(postcard::take_from_bytes::<Self>) {
            Some(Ok((metadata, []))) if metadata.is_sound() => Ok(metadata),
            _ => Err(WireError::Damaged),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct EngineMetadata {
    pub name: String,
    /// Random, so that a restarted process is never mistaken for its predecessor.
    pub instance: u64,
    /// Proves, in each request, that its sender holds this metadata.
    pub secret: u64,
    pub notification_limit: u64,
    pub rails: Vec<RailAddress>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RailAddress {
    /// Only rails of one provider can be joined.
    pub provider: String,
    /// Rails with the same network are known to reach each other: a subnet, or a VNI.
    pub network: String,
    /// The endpoint's name. Empty if the rail has listen addresses.
    pub endpoint: Vec<u8>,
    /// The token that a peer has to present to open a link.
    pub token: u64,
    /// The largest message that the rail receives.
    pub message_bytes: u32,
    /// Rails with the same number are streams on one NIC, and fail together.
    pub nic: u8,
    /// The rail is reserved for small transfers and control messages.
    pub express: bool,
    /// Identifies the network stack: equal for rails that share interfaces. Zero if irrelevant.
    pub stack: u64,
    pub listen_addresses: Vec<ListenAddress>,
}

/// Where a rail accepts connections. The streams on one interface share their addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ListenAddress {
    pub at: SocketAddr,
    pub kind: ListenKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ListenKind {
    Rail,
    /// Tried when no other address answers.
    Standby,
    /// A NAT router's address, which maps to one of the others.
    Advertised,
}

/// The least that a rail may state as its largest message.
pub(crate) const MIN_MESSAGE_BYTES: u32 = 1024;

impl Metadata for EngineMetadata {
    const MAGIC: [u8; 4] = *b"SLRe";
    const DESCRIPTION: &'static str = "a slingrail engine's metadata";

    fn is_sound(&self) -> bool {
        self.name.len() <= MAX_NAME_BYTES
            && self.rails.len() <= MAX_RAILS
            && self.rails.iter().all(|rail| rail.message_bytes >= MIN_MESSAGE_BYTES)
            && self.rails.iter().all(|rail| rail.listen_addresses.len() <= MAX_LISTEN_ADDRESSES)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RegionMetadata {
    pub instance: u64,
    /// Random, so that it never names a later registration of the same addresses.
    pub id: u64,
    pub address: u64,
    pub kind: RegionKind,
    /// The region's nearest rails, as a mask of indexes into the engine's metadata.
    pub near: u64,
    /// The rails on which the region is registered.
    pub rails: u64,
    /// The rails on which small pieces can be packed without leaving the GPU.
    pub bounce_pools: u64,
    /// Where each segment ends, as an offset.
    pub segment_bounds: Vec<u64>,
    /// For each segment in turn, one key for each of `rails`.
    pub keys: Vec<RemoteKey>,
    /// Lets an initiator refuse a write early. The owner does not rely on that.
    pub is_read_only: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum RegionKind {
    Host,
    Gpu {
        /// The owner allows staging through host buffers.
        may_stage: bool,
        /// Peers on the same host may map the region.
        may_map: bool,
    },
    /// Host memory of which some cannot be written.
    WriteProtected,
}

/// The rkey and base address by which one rail reaches one segment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RemoteKey {
    pub key: u64,
    /// The RMA address of the segment's first byte.
    pub origin: u64,
}

/// No address space is larger, and sums of such numbers cannot overflow.
const ADDRESS_LIMIT: u64 = 1 << 62;

impl RemoteKey {
    pub fn is_sound(&self) -> bool {
        self.origin < ADDRESS_LIMIT
    }
}

impl Metadata for RegionMetadata {
    const MAGIC: [u8; 4] = *b"SLRr";
    const DESCRIPTION: &'static str = "a slingrail region's metadata";

    fn is_sound(&self) -> bool {
        self.segment_bounds.iter().chain([&self.address]).all(|&number| number < ADDRESS_LIMIT)
            && self.keys.iter().all(RemoteKey::is_sound)
            && [0].iter().chain(&self.segment_bounds).is_sorted_by(|a, b| a < b)
            && self.keys.len() == self.segment_bounds.len() * self.rails.count_ones() as usize
    }
}
