//! The handle to another engine.

use std::fmt;
use std::sync::Arc;

use super::core::Core;
use super::region::{Region, RemoteRegion};
use super::transfer::Transfer;
use crate::device::{BusyStreams, Stream};
use crate::error::{Error, Result};
use crate::plan::{Operation, Pattern, Piece};
use crate::request::{Job, JobBuilder, LoadedPeer};
use crate::status::Counters;
use crate::wire::{Metadata, RegionMetadata};

const MAX_DESCRIPTORS: usize = 16 << 20;
const MAX_BYTES: usize = 1 << 62;

/// One contiguous piece of a transfer. An empty one moves nothing.
#[derive(Clone, Copy, Debug)]
pub struct Descriptor<'a> {
    /// Our region.
    pub local: &'a Region,
    /// Where the piece starts in our region.
    pub local_offset: usize,
    /// The peer's region.
    pub remote: &'a RemoteRegion,
    /// Where the piece starts in the peer's region.
    pub remote_offset: usize,
    /// The size in bytes.
    pub len: usize,
}

impl Descriptor<'_> {
    #[inline]
    fn lies_within(&self, [local_size, remote_size]: [usize; 2]) -> bool {
        self.local_offset.saturating_add(self.len) <= local_size
            && self.remote_offset.saturating_add(self.len) <= remote_size
    }

    #[inline]
    fn piece(&self) -> Piece {
        let (local, remote) = (self.local_offset as u64, self.remote_offset as u64);
        Piece { local, remote, len: self.len as u64 }
    }
}

/// A [`Pattern`] between two regions.
#[derive(Clone, Copy, Debug)]
pub struct Repeat<'a> {
    /// Our region.
    pub local: &'a Region,
    /// The offset in our region from which the pattern's local offsets count.
    pub local_offset: usize,
    /// The peer's region.
    pub remote: &'a RemoteRegion,
    /// The offset in the peer's region from which the pattern's remote offsets count.
    pub remote_offset: usize,
    /// The pieces.
    pub pattern: &'a Pattern,
}

/// An engine whose metadata we have loaded. It need not have loaded ours.
///
/// Dropping it cancels its transfers, and returns once they move nothing any more. Notifications
/// that were sent still arrive.
pub struct Peer {
    pub(super) core: Arc<Core>,
    pub(super) loaded: Arc<LoadedPeer>,
}

impl Peer {
    /// The name of the peer's engine.
    pub fn name(&self) -> &str {
        &self.loaded.metadata.name
    }

    /// Loads what [`Region::metadata`] gave the peer.
    pub fn load_region(&self, metadata: &[u8]) -> Result<RemoteRegion> {
        self.core.check_not_inherited()?;
        let metadata = RegionMetadata::decode(metadata)?;
        if metadata.instance != self.loaded.metadata.instance {
            let name = self.name();
            return Err(Error::Metadata(format!(
                "the region is not of this instance of {name:?}; export its engine and regions again"
            )));
        }
        Ok(RemoteRegion { instance: metadata.instance, inner: Arc::new(metadata.into()) })
    }

    /// Checks and plans a transfer, which can then be posted any number of times.
    pub fn prepare<'a>(
        &self,
        operation: Operation,
        descriptors: impl IntoIterator<Item = Descriptor<'a>>,
    ) -> Result<Transfer> {
        let descriptors = descriptors.into_iter();
        let expected = descriptors.size_hint().0;
        self.prepare_expecting(operation, descriptors, expected)
    }

    pub(crate) fn prepare_expecting<'a>(
        &self,
        operation: Operation,
        descriptors: impl Iterator<Item = Descriptor<'a>>,
        expected: usize,
    ) -> Result<Transfer> {
        check_count(expected)?;
        self.core.check_not_inherited()?;
        let mut builder = JobBuilder::new(&self.loaded, operation, expected);
        let (mut descriptors, mut total) = (descriptors.fuse().enumerate(), 0usize);
        let mut next = descriptors.next();
        while let Some((index, first)) = next.take() {
            let Descriptor { local, remote, .. } = first;
            let sizes = [local.size(), remote.size()];
            check_count(index + 1)?;
            self.check_owners(local, remote)?;
            if !first.lies_within(sizes) {
                return Err(outside(index, &first));
            }
            // An empty piece's regions may be empty too, and those have no route.
            if first.len == 0 {
                next = descriptors.next();
                continue;
            }
            total = total.saturating_add(first.len);
            check_size(total)?;
            // An invalid descriptor ends this batch, and is refused as the first of the next.
            let batch = std::iter::from_fn(|| {
                let (index, descriptor) = descriptors.next()?;
                let belongs = std::ptr::eq(descriptor.local, local)
                    && std::ptr::eq(descriptor.remote, remote)
                    && descriptor.lies_within(sizes)
                    && index < MAX_DESCRIPTORS
                    && descriptor.len <= MAX_BYTES - total;
                if !belongs {
                    next = Some((index, descriptor));
                    return None;
                }
                total += descriptor.len;
                Some(descriptor.piece())
            });
            let region_pair = builder.join(&local.inner, &remote.inner)?;
            builder.extend(region_pair, [first.piece()]);
            builder.extend(region_pair, batch);
        }
        Ok(Transfer::new(self.core.clone(), builder.finish()))
    }

    /// As [`prepare`](Self::prepare), where each pattern costs its pieces only once, unless it crosses
    /// from one VMM chunk to the next.
    pub fn prepare_repeated<'a>(
        &self,
        operation: Operation,
        repeats: impl IntoIterator<Item = Repeat<'a>>,
    ) -> Result<Transfer> {
        self.core.check_not_inherited()?;
        let mut builder = JobBuilder::new(&self.loaded, operation, 0);
        let (mut count, mut total) = (0, 0usize);
        for (index, repeat) in repeats.into_iter().enumerate() {
            let Repeat { local, local_offset, remote, remote_offset, pattern } = repeat;
            self.check_owners(local, remote)?;
            let [local_end, remote_end] = pattern.ends.map(|end| end as usize);
            if local_offset.saturating_add(local_end) > local.size()
                || remote_offset.saturating_add(remote_end) > remote.size()
            {
                return Err(Error::InvalidArgument(format!(
                    "repeat {index} lies outside a region: its pattern ends {local_end} bytes after offset {local_offset} of {} here, and {remote_end} bytes after offset {remote_offset} of {} there",
                    local.size(),
                    remote.size()
                )));
            }
            (count, total) =
                (count + pattern.pieces.len(), total.saturating_add(pattern.bytes as usize));
            check_count(count).and(check_size(total))?;
            if pattern.bytes > 0 {
                let region_pair = builder.join(&local.inner, &remote.inner)?;
                builder.repeat(region_pair, pattern, [local_offset as u64, remote_offset as u64]);
            }
        }
        Ok(Transfer::new(self.core.clone(), builder.finish()))
    }

    pub(super) fn check_owners(&self, local: &Region, remote: &RemoteRegion) -> Result<()> {
        if !Arc::ptr_eq(&local.core, &self.core) {
            return Err(Error::InvalidArgument("a local region belongs to another engine".into()));
        }
        if remote.instance != self.loaded.metadata.instance {
            return Err(Error::InvalidArgument(format!(
                "a remote region is not one of peer {:?}",
                self.name()
            )));
        }
        Ok(())
    }

    /// Sends a notification of up to 16 MiB, and returns without waiting for it to arrive.
    ///
    /// # Errors
    ///
    /// [`Error::NotificationsFull`] while the peer has no room, and [`Error::PeerLost`] once after
    /// earlier ones could not be delivered. This one has then not been sent.
    pub fn notify(&self, message: &[u8]) -> Result<()> {
        self.core.check_not_inherited()?;
        let note = self.core.seal(message)?;
        self.core.progress.notify(&self.loaded, note)
    }

    /// As [`notify`](Self::notify), but the notification is sent only once `streams` have done all
    /// that has been queued on them so far. Later notifications to this peer do not overtake it.
    pub fn notify_after(&self, streams: &[Stream], message: &[u8]) -> Result<()> {
        self.core.check_not_inherited()?;
        let Some(streams) = BusyStreams::among(streams)? else { return self.notify(message) };
        self.core.progress.notify_after(streams, &self.loaded, self.core.seal(message)?)
    }

    /// The totals of our transfers with this peer.
    pub fn counters(&self) -> Counters {
        // In a forked child, the totals may be locked.
        self.core
            .check_not_inherited()
            .map(|()| self.loaded.state.totals().counters())
            .unwrap_or_default()
    }
}

#[inline]
fn check_count(count: usize) -> Result<()> {
    Error::check_limit("the number of descriptors in a transfer", MAX_DESCRIPTORS, count)
}

#[inline]
fn check_size(total: usize) -> Result<()> {
    Error::check_limit("the size of a transfer in bytes", MAX_BYTES, total)
}

#[cold]
fn outside(index: usize, descriptor: &Descriptor) -> Error {
    let Descriptor { local, local_offset, remote, remote_offset, len } = descriptor;
    Error::InvalidArgument(format!(
        "descriptor {index} lies outside a region: {len} bytes at offset {local_offset} of {} here, and at offset {remote_offset} of {} there",
        local.size(),
        remote.size()
    ))
}

impl Drop for Peer {
    fn drop(&mut self) {
        if self.core.leak_if_inherited(&self.loaded) {
            return;
        }
        let progress = &self.core.progress;
        let was_last = progress.with_control(|control| control.remove_peer(&self.loaded));
        progress.wait_for_control(|control| !control.is_in_use(&self.loaded));
        self.core
            .transposing
            .cancel_all(Job::PEER_REMOVED, |it| Arc::ptr_eq(&it.peer, &self.loaded));
        if let Ok(true) = was_last {
            self.core.importer.forget(self.loaded.metadata.instance);
        }
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "peer {:?}", self.name())
    }
}
