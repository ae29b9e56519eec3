//! The part of a job that one of our GPUs can move by itself, once the peer's memory is mapped.

use std::ops::Range;
use std::sync::Mutex;

use crate::device::Table;
use crate::plan::Few;
use crate::rail::device::Mapping;

/// Consecutive legs whose local memory is on one GPU.
#[derive(Debug)]
pub(crate) struct MappedStretch {
    pub legs: Range<usize>,
    pub bytes: Range<u64>,
    pub pieces: usize,
    pub resident: Mutex<Resident>,
}

/// State that is cached from one posting to the next. It keeps no mapping alive.
#[derive(Debug, Default)]
pub(crate) struct Resident {
    /// Where each leg's remote segment was last found.
    pub remotes: Few<Mapping>,
    /// The link's stamp at which the first `checked` of `remotes` were valid.
    pub stamp: (u64, u64),
    pub checked: usize,
    /// The remaining mappings have been requested from the peer.
    pub has_asked: bool,
    pub needs_kernel: bool,
    pub table: Option<Table>,
    /// Until the table is uploaded: the words of its legs, and for each leg whether its rows follow.
    pub head: (Vec<u64>, Vec<bool>),
}
