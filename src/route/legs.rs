//! The parts of a planned transfer, each with its mode and route.

use super::peer_info::{Mode, Route};
use crate::fabric::Tuning;
use crate::plan::Group;

/// A medium transfer is at most this many slices.
const MEDIUM_SLICES: u64 = 8;
/// A piece costs about as much as this many bytes, so many tiny ones are no small transfer.
const PIECE_COST: u64 = 256;

/// Transfers wait only behind those of their own size class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SizeClass {
    /// Posted by the caller, on the fast path and an express lane where it can be.
    Small,
    Medium,
    Large,
}

impl SizeClass {
    pub fn of(bytes: u64, pieces: usize, tuning: &Tuning) -> Self {
        if bytes.max(pieces as u64 * PIECE_COST) <= tuning.small_bytes as u64 {
            Self::Small
        } else if bytes <= MEDIUM_SLICES * tuning.slice_bytes as u64 {
            Self::Medium
        } else {
            Self::Large
        }
    }
}

/// The pieces of a job between one local and one remote registration, with their mode and route. A
/// job's bytes are those of its legs, laid end to end.
#[derive(Debug)]
pub(crate) struct Leg {
    pub group: Group,
    pub start: u64,
    pub mode: Mode,
    pub route: Route,
    /// The local GPU, if mapping is tried first.
    pub mapper: Option<(u8, u32)>,
}

/// Consecutive legs with the same mode and route. A slice never spans two stretches.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stretch {
    pub end: u64,
    pub mode: Mode,
    pub route: Route,
}
