//! The initiator's half of a worker: its open lanes, and the slices that it has been given.

mod bounce;
mod completion;
mod fast_path;
mod mapped;
mod posting;
mod state;
mod tasks;

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use slotmap::SlotMap;

use self::bounce::Stored;
use self::fast_path::FastPath;
use self::state::{Endpoint, EndpointKey, Op, OpKey, Stage, Task, TurnKey};
use self::tasks::{TaskId, Tasks};
use super::ports::Ports;
use super::staging::Staging;
use crate::device::Extent;
use crate::plan::Operation;
use crate::rail::Fault;
use crate::request::{Clock, Move, Opening, Payload, Port, Serial, Slice, SliceOwner, WorkerEvent};
use crate::route::{Lane, PeerInfo, SizeClass};
use crate::sys::time::Nanos;
use crate::wire::{Body, RemoteKey};

/// How often a busy lane reports progress to the control plane.
const PROGRESS_INTERVAL: Nanos = Nanos::from_micros(2000);

pub(super) struct Outgoing {
    instance: u64,
    endpoints: SlotMap<EndpointKey, Endpoint>,
    by_serial: FxHashMap<Serial, EndpointKey>,
    tasks: Tasks,
    ops: SlotMap<OpKey, Op>,
    fast: FastPath,
    stored: FxHashMap<OpKey, Stored>,
    /// The operations whose bytes wait in a peer's bounce pool.
    fetches: VecDeque<(OpKey, RemoteKey)>,
    /// How many of the tasks are bulk.
    bulk: usize,
    /// The queues that have something to post and room in their windows, in order of turn.
    schedule: VecDeque<TurnKey>,
    /// The endpoints that have had tasks since the last progress report.
    reporting: Vec<EndpointKey>,
    next_report: Nanos,
    /// The worker's, as of its last tick.
    pub clock: Clock,
    /// All of the worker's events for the control plane, in order.
    pub reports: Vec<WorkerEvent>,
    /// Scratch space.
    busy_queues: Vec<TurnKey>,
    extents: Vec<Extent>,
}

impl Outgoing {
    pub fn new(instance: u64, worker: usize, clock: Clock) -> Self {
        let (endpoints, by_serial, tasks, ops, schedule) = Default::default();
        let (reporting, reports, busy_queues, extents) = Default::default();
        Self {
            instance,
            endpoints,
            by_serial,
            tasks,
            ops,
            fast: FastPath::new(worker),
            stored: FxHashMap::default(),
            fetches: VecDeque::new(),
            bulk: 0,
            schedule,
            reporting,
            clock,
            next_report: clock.real,
            reports,
            busy_queues,
            extents,
        }
    }

    pub fn has_work(&self) -> bool {
        !self.tasks.is_empty() || self.fast.is_notifying()
    }

    pub fn has_bulk(&self) -> bool {
        self.bulk > 0
    }

    fn endpoint(&mut self, opening: Serial) -> Option<(EndpointKey, &mut Endpoint)> {
        let key = *self.by_serial.get(&opening)?;
        Some((key, &mut self.endpoints[key]))
    }

    pub fn port_of(&mut self, opening: Serial) -> Option<Port> {
        self.endpoint(opening)?.1.port
    }

    pub fn open(
        &mut self,
        opening: Opening,
        peer_info: Arc<PeerInfo>,
        epoch: u64,
        ports: &mut Ports,
    ) {
        let place = peer_info.rail(opening.lane).place;
        let Lane { remote, way, .. } = peer_info.lanes[opening.lane];
        let link = ports.rails[place].open(&peer_info.metadata.rails[remote], way, opening.serial);
        let port = link.as_ref().ok().map(|&link| ports.port(place, link));
        let key = self.endpoints.insert(Endpoint::new(opening, peer_info, epoch, port));
        self.by_serial.insert(opening.serial, key);
        link.err().into_iter().for_each(|fault| self.fail_endpoint(key, fault));
    }

    pub fn on_broken(&mut self, opening: Serial, fault: Fault) {
        if let Some((key, _)) = self.endpoint(opening) {
            self.fail_endpoint(key, fault);
        }
    }

    fn fail_endpoint(&mut self, key: EndpointKey, fault: Fault) {
        let endpoint = &mut self.endpoints[key];
        if !std::mem::replace(&mut endpoint.is_stopped, true) {
            let opening = endpoint.opening;
            // The control plane judges a fault by the work that it hit.
            self.hand_over_tasks(|task| task.turn.endpoint == key);
            self.reports.push(WorkerEvent::Broken { opening, fault });
        }
    }

    pub fn close(&mut self, opening: Serial, ports: &mut Ports) {
        let Some(key) = self.by_serial.remove(&opening) else { return };
        self.hand_over_tasks(|task| task.turn.endpoint == key);
        let endpoint = &mut self.endpoints[key];
        endpoint.is_stopped = true;
        if let Some(port) = endpoint.port.take() {
            let is_writing = |task: &Task| {
                task.turn.endpoint == key && task.ops > 0 && task.job.operation == Operation::Write
            };
            if endpoint.tasks > 0 && self.tasks.iter().any(|(_, task)| is_writing(task)) {
                ports.rail(port).withdraw_writes(port.link);
            }
            ports.close(port);
        }
        let queued: Vec<_> =
            endpoint.queues.iter_mut().flat_map(|queue| queue.tasks.drain(..)).collect();
        queued.into_iter().for_each(|task| self.stop(task));
        let unanswered: Vec<_> = (self.ops.iter())
            .filter(|(_, op)| op.turn.endpoint == key && op.stage == Stage::AwaitingReply)
            .map(|(op, _)| op)
            .collect();
        unanswered.into_iter().for_each(|op| self.retire(op, false));
        self.endpoints[key].is_closing = true;
        self.finish_closing(key);
    }

    /// Reports a closed endpoint once its RMA has ended, and forgets it once its tasks have.
    fn finish_closing(&mut self, key: EndpointKey) {
        let endpoint = &mut self.endpoints[key];
        if endpoint.is_closing && endpoint.in_stage[Stage::Rma as usize] == 0 {
            self.reports.push(WorkerEvent::Closed(endpoint.opening));
            (endpoint.is_closing, endpoint.is_closed) = (false, true);
        }
        if endpoint.is_closed && endpoint.tasks == 0 {
            self.endpoints.remove(key);
        }
    }

    pub fn send(&mut self, opening: Serial, body: Body, tail: Option<Payload>, ports: &mut Ports) {
        let instance = self.instance;
        if let Some((_, endpoint)) = self.endpoint(opening)
            && let Some(port) = endpoint.port
        {
            ports.send_or_queue(port, endpoint.head(instance, body), tail);
        }
    }

    pub fn reprobe(&mut self, opening: Serial, probe: Body, ports: &mut Ports) {
        let instance = self.instance;
        if let Some((_, endpoint)) = self.endpoint(opening)
            && let Some(port) = endpoint.port.filter(|&port| !ports.is_busy(port))
        {
            ports.send_or_queue(port, endpoint.head(instance, probe), None);
        }
    }

    pub fn link_stats(&mut self, opening: Serial, ports: &mut Ports) {
        if let Some((_, &mut Endpoint { opening, port: Some(port), .. })) = self.endpoint(opening)
            && let Some(link_stats) = ports.rail(port).link_stats(port.link)
        {
            self.reports.push(WorkerEvent::LinkStats { opening, link_stats });
        }
    }

    /// Makes a task of a slice, unless its lane has closed.
    #[inline(always)]
    fn add_task(&mut self, Move { on, slice }: Move) -> Option<(TaskId, TurnKey)> {
        let Some(&key) = self.by_serial.get(&on) else {
            self.reports.extend(slice.into_refusal());
            return None;
        };
        let (endpoint, Slice { job, bytes, mode, owner }) = (&mut self.endpoints[key], slice);
        let mut task = Task::new(job, bytes, mode, key);
        let turn = task.turn;
        endpoint.tasks += 1;
        let id = match owner {
            SliceOwner::Worker(request) => {
                task.fast = Some(request);
                self.fast.tasks += 1;
                self.tasks.insert(task)
            }
            SliceOwner::Control { serial, is_retry } => {
                task.is_retry = is_retry;
                endpoint.start_reporting(key, &mut self.reporting);
                self.bulk += usize::from(task.is_bulk());
                let id = self.tasks.insert(task);
                self.tasks.set_serial(id, serial);
                id
            }
        };
        Some((id, turn))
    }

    fn enqueue(&mut self, id: TaskId) {
        let task = &self.tasks[&id];
        let queue = &mut self.endpoints[task.turn.endpoint].queues[task.turn.queue];
        if task.is_retry {
            queue.tasks.push_front(id)
        } else {
            queue.tasks.push_back(id)
        }
        if !std::mem::replace(&mut queue.is_scheduled, true) {
            match task.job.size_class {
                SizeClass::Small => self.schedule.push_front(task.turn),
                _ => self.schedule.push_back(task.turn),
            }
        }
    }

    /// Queues a slice for its turn.
    pub fn accept(&mut self, request: Move) {
        if let Some((id, _)) = self.add_task(request) {
            self.enqueue(id);
        }
    }

    /// Posts up to `budget` bytes of a slice at once, unless others wait in its queue. The rest is queued.
    #[inline]
    pub fn start(&mut self, request: Move, budget: u64, ports: &mut Ports, staging: &mut Staging) {
        let Some((id, turn)) = self.add_task(request) else { return };
        let endpoint = &self.endpoints[turn.endpoint];
        let is_first = !endpoint.is_stopped && endpoint.queues[turn.queue].tasks.is_empty();
        if let Some(port) = endpoint.port.filter(|_| is_first) {
            self.post_task(id, port, &mut 0, budget, ports, staging);
        }
        if self.tasks.get(&id).is_some_and(|task| !task.cursor.is_at_end()) {
            self.enqueue(id);
        }
    }

    pub fn halt_serial(&mut self, serial: Serial) {
        self.tasks.with_serial(serial).into_iter().for_each(|id| self.halt(id));
    }

    fn halt(&mut self, id: TaskId) {
        self.tasks.get_mut(&id).into_iter().for_each(|task| task.is_halted = true);
        self.stop(id);
    }

    /// Posts no more of a task. Its queue drops the entry when that reaches the front.
    fn stop(&mut self, id: TaskId) {
        if let Some(task) = self.tasks.get_mut(&id) {
            task.drop_rest();
            if task.is_over() {
                self.end(id);
            }
        }
    }

    #[inline]
    fn end(&mut self, id: TaskId) {
        let Some(task) = self.tasks.get_mut(&id) else { return };
        let (endpoint, is_notified) = (task.turn.endpoint, task.is_notified);
        self.endpoints[endpoint].tasks -= 1;
        let Some(request) = task.fast.take_if(|_| task.undone.is_empty()) else {
            return self.report_end(id);
        };
        if let Some(Task { job, .. }) = self.tasks.remove(&id) {
            self.on_delivered(job, request, endpoint, is_notified);
        }
    }

    #[inline(never)]
    fn report_end(&mut self, id: TaskId) {
        let Some(mut task) = self.tasks.remove(&id) else { return };
        self.tasks.forget_serial(task.serial);
        let endpoint = &mut self.endpoints[task.turn.endpoint];
        self.reports.extend(self.fast.hand_over(&mut task, endpoint.opening));
        self.bulk -= usize::from(task.is_bulk());
        self.reports.push(WorkerEvent::Ended(task.into_report(endpoint)));
    }

    /// Reports the progress of the lanes, and hands slow requests over, if that is due.
    #[inline]
    pub fn report(&mut self) {
        if self.clock.real >= self.next_report {
            self.report_now();
        }
    }

    #[cold]
    fn report_now(&mut self) {
        self.next_report = self.clock.real + PROGRESS_INTERVAL;
        self.hand_over_slow_requests();
        self.reporting.retain(|&key| {
            let Some(endpoint) = self.endpoints.get_mut(key) else { return false };
            // A wait for our own GPU is not the peer's fault.
            let is_preparing = std::mem::take(&mut endpoint.is_preparing);
            if endpoint.counters.operations > 0
                || is_preparing
                || matches!(endpoint.in_stage, [0, (1..), 0])
            {
                let counters = std::mem::take(&mut endpoint.counters);
                self.reports.push(WorkerEvent::Progress { opening: endpoint.opening, counters });
            }
            endpoint.is_reporting = endpoint.tasks > 0;
            endpoint.is_reporting
        });
    }
}
