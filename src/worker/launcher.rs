//! Mapped slices on a real GPU: finds the peer's memory, keeps the job's table there, and launches.

use std::ops::Range;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Once};
use std::time::Duration;

use super::launches::{Launched, Launcher, stream_for};
use crate::device::{Device, DeviceError, Mover, TableLeg, Ticket};
use crate::error::{Error, Result};
use crate::plan::{Operation, TinyMap};
use crate::rail::device::{Importer, Link, Lookup, MapError};
use crate::request::{Clock, Job, LocalRegion, MappedStretch, Resident};
use crate::route::Leg;
use crate::sys::blocking::BlockingPool;
use crate::sys::sync::lock;
use crate::sys::warnings::Warnings;
use crate::wire::Refusal;

/// Up to this many pieces, or pieces of this mean size and more, go to the copy engines.
const FEW_PIECES: usize = 2;
const LARGE_PIECE: u64 = 16 << 20;
/// Bounds a worker's turn where there is no kernel.
const MOST_COPY_CALLS: usize = 256;
/// A mapping that takes longer than this counts as waiting for the peer.
const USUAL_MAPPING: Duration = Duration::from_millis(100);
/// The part of the timeout after which a pending mapping is given up.
const TIMEOUT_DIVISOR: u32 = 5;

/// The result of one step of a launch. An `Err` ends the launch early with that outcome.
type Step<T = ()> = std::result::Result<T, Launched>;

struct LaunchStream {
    mover: Mover,
    /// The stream's index in the importer's fence page.
    number: usize,
    tickets: std::collections::VecDeque<Ticket>,
    kernel: Once,
    growth: Option<Receiver<Result<(), DeviceError>>>,
}

pub(crate) struct GpuLauncher {
    device: Device,
    /// Indexed by [`stream_for`]. Empty only during the drop.
    launch_streams: Vec<LaunchStream>,
    importer: Arc<Importer>,
    blocking_pool: BlockingPool,
    warnings: Warnings,
}

impl GpuLauncher {
    /// This call can block on the device.
    pub fn new(
        device: &Device,
        importer: &Arc<Importer>,
        blocking_pool: &BlockingPool,
        warnings: &Warnings,
    ) -> Result<Self> {
        let launch_stream = |_| {
            let ((mover, number), tickets) = (importer.mover(device)?, Default::default());
            Ok(LaunchStream { mover, number, tickets, kernel: Once::new(), growth: None })
        };
        Ok(Self {
            device: device.clone(),
            launch_streams: (0..2).map(launch_stream).collect::<Result<_>>()?,
            importer: importer.clone(),
            blocking_pool: blocking_pool.clone(),
            warnings: warnings.clone(),
        })
    }

    fn decline(&self, reason: &str) -> Launched {
        let reason = format!("GPU memory of a peer on this host cannot be mapped: {reason}");
        self.warnings.once(format!("{reason}; it takes a slower path"));
        Launched::Declined(reason)
    }

    fn on_obstacle(&self, error: MapError, job: &Job, leg: &Leg) -> Launched {
        match error {
            MapError::NoSuchRegion => refused(job, Refusal::NoSuchRegion),
            MapError::NoAnswer => Launched::Declined("the peer's engine cannot be reached".into()),
            MapError::Declined { reason, is_permanent } => {
                let declined = self.decline(&reason);
                if let (Launched::Declined(reason), true) = (&declined, is_permanent) {
                    job.remote(leg).unmappable.get_or_init(|| reason.clone());
                }
                declined
            }
        }
    }

    /// Brings the job's cached mappings of its remote segments up to date.
    fn find(
        &self,
        link: &Link,
        job: &Job,
        legs: &[Leg],
        resident: &mut Resident,
        clock: Clock,
    ) -> Step {
        if resident.stamp != link.stamp() {
            (resident.stamp, resident.checked, resident.has_asked) = (link.stamp(), 0, false);
            resident.remotes.resize(legs.len(), Default::default());
        }
        let look_up = |leg: &Leg| {
            link.look_up(job.remote(leg).id, leg.group.segments.remote_segment, &self.device)
        };
        while let Some(leg) = legs.get(resident.checked) {
            if let Some(reason) = job.remote(leg).unmappable.get() {
                return Err(Launched::Declined(reason.clone()));
            }
            let mapping = match look_up(leg) {
                Lookup::Mapped(mapping)
                    if mapping.is_read_only && job.operation == Operation::Write =>
                {
                    return Err(refused(job, Refusal::ReadOnly));
                }
                Lookup::Mapped(mapping) => mapping,
                Lookup::Failed(error) => return Err(self.on_obstacle(error, job, leg)),
                Lookup::Pending => {
                    if !std::mem::replace(&mut resident.has_asked, true) {
                        legs[resident.checked + 1..].iter().for_each(|leg| drop(look_up(leg)));
                    }
                    let time_limit = clock.timeout / TIMEOUT_DIVISOR;
                    return Err(match link.delay() {
                        delay if delay >= time_limit && !job.has_to_map() => {
                            self.decline(&format!("that has taken over {time_limit:?} so far"))
                        }
                        delay if delay >= USUAL_MAPPING => Launched::Waiting,
                        _ => Launched::Preparing,
                    });
                }
            };
            if std::mem::replace(&mut resident.remotes[resident.checked], mapping) != mapping {
                (resident.table, resident.head) = Default::default();
            }
            resident.needs_kernel |= mapping.needs_kernel;
            resident.checked += 1;
        }
        Ok(())
    }

    /// Returns whether the kernel moves the stretch. If so, the stretch's table is on the device.
    fn ready_kernel(
        &mut self,
        job: &Job,
        stretch: &MappedStretch,
        resident: &mut Resident,
    ) -> Step<bool> {
        let mean = (stretch.bytes.end - stretch.bytes.start) / stretch.pieces as u64;
        if !resident.needs_kernel && (stretch.pieces <= FEW_PIECES || mean >= LARGE_PIECE) {
            return Ok(false);
        }
        let (launch_stream, legs) =
            (&mut self.launch_streams[stream_for(job)], &job.legs[stretch.legs.clone()]);
        match launch_stream.mover.has_kernel() {
            Some(true) => {}
            Some(false) if resident.needs_kernel => return Err(self.decline("there is no kernel")),
            Some(false) => return Ok(false),
            None => {
                let resources = launch_stream.mover.resources.clone();
                launch_stream
                    .kernel
                    .call_once(|| drop(self.blocking_pool.start(move || resources.load_kernel())));
                return Err(Launched::Preparing);
            }
        }
        if resident.table.as_ref().is_some_and(|table| table.is_complete()) {
            return Ok(true);
        }
        if resident.head.0.is_empty() {
            resident.head = table_head(job, legs, resident);
        }
        let (head, has_rows) = &resident.head;
        let rows = legs.iter().zip(has_rows).filter(|(_, has_rows)| **has_rows);
        let parts = [&head[..]].into_iter().chain(rows.map(|(leg, _)| leg.group.words()));
        let table = match &mut resident.table {
            Some(table) => table,
            None => {
                let words = parts.clone().map(<[u64]>::len).sum();
                match launch_stream.mover.take_table(words) {
                    Some(table) => resident.table.insert(table),
                    None => return Err(self.grow(stream_for(job), words)),
                }
            }
        };
        launch_stream.mover.upload(table, parts).map_err(|error| Launched::Failed(error.into()))?;
        if !table.is_complete() {
            return Err(Launched::Preparing);
        }
        resident.head = Default::default();
        Ok(true)
    }

    fn grow(&mut self, stream: usize, words: usize) -> Launched {
        let launch_stream = &mut self.launch_streams[stream];
        match launch_stream.growth.as_ref().map(Receiver::try_recv) {
            Some(Err(mpsc::TryRecvError::Empty)) => {}
            Some(grown) => {
                launch_stream.growth = None;
                if let Ok(Err(error)) = grown {
                    return self.decline(&format!("the GPU has no room for a table: {error}"));
                }
            }
            None => {
                let ((sender, growth), resources) =
                    (mpsc::channel(), launch_stream.mover.resources.clone());
                launch_stream.growth = Some(growth);
                self.blocking_pool.start(move || {
                    let spare = resources.grow(words);
                    let _ = sender.send(spare.as_ref().map(drop).map_err(Clone::clone));
                });
            }
        }
        Launched::Preparing
    }

    /// # Safety
    ///
    /// As for `launch`.
    unsafe fn try_launch(&mut self, job: &Job, bytes: Range<u64>, clock: Clock) -> Step<u64> {
        let stretch = job.mapped_at(bytes.start).ok_or(Launched::Waiting)?;
        let (legs, resident) = (&job.legs[stretch.legs.clone()], &mut *lock(&stretch.resident));
        let link = self.importer.link_to(&job.peer.metadata);
        let link = link.map_err(|error| self.on_obstacle(error, job, &legs[0]))?;
        self.find(&link, job, legs, resident, clock)?;
        let has_table = self.ready_kernel(job, stretch, resident)?;

        let LaunchStream { mover, number, tickets, .. } = &mut self.launch_streams[stream_for(job)];
        if !link.claim(*number, mover.next_ticket(), resident.stamp) {
            return Err(Launched::Waiting);
        }
        let (reads, mut end) = (job.operation == Operation::Read, bytes.end);
        // SAFETY: the caller vouches for the local side, and the claim keeps the remote one mapped.
        let ticket = unsafe {
            match resident.table.as_ref().filter(|_| has_table) {
                Some(table) => mover.launch(table, legs.len(), bytes, reads),
                None => {
                    end = bytes.start;
                    let pieces = pieces(job, stretch, resident, bytes).take(MOST_COPY_CALLS);
                    mover.copy(pieces.map(|(local, remote, len)| {
                        end += len as u64;
                        if reads { (local, remote, len) } else { (remote, local, len) }
                    }))
                }
            }
        };
        tickets.push_back(ticket.map_err(|error| Launched::Failed(error.into()))?);
        Ok(end)
    }
}

fn refused(job: &Job, refusal: Refusal) -> Launched {
    Launched::Failed(Error::Refused { peer: job.peer.name(), reason: refusal.to_string() })
}

fn local_address(job: &Job, leg: &Leg) -> usize {
    job.local(leg).segment(leg.group.segments.local_segment).map_or(0, |segment| segment.address)
}

/// The local address, remote address and length of each piece among `bytes`.
fn pieces(
    job: &Job,
    stretch: &MappedStretch,
    resident: &Resident,
    bytes: Range<u64>,
) -> impl Iterator<Item = (usize, usize, usize)> {
    (job.leg_at(bytes.start)..=job.leg_at(bytes.end - 1)).flat_map(move |number| {
        let (leg, remote) = (&job.legs[number], resident.remotes[number - stretch.legs.start]);
        let (start, end) = (bytes.start.saturating_sub(leg.start), bytes.end - leg.start);
        let (local, span) =
            (local_address(job, leg), leg.group.span(start..end.min(leg.group.bytes)));
        leg.group.pieces(span).map(move |piece| {
            let remote = remote.address.wrapping_add(piece.remote as usize);
            (local + piece.local as usize, remote, piece.len as usize)
        })
    })
}

/// The words of a table's legs, and for each whether its rows have to follow.
fn table_head(job: &Job, legs: &[Leg], resident: &Resident) -> (Vec<u64>, Vec<bool>) {
    let (mut words, mut has_rows) = (Vec::new(), Vec::new());
    let (mut next_rows, mut known) = (legs.len() * TableLeg::WORDS, TinyMap::default());
    for (leg, remote) in legs.iter().zip(&resident.remotes) {
        let (group, rows_before) = (&leg.group, next_rows);
        // Legs that share their rows share them on the device too.
        let (rows, [first, gaps]) = known.get_or_insert_with(group.words().as_ptr(), || {
            let strides = group.strides();
            next_rows += if strides.is_none() { group.words().len() } else { 0 };
            (strides.is_none().then_some(rows_before), strides.unwrap_or_default())
        });
        let bases = [local_address(job, leg) as u64, remote.address as u64];
        let [local, remote] = [0, 1]
            .map(|side| bases[side].wrapping_add(group.origin[side]).wrapping_add(first[side]));
        let (start, end, pieces) = (leg.start, leg.start + group.bytes, group.piece_count() as u64);
        words.extend(TableLeg { local, remote, start, end, pieces, rows, gaps }.words());
        has_rows.push(next_rows > rows_before);
    }
    (words, has_rows)
}

impl Launcher for GpuLauncher {
    fn serves(&self, region: &LocalRegion) -> bool {
        region.device.as_ref() == Some(&self.device)
    }

    unsafe fn launch(&mut self, job: &Job, bytes: Range<u64>, clock: Clock) -> Launched {
        // SAFETY: the caller's promise.
        unsafe { self.try_launch(job, bytes, clock) }
            .map_or_else(|instead| instead, Launched::Until)
    }

    fn poll(&mut self, stream: usize) -> Option<Result<(), DeviceError>> {
        let LaunchStream { mover, tickets, .. } = &mut self.launch_streams[stream];
        let is_done = mover.is_done(*tickets.front()?);
        (!matches!(is_done, Ok(false))).then(|| {
            tickets.pop_front();
            // Exporters wait for the last ticket, and each launch has to fail by itself first.
            is_done.map(drop).inspect_err(|_| _ = tickets.is_empty().then(|| mover.give_up()))
        })
    }
}

impl Drop for GpuLauncher {
    /// Freeing waits for every stream of the device, the model's included.
    fn drop(&mut self) {
        let launch_streams = std::mem::take(&mut self.launch_streams);
        self.blocking_pool.start(move || drop(launch_streams));
    }
}
