//! The initiator's half of a worker: its open lanes, and the slices that it has been given.

mod completion;
mod depot;
mod mapped;
mod posting;
mod state;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use slotmap::SlotMap;

use self::depot::Stored;
use self::state::{Flight, FlightKey, Outlet, OutletKey, Stage, Task, TurnKey};
use super::launches::Launches;
use super::ports::Ports;
use crate::device::Extent;
use crate::mail::{Excerpt, Opening, Port, Report, Serial, Slice};
use crate::plan::Operation;
use crate::rail::Fault;
use crate::route::{Contact, Heft, Lane};
use crate::wire::{Body, RemoteKey};

/// How often a busy lane tells the control plane that it is getting on.
const PULSE: Duration = Duration::from_millis(2);

pub(super) struct Outgoing {
    instance: u64,
    outlets: SlotMap<OutletKey, Outlet>,
    by_serial: FxHashMap<Serial, OutletKey>,
    tasks: FxHashMap<Serial, Task>,
    flights: SlotMap<FlightKey, Flight>,
    pub launches: Launches,
    stored: FxHashMap<FlightKey, Stored>,
    /// The flights whose bytes wait in a peer's depot.
    fetches: VecDeque<(FlightKey, RemoteKey)>,
    /// How many of the tasks are bulk.
    bulk: usize,
    /// The queues that have something to post and room in their windows, in order of turn.
    schedule: VecDeque<TurnKey>,
    /// The outlets that have had tasks since the last pulse.
    pulsing: Vec<OutletKey>,
    next_pulse: Instant,
    reports: Vec<Report>,
    /// Scratch space.
    held_up: Vec<TurnKey>,
    extents: Vec<Extent>,
}

impl Outgoing {
    pub fn new(instance: u64, now: Instant) -> Self {
        let (outlets, by_serial, tasks, flights, schedule) = Default::default();
        let (pulsing, reports, held_up, extents) = Default::default();
        Self {
            instance,
            outlets,
            by_serial,
            tasks,
            flights,
            launches: Launches::default(),
            stored: FxHashMap::default(),
            fetches: VecDeque::new(),
            bulk: 0,
            schedule,
            pulsing,
            next_pulse: now,
            reports,
            held_up,
            extents,
        }
    }

    pub fn has_work(&self) -> bool {
        !self.tasks.is_empty()
    }

    pub fn has_bulk(&self) -> bool {
        self.bulk > 0
    }

    fn outlet(&mut self, opening: Serial) -> Option<(OutletKey, &mut Outlet)> {
        let key = *self.by_serial.get(&opening)?;
        Some((key, &mut self.outlets[key]))
    }

    pub fn port_of(&mut self, opening: Serial) -> Option<Port> {
        self.outlet(opening)?.1.port
    }

    pub fn open(&mut self, opening: Opening, contact: Arc<Contact>, epoch: u64, ports: &mut Ports) {
        let place = contact.rail(opening.lane).place;
        let Lane { remote, way, .. } = contact.lanes[opening.lane];
        let link = ports.rails[place].open(&contact.metadata.rails[remote], way, opening.serial);
        let port = link.as_ref().ok().map(|&link| ports.port(place, link));
        let key = self.outlets.insert(Outlet::new(opening, contact, epoch, port));
        self.by_serial.insert(opening.serial, key);
        link.err().into_iter().for_each(|fault| self.break_off(key, fault));
    }

    pub fn on_broken(&mut self, opening: Serial, fault: Fault) {
        if let Some((key, _)) = self.outlet(opening) {
            self.break_off(key, fault);
        }
    }

    fn break_off(&mut self, key: OutletKey, fault: Fault) {
        let outlet = &mut self.outlets[key];
        if !std::mem::replace(&mut outlet.is_stopped, true) {
            self.reports.push(Report::Broken { opening: outlet.opening, fault });
        }
    }

    pub fn close(&mut self, opening: Serial, ports: &mut Ports) {
        let Some(key) = self.by_serial.remove(&opening) else { return };
        let outlet = &mut self.outlets[key];
        outlet.is_stopped = true;
        if let Some(port) = outlet.port.take() {
            let is_writing = |task: &Task| {
                task.turn.outlet == key
                    && task.flights > 0
                    && task.job.operation == Operation::Write
            };
            if outlet.tasks > 0 && self.tasks.values().any(is_writing) {
                ports.rail(port).withdraw_writes(port.link);
            }
            ports.close(port);
        }
        let queued: Vec<_> =
            outlet.queues.iter_mut().flat_map(|queue| queue.tasks.drain(..)).collect();
        queued.into_iter().for_each(|task| self.stop(task));
        let unanswered: Vec<_> = (self.flights.iter())
            .filter(|(_, flight)| flight.turn.outlet == key && flight.stage == Stage::Relayed)
            .map(|(flight, _)| flight)
            .collect();
        unanswered.into_iter().for_each(|flight| self.retire(flight, false));
        self.outlets[key].is_closing = true;
        self.finish_closing(key);
    }

    /// Reports a closed outlet once its RMA has ended, and forgets it once its tasks have.
    fn finish_closing(&mut self, key: OutletKey) {
        let outlet = &mut self.outlets[key];
        if outlet.is_closing && outlet.in_stage[Stage::Rma as usize] == 0 {
            self.reports.push(Report::Closed(outlet.opening));
            (outlet.is_closing, outlet.is_closed) = (false, true);
        }
        if outlet.is_closed && outlet.tasks == 0 {
            self.outlets.remove(key);
        }
    }

    pub fn send(&mut self, opening: Serial, body: Body, tail: Option<Excerpt>, ports: &mut Ports) {
        let instance = self.instance;
        if let Some((_, outlet)) = self.outlet(opening)
            && let Some(port) = outlet.port
        {
            ports.tell(port, outlet.head(instance, body), tail);
        }
    }

    pub fn remind(&mut self, opening: Serial, probe: Body, ports: &mut Ports) {
        let instance = self.instance;
        if let Some((_, outlet)) = self.outlet(opening)
            && let Some(port) = outlet.port.filter(|&port| !ports.is_busy(port))
        {
            ports.tell(port, outlet.head(instance, probe), None);
        }
    }

    pub fn gauge(&mut self, opening: Serial, ports: &mut Ports) {
        if let Some((_, &mut Outlet { opening, port: Some(port), .. })) = self.outlet(opening)
            && let Some(gauge) = ports.rail(port).gauge(port.link)
        {
            self.reports.push(Report::Gauged { opening, gauge });
        }
    }

    pub fn accept(&mut self, opening: Serial, slice: Slice) {
        let Some(&key) = self.by_serial.get(&opening) else { return };
        let (outlet, serial) = (&mut self.outlets[key], slice.serial);
        let task = Task::new(slice, key);
        let queue = &mut outlet.queues[task.turn.queue];
        if task.is_retry {
            queue.tasks.push_front(serial)
        } else {
            queue.tasks.push_back(serial)
        }
        if !std::mem::replace(&mut queue.is_scheduled, true) {
            match task.job.heft {
                Heft::Small => self.schedule.push_front(task.turn),
                _ => self.schedule.push_back(task.turn),
            }
        }
        if !std::mem::replace(&mut outlet.is_pulsing, true) {
            self.pulsing.push(key);
        }
        outlet.tasks += 1;
        self.bulk += usize::from(task.is_bulk());
        self.tasks.insert(serial, task);
    }

    pub fn halt(&mut self, serial: Serial) {
        self.tasks.get_mut(&serial).into_iter().for_each(|task| task.is_halted = true);
        self.stop(serial);
    }

    /// Starts no more of a task. Its queue finds that out in its turn.
    fn stop(&mut self, serial: Serial) {
        if let Some(task) = self.tasks.get_mut(&serial) {
            task.drop_rest();
            if task.is_over() {
                self.end(serial);
            }
        }
    }

    fn end(&mut self, serial: Serial) {
        let Some(task) = self.tasks.remove(&serial) else { return };
        let outlet = &mut self.outlets[task.turn.outlet];
        outlet.tasks -= 1;
        self.bulk -= usize::from(task.is_bulk());
        self.reports.push(Report::Ended(task.into_report(serial, outlet)));
    }

    /// Hands over what has happened in this turn.
    #[inline]
    pub fn report(&mut self, now: Instant, reports: &mut Vec<Report>) {
        reports.append(&mut self.reports);
        if self.pulsing.is_empty() || now < self.next_pulse {
            return;
        }
        self.next_pulse = now + PULSE;
        self.pulsing.retain(|&key| {
            let Some(outlet) = self.outlets.get_mut(key) else { return false };
            // A wait for our own GPU is not the peer's fault.
            let is_preparing = std::mem::take(&mut outlet.is_preparing);
            if outlet.counters.operations > 0
                || is_preparing
                || matches!(outlet.in_stage, [0, (1..), 0])
            {
                let counters = std::mem::take(&mut outlet.counters);
                reports.push(Report::Progress { opening: outlet.opening, counters });
            }
            outlet.is_pulsing = outlet.tasks > 0;
            outlet.is_pulsing
        });
    }
}
