//! Copies between registered memory and message buffers: by the CPU at once, or by a GPU later.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::io::Port;
use super::peer::OperationKey;
use crate::device::{Copier, Device, DeviceError, Extent, Ticket};
use crate::rail::Buffer;
use crate::sys::scatter;

/// Whose copy it is.
#[derive(Clone, Copy)]
pub(super) enum Party {
    Initiator { peer: u64, operation: OperationKey },
    Target { visitor: u64, epoch: u64, operation: u64 },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    /// From memory to the buffer, which is then to be sent.
    Gather,
    /// From the buffer, which was received, to memory.
    Scatter,
}

#[derive(Clone, Copy)]
pub(super) struct Errand {
    pub party: Party,
    pub direction: Direction,
    pub port: Port,
}

pub(super) struct Copied {
    pub errand: Errand,
    /// Absent if the GPU hangs and may yet write to it.
    pub buffer: Option<Buffer>,
    pub error: Option<DeviceError>,
}

struct Gpu {
    device: Device,
    copier: Copier,
    pending: VecDeque<(Ticket, Instant, Errand, Buffer)>,
}

#[derive(Default)]
pub(super) struct Staging {
    gpus: Vec<Gpu>,
}

impl Staging {
    pub fn serves(&self, device: &Device) -> bool {
        self.gpus.iter().any(|gpu| gpu.device == *device)
    }

    pub fn add(&mut self, device: Device, copier: Copier) {
        if !self.serves(&device) {
            self.gpus.push(Gpu { device, copier, pending: VecDeque::new() });
        }
    }

    /// Copies between `extents` and the buffer's bytes from `offset` on. Gives the result if it is
    /// there at once; otherwise `poll` does.
    ///
    /// # Safety
    ///
    /// The extents lie in one registered region of `device`, which stays so until the result is given
    /// or `settle` has returned. Their total is the number of bytes after `offset`.
    pub unsafe fn copy(
        &mut self,
        errand: Errand,
        device: Option<&Device>,
        extents: &[Extent],
        mut buffer: Buffer,
        offset: usize,
        now: Instant,
    ) -> Option<Copied> {
        let packed = &mut buffer.bytes_mut()[offset..];
        let Some(device) = device else {
            let pieces = extents.iter().map(|extent| (extent.address, extent.len));
            // SAFETY: the caller's promise.
            unsafe {
                match errand.direction {
                    Direction::Gather => scatter::gather(pieces, packed),
                    Direction::Scatter => scatter::scatter(packed, pieces),
                }
            }
            return Some(Copied { errand, buffer: Some(buffer), error: None });
        };
        let packed = packed.as_mut_ptr();
        let Some(gpu) = self.gpus.iter_mut().find(|gpu| gpu.device == *device) else {
            return Some(Copied {
                errand,
                buffer: Some(buffer),
                error: Some(DeviceError::invalid("staging is off")),
            });
        };
        buffer.arena.pin_for(device);
        // SAFETY: the caller's promise, and we hold the buffer until the ticket is done.
        let started = unsafe {
            match errand.direction {
                Direction::Gather => gpu.copier.gather(extents, packed),
                Direction::Scatter => gpu.copier.scatter(packed, extents),
            }
        };
        match started {
            Ok(ticket) => gpu.pending.push_back((ticket, now, errand, buffer)),
            Err(error) => return Some(Copied { errand, buffer: Some(buffer), error: Some(error) }),
        }
        None
    }

    /// The next copy that has ended.
    pub fn poll(&mut self, now: Instant, timeout: Duration) -> Option<Copied> {
        self.gpus.iter_mut().find_map(|gpu| {
            let &(ticket, started, errand, _) = gpu.pending.front()?;
            let (error, hangs) = match gpu.copier.is_done(ticket) {
                Ok(false) if now - started < timeout => return None,
                Ok(false) => {
                    (Some(DeviceError::TimedOut { device: gpu.device.clone(), timeout }), true)
                }
                done => (done.err(), false),
            };
            let mut buffer = gpu.pending.pop_front().map(|(.., buffer)| buffer);
            std::mem::forget(buffer.take_if(|_| hangs));
            Some(Copied { errand, buffer, error })
        })
    }

    /// When the oldest copy that is under way began.
    pub fn busy_since(&self) -> Option<Instant> {
        self.gpus.iter().filter_map(|gpu| Some(gpu.pending.front()?.1)).min()
    }

    /// Waits until no copy that has been started touches memory any more.
    pub fn settle(&mut self, timeout: Duration) {
        for gpu in self.gpus.iter_mut().filter(|gpu| !gpu.pending.is_empty()) {
            gpu.copier
                .wait(timeout)
                .unwrap_or_else(|error| tracing::error!("staged copies may still run: {error}"));
        }
    }
}
