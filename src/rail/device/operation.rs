//! A mapped operation as a worker posts it, and what the rail keeps from one posting to the next.

use std::ops::Range;
use std::sync::{Mutex, OnceLock};

use super::link::Mapping;
use super::table::TableHead;
use crate::device::{Device, Table};
use crate::error::Error;
use crate::plan::{Few, Group, Operation};
use crate::wire::{EngineMetadata, Refusal};

/// Consecutive legs of a transfer whose local memory is on one GPU.
#[derive(Debug)]
pub(crate) struct MappedStretch {
    pub legs: Range<usize>,
    pub bytes: Range<u64>,
    pub pieces: usize,
    pub cache: Mutex<Cache>,
}

/// The rail's state for one stretch. It keeps no mapping alive.
#[derive(Debug, Default)]
pub(crate) struct Cache {
    /// The remote segments of each leg in turn.
    pub(super) remotes: Few<RemoteSegment>,
    /// The link's stamp at which the first `checked` of `remotes` were valid.
    pub(super) stamp: (u64, u64),
    pub(super) checked: usize,
    /// The remaining mappings have been requested from the peer.
    pub(super) has_asked: bool,
    pub(super) needs_kernel: bool,
    pub(super) table: Option<Table>,
    /// Present until the table is uploaded.
    pub(super) head: Option<TableHead>,
}

#[derive(Debug)]
pub(super) struct RemoteSegment {
    pub leg: usize,
    pub segment: u32,
    /// The remote offset, as the leg's pieces count them, at which the segment starts.
    pub start: u64,
    /// Where the segment was last found.
    pub mapping: Mapping,
}

impl RemoteSegment {
    /// Added to a piece's remote offset, with wrapping, to get its address.
    #[inline]
    pub fn base(&self) -> u64 {
        (self.mapping.address as u64).wrapping_sub(self.start)
    }
}

pub(crate) struct MappedLeg<'a> {
    pub group: &'a Group,
    /// The leg's offset in the transfer's bytes.
    pub start: u64,
    /// The address of the local segment.
    pub local: usize,
    /// The remote region's id, and the reason why it can never be mapped, which the rail sets.
    pub region: u64,
    pub unmappable: &'a OnceLock<String>,
}

/// Bytes of one stretch, for our own GPU to move.
pub(crate) struct Mapped<'a> {
    pub operation: Operation,
    pub peer: &'a EngineMetadata,
    pub device: Option<&'a Device>,
    pub stretch: &'a MappedStretch,
    /// Gives one of the transfer's legs by its number.
    pub leg: &'a (dyn Fn(usize) -> MappedLeg<'a> + Sync),
    pub bytes: Range<u64>,
    /// The number of the leg in which `bytes` begin.
    pub first_leg: usize,
    /// The operation waits for none that is not brief.
    pub is_brief: bool,
    /// The transfer has another way, so a slow mapping is given up.
    pub has_fallback: bool,
}

impl<'a> Mapped<'a> {
    /// The stretch's remote segments, none of them found yet.
    pub(super) fn remote_segments(&self) -> Few<RemoteSegment> {
        let mut remotes = Few::with_capacity(self.stretch.legs.len());
        for leg in self.stretch.legs.clone() {
            (self.leg)(leg).group.remote_segments().for_each(|(segment, start)| {
                remotes.push(RemoteSegment { leg, segment, start, mapping: Mapping::default() })
            });
        }
        remotes
    }

    /// The legs that `remotes` belong to, each with its part of them.
    pub(super) fn legs<'b>(
        &self,
        remotes: &'b [RemoteSegment],
    ) -> impl Iterator<Item = (MappedLeg<'a>, &'b [RemoteSegment])> {
        remotes.chunk_by(|a, b| a.leg == b.leg).map(|its| ((self.leg)(its[0].leg), its))
    }

    /// The local address, remote address and length of each of the operation's pieces.
    pub(super) fn pieces(
        &self,
        remotes: &[RemoteSegment],
    ) -> impl Iterator<Item = (usize, usize, usize)> {
        let (bytes, first) = (&self.bytes, remotes.partition_point(|it| it.leg < self.first_leg));
        let legs = self.legs(&remotes[first..]).take_while(|(leg, _)| leg.start < bytes.end);
        legs.flat_map(|(MappedLeg { group, start, local, .. }, remotes)| {
            let span =
                group.span(bytes.start.saturating_sub(start)..group.bytes.min(bytes.end - start));
            group.pieces_with_slots(span).map(move |(piece, slot)| {
                let remote = remotes[slot].base().wrapping_add(piece.remote);
                (local + piece.local as usize, remote as usize, piece.len as usize)
            })
        })
    }

    pub(super) fn refused(&self, refusal: Refusal) -> NotPosted {
        let (peer, reason) = (self.peer.name.clone(), refusal.to_string());
        NotPosted::Failed(Error::Refused { peer, reason })
    }
}

pub(crate) enum NotPosted {
    /// The preparation is making progress; try again later.
    Preparing,
    /// The peer may be the reason; try again later.
    Waiting,
    /// The peer's memory cannot be mapped, for this reason.
    Declined(String),
    Failed(Error),
}
