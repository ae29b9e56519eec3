//! A mapped operation as a worker posts it, and what the rail keeps from one posting to the next.

use std::ops::Range;
use std::sync::{Mutex, OnceLock};

use super::link::Mapping;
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
    /// Where each leg's remote segment was last found.
    pub(super) remotes: Few<Mapping>,
    /// The link's stamp at which the first `checked` of `remotes` were valid.
    pub(super) stamp: (u64, u64),
    pub(super) checked: usize,
    /// The remaining mappings have been requested from the peer.
    pub(super) has_asked: bool,
    pub(super) needs_kernel: bool,
    pub(super) table: Option<Table>,
    /// Until the table is uploaded: the words of its legs, and for each leg whether its rows follow.
    pub(super) head: (Vec<u64>, Vec<bool>),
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
    pub(super) fn legs(&self) -> impl Iterator<Item = MappedLeg<'a>> + Clone {
        self.stretch.legs.clone().map(self.leg)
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
