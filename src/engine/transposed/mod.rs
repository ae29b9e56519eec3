//! Transfers whose items lie in different orders on the two sides.
//!
//! The bytes travel in the peer's order, by ordinary transfers to or from buffers of ours. A few threads
//! take one block at a time, and transpose it between their buffer and the tensor. So the peer does
//! nothing special, and the transposing of one block overlaps the travel of the next.

mod block;
mod buffers;
mod queue;
mod threads;

use std::collections::HashMap;
use std::sync::Arc;

use self::block::Block;
pub(super) use self::threads::Transposing;
use super::peer::Peer;
use super::region::{Region, RemoteRegion};
use super::transfer::Transfer;
use crate::error::{Error, Result};
use crate::plan::Strided;
use crate::request::JobBuilder;

/// The plan of a transposing transfer.
pub(super) struct Steps {
    blocks: Vec<Block>,
    /// The pieces that lie alike on both sides.
    plain: Option<Transfer>,
}

impl Peer {
    /// Whether items of `local` can be transposed, which on a GPU takes a kernel.
    pub(crate) fn can_transpose(&self, local: &Region) -> bool {
        let load = |device| self.core.transposing.buffers.load_kernel(device).is_some();
        self.core.check_not_inherited().is_ok() && local.device().is_none_or(load)
    }

    /// Makes one transfer of `plain` and the strided items, whose local regions all `can_transpose`.
    pub(crate) fn with_transposed<'a>(
        &self,
        plain: Transfer,
        all: impl Iterator<Item = (&'a Region, &'a RemoteRegion, Strided)>,
    ) -> Result<Transfer> {
        let mut builder = JobBuilder::new(&self.loaded, plain.job.operation, 0);
        let (mut blocks, mut bytes) = (Vec::new(), plain.size());
        for (local, remote, items) in all {
            self.check_owners(local, remote)?;
            if !items.lies_within([local.size(), remote.size()]) {
                return Err(Error::InvalidArgument("a tensor's strides leave its region".into()));
            }
            builder.join(&local.inner, &remote.inner)?;
            bytes = bytes.saturating_add(items.bytes());
            // An expanded source can stand for any number of bytes, and each block takes memory.
            Error::check_limit("the size of a transposing transfer in bytes", 1 << 42, bytes)?;
            block::add(&mut blocks, &local.inner, &remote.inner, items);
        }
        let mut counts = HashMap::<_, usize>::new();
        blocks
            .iter()
            .filter_map(Block::device)
            .for_each(|gpu| *counts.entry(gpu).or_default() += 1);
        for (gpu, count) in counts {
            self.core.transposing.buffers.reserve(&self.core, gpu, count)?;
        }
        // This job is never started. It has the regions, and the state of the latest posting.
        let mut job = builder.finish();
        if let Some(job) = Arc::get_mut(&mut job) {
            (job.bytes, job.pieces) = (bytes as u64, plain.job.pieces + blocks.len());
        }
        let steps = Steps { blocks, plain: (plain.size() > 0).then_some(plain) };
        Ok(Transfer { core: self.core.clone(), job, steps: Some(steps.into()) })
    }
}
