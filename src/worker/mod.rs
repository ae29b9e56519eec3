//! The data plane. A worker owns some rails, posts the slices that the control plane gives it, and
//! serves the remote initiators that it admits. Any one thread at a time may run a worker.

mod gpu;
mod launcher;
mod launches;
mod outgoing;
mod ports;
mod serving;
mod staging;
mod stall_timer;

use std::os::fd::RawFd;
use std::time::{Duration, Instant};

pub(crate) use self::gpu::StreamCopies;
pub(crate) use self::launcher::GpuLauncher;
pub(crate) use self::launches::Launcher;
#[cfg(any(test, fuzzing))]
pub(crate) use self::launches::{Launched, stream_for};
use self::outgoing::Outgoing;
use self::ports::Ports;
use self::serving::{FETCH, Serving};
pub(crate) use self::staging::GpuCopies;
use self::staging::{CopyOwner, Staging};
use crate::rail::{Event, MessageBuffer, Opened, Rail};
use crate::request::Clock;
use crate::request::{Command, Port, WorkerEvent};
use crate::sys::logging;
use crate::wire::{Body, Credentials, HEAD_BYTES, Head, Reply};

/// What a worker needs for one GPU.
pub(crate) enum GpuResource {
    Copies(Box<dyn GpuCopies>),
    Launcher(Box<dyn Launcher>),
}

pub(crate) struct Worker {
    /// Declared before the rails, so that its copies end before their buffers go.
    staging: Staging,
    ports: Ports,
    outgoing: Outgoing,
    serving: Serving,
    clock: Clock,
    /// For each rail, the events that have been polled and not yet handled.
    events: Vec<Vec<Event>>,
    reports: Vec<WorkerEvent>,
}

impl Worker {
    /// Divides the rails among the workers that their attributes name, and returns those in order.
    pub fn share(
        mut rails: Vec<Opened>,
        own: Credentials,
        clock: Clock,
    ) -> impl Iterator<Item = Self> {
        let last = rails.iter().map(|opened| opened.attributes.worker).max().unwrap_or(0);
        (0..=last).map(move |number| {
            let its = rails.extract_if(.., |opened| opened.attributes.worker == number);
            let (message_bytes, rails): (_, Vec<_>) =
                its.map(|opened| (opened.attributes.tuning.message_bytes, opened.rail)).unzip();
            Self {
                staging: Staging::default(),
                events: rails.iter().map(|_| Vec::new()).collect(),
                ports: Ports::new(number, rails),
                outgoing: Outgoing::new(own.instance, clock.now),
                serving: Serving::new(own, message_bytes, clock.now),
                clock,
                reports: Vec::new(),
            }
        })
    }

    pub fn equip(&mut self, resource: GpuResource) {
        match resource {
            GpuResource::Copies(copies) => self.staging.equip(copies),
            GpuResource::Launcher(launcher) => self.outgoing.launches.equip(launcher),
        }
    }

    pub fn tick(&mut self, now: Instant) {
        self.clock.tick(now);
    }

    /// Polls the rails for events, which `act` handles. Returns whether anything happened.
    ///
    /// Commands are handled in between, since a message can name a region that has just been exposed.
    pub fn listen(&mut self) -> bool {
        let rails = self.ports.rails.iter_mut().zip(&mut self.events);
        rails.fold(false, |active, (rail, events)| {
            active | rail.poll(self.clock.now, events) | !events.is_empty()
        })
    }

    pub fn handle(&mut self, command: Command) {
        let Self { outgoing, serving, ports, .. } = self;
        match command {
            Command::Open { opening, peer_info, epoch } => {
                outgoing.open(opening, peer_info, epoch, ports)
            }
            Command::Close(opening) => {
                // Another worker may have seen the peer exit before we polled its last acknowledgement.
                if let Some(Port { place, .. }) = outgoing.port_of(opening) {
                    ports.rails[place].poll(self.clock.now, &mut self.events[place]);
                }
                outgoing.close(opening, ports);
            }
            Command::Move { on, slice } => outgoing.accept(on, slice),
            Command::Halt(slice) => outgoing.halt(slice),
            Command::Send { on, body, tail } => outgoing.send(on, body, tail, ports),
            Command::Reprobe { on, probe } => outgoing.reprobe(on, probe, ports),
            Command::SetRmaTarget { on, target } => {
                if let Some(port) = outgoing.port_of(on) {
                    ports.rail(port).set_rma_target(port.link, target);
                }
            }
            Command::LinkStats(opening) => outgoing.link_stats(opening, ports),
            Command::Answer { port, mut head, tail } => {
                if let Body::Reply(Reply::Answer { target, .. }) = &mut head.body {
                    *target = ports.rail(port).rma_target();
                }
                ports.send_or_queue(port, head, tail)
            }
            Command::Admit { initiator, epoch } => serving.admit(initiator, epoch, self.clock.now),
            Command::Evict { initiator, ports: its } => {
                its.into_iter().for_each(|port| ports.close(port));
                serving.evict(initiator);
            }
            Command::Expose(region) => drop(serving.regions.insert(region.id, region)),
            Command::Unexpose(region) => drop(serving.regions.remove(&region)),
            Command::ChangeKeys(place) => ports.rails[place].change_keys(),
        }
    }

    /// Handles the polled events, and then posts about `budget` bytes. Returns whether anything moved.
    pub fn act(&mut self, budget: usize) -> bool {
        for place in 0..self.events.len() {
            let mut events = std::mem::take(&mut self.events[place]);
            events.drain(..).for_each(|event| self.on_event(place, event));
            self.events[place] = events;
        }
        let Self { outgoing, serving, ports, staging, clock, reports, .. } = self;
        let mut active = outgoing.collect_launches(*clock);
        while let Some(copied) = staging.poll(*clock) {
            active = true;
            match copied.copy_request.owner {
                CopyOwner::Initiator(op) => outgoing.on_copied(op, copied, ports),
                CopyOwner::Target { .. } => serving.on_copied(copied, ports),
            }
        }
        // The target's and the initiator's half each have a budget, so that neither starves the other.
        active |= serving.answer_reads(budget, clock.now, ports, staging);
        active |= serving.start_bounce_requests(clock.now, ports, staging);
        active |= outgoing.post(budget, *clock, ports, staging);
        ports.flush();
        serving.report(*clock, ports, staging, reports);
        outgoing.report(clock.now, reports);
        active
            || staging.expects_completion(clock.now)
            || outgoing.launches.expects_completion(clock.now)
    }

    #[inline]
    fn on_event(&mut self, place: usize, event: Event) {
        match event {
            Event::Completed { token, result } if token & FETCH != 0 => {
                self.serving.on_fetched(token, result, &mut self.ports)
            }
            Event::Completed { token, result } => {
                self.outgoing.on_completed(token, result, &mut self.ports)
            }
            Event::Received { link, buffer } => {
                let port = self.ports.port(place, link);
                if let Some(buffer) = self.on_message(port, buffer) {
                    self.ports.rail(port).recycle(buffer);
                }
            }
            Event::Broken { owner: Some(opening), fault, .. } => {
                self.outgoing.on_broken(opening, fault)
            }
            Event::Broken { link, owner: None, .. } => {
                let port = self.ports.port(place, link);
                self.ports.close(port);
                self.reports.push(WorkerEvent::Disconnected(port));
            }
            Event::KeysChanged => self.reports.push(WorkerEvent::KeysChanged),
        }
    }

    /// Returns the buffer unless it has been consumed.
    fn on_message(&mut self, port: Port, buffer: MessageBuffer) -> Option<MessageBuffer> {
        let Self { outgoing, serving, ports, staging, clock, .. } = self;
        let head = match Head::decode(buffer.bytes()) {
            Ok((head, _)) => head,
            Err(error) => {
                logging::debug!("ignoring a message: {error}");
                return Some(buffer);
            }
        };
        let tail = match head.body {
            Body::Reply(
                reply @ (Reply::Completed { operation, .. }
                | Reply::Gathered { operation, .. }
                | Reply::Fetched { operation }
                | Reply::Repeat { operation, .. }),
            ) => {
                return outgoing.on_message_reply(
                    &head,
                    (operation, reply),
                    port,
                    buffer,
                    ports,
                    staging,
                );
            }
            Body::Write(active_message) if serving.has_admitted(&head) => {
                return serving.on_write(&head, active_message, port, buffer, ports, staging);
            }
            Body::Read(active_message) if serving.has_admitted(&head) => {
                serving.on_read(&head, active_message, port, &buffer, clock.now, ports);
                return Some(buffer);
            }
            Body::Offer(active_message) | Body::Gather(active_message)
                if serving.has_admitted(&head) =>
            {
                serving.on_bounce_request(&head, active_message, port, &buffer, ports);
                return Some(buffer);
            }
            Body::BounceDone { operation } if serving.has_admitted(&head) => {
                return serving.on_settle(&head, operation, port, buffer, ports, staging);
            }
            Body::Note(_)
            | Body::Lease { .. }
            | Body::Release { .. }
            | Body::Reply(Reply::Grant { .. } | Reply::Revoke { .. }) => {
                buffer.bytes()[HEAD_BYTES..].to_vec()
            }
            _ => Vec::new(),
        };
        self.reports.push(WorkerEvent::Received { port, head, tail });
        Some(buffer)
    }

    pub fn reports(&mut self) -> std::vec::Drain<'_, WorkerEvent> {
        self.reports.drain(..)
    }

    /// Whether work is pending that no file descriptor would signal.
    pub fn has_work(&self) -> bool {
        self.outgoing.has_work()
            || self.serving.has_work()
            || self.ports.has_waiting()
            || !self.staging.is_idle()
    }

    /// Whether the worker has slices of transfers that are not small.
    pub fn has_bulk(&self) -> bool {
        self.outgoing.has_bulk()
    }

    /// See [`crate::rail::Rail::arm`].
    pub fn arm(&mut self, descriptors: &mut Vec<RawFd>) -> Duration {
        let rails = self.ports.rails.iter_mut();
        rails.map(|rail| rail.arm(descriptors)).min().unwrap_or(Duration::MAX)
    }

    /// Blocks until the worker has no copy in flight, however long that takes.
    ///
    /// Returns the rails that are done with the application's memory, and may yet take long to close.
    pub fn close(mut self) -> Vec<Box<dyn Rail>> {
        self.ports.flush();
        self.staging.drop_waiting();
        while !self.staging.is_idle() || !self.outgoing.launches.is_idle() {
            let (copied, launched) =
                (self.staging.poll(self.clock), self.outgoing.launches.poll(self.clock));
            if copied.is_none() && launched.is_none() {
                std::thread::sleep(Duration::from_micros(100));
                self.clock.tick(Instant::now());
            }
        }
        self.ports.rails.extract_if(.., |rail| rail.close_registrations()).collect()
    }
}
