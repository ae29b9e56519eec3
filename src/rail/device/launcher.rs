//! One GPU's half of the device rail: finds the peer's memory, keeps a table of the pieces on the GPU,
//! launches, and reports each launch's end.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use super::importer::Importer;
use super::link::{Link, Lookup, MapError};
use super::operation::{Cache, Mapped, MappedLeg, NotPosted, RemoteSegment};
use super::pages::wait_until;
use super::stall_timer::StallTimer;
use super::table::TableHead;
use crate::device::{Device, DeviceError, Mover, Ticket};
use crate::error::Result;
use crate::plan::Operation;
use crate::rail::{Event, Token};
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

struct LaunchStream {
    mover: Mover,
    /// The stream's index in the importer's fence page.
    number: usize,
    in_flight: VecDeque<(Ticket, Token)>,
    stall_timer: StallTimer,
    kernel: Once,
    growth: Option<Receiver<Result<(), DeviceError>>>,
}

pub(crate) struct Launcher {
    device: Device,
    /// Indexed by [`Mapped::is_brief`]. Empty only during the drop.
    launch_streams: Vec<LaunchStream>,
    importer: Arc<Importer>,
    blocking_pool: BlockingPool,
    warnings: Warnings,
    /// How long a transfer may go without progress.
    timeout: Duration,
}

impl Launcher {
    /// This call can block on the device.
    pub fn new(
        device: &Device,
        importer: &Arc<Importer>,
        blocking_pool: &BlockingPool,
        warnings: &Warnings,
        timeout: Duration,
    ) -> Result<Self> {
        let launch_stream = |_| {
            let ((mover, number), (in_flight, stall_timer)) =
                (importer.mover(device)?, Default::default());
            Ok(LaunchStream {
                mover,
                number,
                in_flight,
                stall_timer,
                kernel: Once::new(),
                growth: None,
            })
        };
        Ok(Self {
            device: device.clone(),
            launch_streams: (0..2).map(launch_stream).collect::<Result<_>>()?,
            importer: importer.clone(),
            blocking_pool: blocking_pool.clone(),
            warnings: warnings.clone(),
            timeout,
        })
    }

    fn decline(&self, reason: &str) -> NotPosted {
        let reason = format!("GPU memory of a peer on this host cannot be mapped: {reason}");
        self.warnings.once(format!("{reason}; it takes a slower path"));
        NotPosted::Declined(reason)
    }

    fn on_obstacle(&self, error: MapError, mapped: &Mapped, leg: &MappedLeg) -> NotPosted {
        match error {
            MapError::NoSuchRegion => mapped.refused(Refusal::NoSuchRegion),
            MapError::NoAnswer => NotPosted::Declined("the peer's engine cannot be reached".into()),
            MapError::Declined { reason, is_permanent } => {
                let declined = self.decline(&reason);
                if let (NotPosted::Declined(reason), true) = (&declined, is_permanent) {
                    leg.unmappable.get_or_init(|| reason.clone());
                }
                declined
            }
        }
    }

    /// Brings the cached mappings of the stretch's remote segments up to date.
    fn find(&self, link: &Link, mapped: &Mapped, cache: &mut Cache) -> Result<(), NotPosted> {
        if cache.stamp != link.stamp() {
            (cache.stamp, cache.checked, cache.has_asked) = (link.stamp(), 0, false);
        }
        if cache.remotes.is_empty() {
            cache.remotes = mapped.remote_segments();
        }
        let look_up = |remote: &RemoteSegment| {
            link.look_up((mapped.leg)(remote.leg).region, remote.segment, &self.device)
        };
        while let Some(remote) = cache.remotes.get(cache.checked) {
            let leg = &(mapped.leg)(remote.leg);
            if let Some(reason) = leg.unmappable.get() {
                return Err(NotPosted::Declined(reason.clone()));
            }
            let mapping = match link.look_up(leg.region, remote.segment, &self.device) {
                Lookup::Mapped(mapping)
                    if mapping.is_read_only && mapped.operation == Operation::Write =>
                {
                    return Err(mapped.refused(Refusal::ReadOnly));
                }
                Lookup::Mapped(mapping) => mapping,
                Lookup::Failed(error) => return Err(self.on_obstacle(error, mapped, leg)),
                Lookup::Pending => {
                    if !std::mem::replace(&mut cache.has_asked, true) {
                        cache.remotes[cache.checked + 1..].iter().for_each(|it| drop(look_up(it)));
                    }
                    let time_limit = self.timeout / TIMEOUT_DIVISOR;
                    return Err(match link.delay() {
                        delay if delay >= time_limit && mapped.has_fallback => {
                            self.decline(&format!("that has taken over {time_limit:?} so far"))
                        }
                        delay if delay >= USUAL_MAPPING => NotPosted::Waiting,
                        _ => NotPosted::Preparing,
                    });
                }
            };
            if std::mem::replace(&mut cache.remotes[cache.checked].mapping, mapping) != mapping {
                (cache.table, cache.head) = Default::default();
            }
            cache.needs_kernel |= mapping.needs_kernel;
            cache.checked += 1;
        }
        Ok(())
    }

    /// Returns whether the kernel moves the stretch. If so, the stretch's table is on the device.
    fn ready_kernel(&mut self, mapped: &Mapped, cache: &mut Cache) -> Result<bool, NotPosted> {
        let (stretch, stream) = (mapped.stretch, usize::from(mapped.is_brief));
        let mean = (stretch.bytes.end - stretch.bytes.start) / stretch.pieces as u64;
        if !cache.needs_kernel && (stretch.pieces <= FEW_PIECES || mean >= LARGE_PIECE) {
            return Ok(false);
        }
        let launch_stream = &mut self.launch_streams[stream];
        match launch_stream.mover.has_kernel() {
            Some(true) => {}
            Some(false) if cache.needs_kernel => return Err(self.decline("there is no kernel")),
            Some(false) => return Ok(false),
            None => {
                let resources = launch_stream.mover.resources.clone();
                launch_stream
                    .kernel
                    .call_once(|| drop(self.blocking_pool.start(move || resources.load_kernel())));
                return Err(NotPosted::Preparing);
            }
        }
        if cache.table.as_ref().is_some_and(|table| table.is_complete()) {
            return Ok(true);
        }
        let head = cache.head.get_or_insert_with(|| TableHead::new(mapped, &cache.remotes));
        let table = match &mut cache.table {
            Some(table) => table,
            None => match launch_stream.mover.take_table(head.words) {
                Some(table) => cache.table.insert(table),
                None => return Err(self.grow(stream, head.words)),
            },
        };
        let fill = |first, room: &mut [u64]| head.write(mapped, &cache.remotes, first, room);
        launch_stream.mover.upload(table, fill).map_err(|error| NotPosted::Failed(error.into()))?;
        if !table.is_complete() {
            return Err(NotPosted::Preparing);
        }
        cache.head = None;
        Ok(true)
    }

    fn grow(&mut self, stream: usize, words: usize) -> NotPosted {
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
        NotPosted::Preparing
    }

    pub fn serves(&self, mapped: &Mapped) -> bool {
        mapped.device == Some(&self.device)
    }

    /// # Safety
    ///
    /// As for [`crate::rail::Rail::post_mapped`], and this launcher serves the operation.
    pub unsafe fn post(&mut self, mapped: &Mapped, token: Token) -> Result<u64, NotPosted> {
        let cache = &mut *lock(&mapped.stretch.cache);
        let link = self.importer.link_to(mapped.peer).map_err(|error| {
            self.on_obstacle(error, mapped, &(mapped.leg)(mapped.stretch.legs.start))
        })?;
        self.find(&link, mapped, cache)?;
        let has_table = self.ready_kernel(mapped, cache)?;

        let LaunchStream { mover, number, in_flight, .. } =
            &mut self.launch_streams[usize::from(mapped.is_brief)];
        if !link.claim(*number, mover.next_ticket(), cache.stamp) {
            return Err(NotPosted::Waiting);
        }
        let (reads, bytes) = (mapped.operation == Operation::Read, mapped.bytes.clone());
        let mut end = bytes.end;
        // SAFETY: the caller vouches for the local side, and the claim keeps the remote one mapped.
        let ticket = unsafe {
            match cache.table.as_ref().filter(|_| has_table) {
                Some(table) => mover.launch(table, mapped.stretch.legs.len(), bytes, reads),
                None => {
                    end = bytes.start;
                    let pieces = mapped.pieces(&cache.remotes).take(MOST_COPY_CALLS);
                    mover.copy(pieces.map(|(local, remote, len)| {
                        end += len as u64;
                        if reads { (local, remote, len) } else { (remote, local, len) }
                    }))
                }
            }
        };
        in_flight.push_back((ticket.map_err(|error| NotPosted::Failed(error.into()))?, token));
        Ok(end)
    }

    /// Reports the launches that have ended. Returns whether another will probably end soon.
    #[inline]
    pub fn poll(&mut self, now: Instant, events: &mut Vec<Event>) -> bool {
        let busy = self.launch_streams.iter_mut().filter(|stream| !stream.in_flight.is_empty());
        busy.fold(false, |is_soon, stream| is_soon | stream.poll(now, self.timeout, events))
    }
}

impl LaunchStream {
    fn poll(&mut self, now: Instant, timeout: Duration, events: &mut Vec<Event>) -> bool {
        while let Some(&(ticket, token)) = self.in_flight.front() {
            events.push(match self.mover.is_done(ticket) {
                Ok(true) => Event::Completed { token, result: Ok(()) },
                Ok(false) => {
                    self.stall_timer.go_on(now, timeout);
                    return self.stall_timer.is_short(now);
                }
                Err(error) => {
                    // Exporters wait for the last ticket, and each launch has to fail by itself first.
                    if self.in_flight.len() == 1 {
                        self.mover.give_up();
                    }
                    Event::Failed { token, error: Box::new(error.into()) }
                }
            });
            self.in_flight.pop_front();
            self.stall_timer = StallTimer::default();
        }
        false
    }
}

impl Drop for Launcher {
    /// Blocks until the launches have ended, however long that takes, since none can be stopped.
    fn drop(&mut self) {
        wait_until(|_| {
            self.poll(Instant::now(), &mut Vec::new());
            self.launch_streams.iter().all(|stream| stream.in_flight.is_empty())
        });
        // Freeing waits for every stream of the device, the model's included.
        let launch_streams = std::mem::take(&mut self.launch_streams);
        self.blocking_pool.start(move || drop(launch_streams));
    }
}
