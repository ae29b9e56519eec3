//! One schedule: a few hosts, the calls that their applications make, and the faults between.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::model::{Life, ModelRegion, ModelSide, Occurrences, Oracle};
use super::network::{Defect, Medium, Network, Outage};
use super::process::{Kind, Process, ROOMY_INBOX};
use super::{RETRY_WINDOW, TIMEOUT, millis};
use crate::control::{ControlEvent, Deregistration};
use crate::plan::{Operation, Piece};
use crate::request::{Job, JobBuilder, LoadedPeer};

const REGION_BYTES: u64 = 16 << 10;
const SMALL_INBOX: usize = 8 << 10;
/// How long a call that blocks may take, whatever the peers do.
const CALL_LIMIT: Duration = millis(1500);
const CLOSING_TIMEOUT: Duration = millis(1000);

/// A call that blocks one of the application's threads.
enum Call {
    Cancel(Arc<Job>),
    RemovePeer(Arc<LoadedPeer>),
    Deregister(Rc<ModelRegion>, Deregistration),
}

struct Application {
    process: Process,
    life: Rc<Life>,
    peers: Vec<(Arc<LoadedPeer>, Rc<Life>)>,
    /// The blocked calls, with their deadlines in the process's time awake.
    calls: Vec<(Call, Duration)>,
    closes_by: Option<Duration>,
}

#[derive(Default)]
struct Host {
    nics: Range<usize>,
    application: Option<Application>,
    downtimes: Rc<RefCell<Vec<(Duration, Duration)>>>,
    /// When the host next resumes, collects its notifications, and restarts its process.
    wakes: Duration,
    collects: Duration,
    restarts: Duration,
}

struct World {
    hosts: Vec<Host>,
    network: Rc<RefCell<Network>>,
    model: Oracle,
    rng: Rng,
    lives: Vec<Rc<Life>>,
    /// When each NIC's outage ends.
    repairs: Vec<Duration>,
    /// Transfers that are posted again as soon as they end, so that late bytes meet newer ones.
    repeats: Vec<usize>,
    last_active: Duration,
}

pub(super) fn run(kind: Medium, seed: u64, defect: Option<Defect>) -> Occurrences {
    let mut world = World::new(kind, seed, defect);
    // Some schedules have no faults, and some little else.
    let faults = world.rng.choice([0, 5, 15, 30]).unwrap();
    for _ in 0..world.rng.usize(10..50) {
        let host = world.rng.usize(..world.hosts.len());
        world.call(host);
        if world.rng.u8(..100) < faults {
            world.last_active = world.model.now;
            (0..world.rng.u8(..8)).for_each(|_| world.step());
            world.fault();
        }
        let pause = match world.rng.u8(..20) {
            0..10 => continue,
            10..18 => world.rng.u64(..12),
            18 => world.rng.u64(..300),
            _ => world.rng.u64(..7000),
        };
        let until = world.model.now + millis(pause);
        world.last_active = world.model.now;
        world.run_while(|world| world.model.now < until);
    }
    world.finish()
}

impl World {
    fn new(kind: Medium, seed: u64, defect: Option<Defect>) -> Self {
        let (mut rng, mut nics) = (Rng::with_seed(seed), 0);
        let host = |_| {
            let first = nics;
            nics += if kind == Medium::Host { 1 } else { rng.usize(1..=3) };
            Host { nics: first..nics, ..Host::default() }
        };
        let hosts: Vec<_> = (0..2 + seed % 2).map(host).collect();
        let mut network = Network::new(kind, nics, rng.choice([1, 3]).unwrap(), rng.u64(..));
        (network.defect, network.depth) = (defect, rng.choice([2, 6, 64]).unwrap());
        network.reorders = matches!(kind, Medium::Slingshot | Medium::Leased) && rng.bool();
        let mut world = Self {
            hosts,
            model: Oracle::new(network.heap.clone()),
            network: Rc::new(RefCell::new(network)),
            rng,
            lives: Vec::new(),
            repairs: vec![Duration::ZERO; nics],
            repeats: Vec::new(),
            last_active: Duration::ZERO,
        };
        (0..world.hosts.len()).for_each(|host| world.start(host));
        world
    }

    fn application(&mut self, host: usize) -> &mut Application {
        self.hosts[host].application.as_mut().unwrap()
    }

    fn start(&mut self, host: usize) {
        let (instance, has_one_worker) = (self.lives.len() as u64 + 1, self.rng.u8(..4) == 0);
        let (nics, inbox) = (
            self.hosts[host].nics.clone(),
            if self.rng.u8(..4) > 0 { ROOMY_INBOX } else { SMALL_INBOX },
        );
        tracing::info!(
            "{:?}: host {host} starts process {instance} on NICs {nics:?}, one worker: {has_one_worker}, inbox: {inbox}",
            self.model.now
        );
        let process = Process::start(&self.network, nics, instance, has_one_worker, inbox);
        let life = Rc::new(Life {
            metadata: process.metadata.clone(),
            awake: Cell::default(),
            has_ended: Cell::new(false),
            downtimes: self.hosts[host].downtimes.clone(),
        });
        self.lives.push(life.clone());
        let (peers, calls, closes_by) = Default::default();
        self.hosts[host].application = Some(Application { process, life, peers, calls, closes_by });
        (0..2).for_each(|_| self.register(host));
    }

    /// The end of a random interval: a short one, one that a failover outlasts, or one beyond the
    /// timeout.
    fn some_time(&mut self) -> Duration {
        let longest = self.rng.choice([30, 400, 3000, 12_000]).unwrap();
        self.model.now + millis(self.rng.u64(1..longest))
    }

    /// Injects a fault, at a NIC with traffic if there is one.
    fn fault(&mut self) {
        let nic = self.rng.choice(self.network.borrow().busy_nics());
        let nic = nic.unwrap_or_else(|| self.rng.usize(..self.repairs.len()));
        let host = self.hosts.iter().position(|host| host.nics.contains(&nic)).unwrap();
        let (now, until) = (self.model.now, self.some_time());
        let has_network = self.network.borrow().kind != Medium::Host;
        match self.rng.u8(..10) {
            0..6 if has_network => {
                let outage = self.rng.choice([Outage::Silent, Outage::Loud]);
                tracing::info!("{now:?}: NIC {nic} is down until {until:?}: {outage:?}");
                (self.network.borrow_mut().outages[nic], self.repairs[nic]) = (outage, until);
                self.hosts[host].downtimes.borrow_mut().push((now, now + TIMEOUT * 3 / 10));
            }
            0..8 => {
                tracing::info!("{now:?}: host {host} is suspended until {until:?}");
                self.hosts[host].wakes = until;
            }
            _ if self.hosts[host].application.is_none() => {}
            8 => {
                tracing::info!("{now:?}: host {host}'s process is killed");
                let life = self.hosts[host].application.take().unwrap().life;
                self.model.end_life(&life, false);
                self.hosts[host].restarts = until;
            }
            _ if now < self.hosts[host].wakes => {}
            _ => {
                tracing::info!("{now:?}: host {host}'s process closes its engine");
                let life = self.application(host).life.clone();
                self.transfers_of(&life).into_iter().for_each(|index| self.model.cancel(index));
                self.application(host).process.tick().cancel_everything();
                self.application(host).closes_by = Some(life.awake.get() + CLOSING_TIMEOUT);
                self.hosts[host].restarts = until;
            }
        }
    }

    fn call(&mut self, host: usize) {
        let Host { application, wakes, .. } = &self.hosts[host];
        let Some(Application { life, closes_by: None, .. }) = application else { return };
        if self.model.now < *wakes {
            return;
        }
        let life = life.clone();
        let _span = tracing::info_span!("call", host, at = ?self.model.now).entered();
        let some_transfer = self.rng.choice(self.transfers_of(&life));
        let (is_running, choice) = (
            some_transfer.map(|index| self.model.transfers[index].is_running()),
            self.rng.u8(..100),
        );
        match (choice, some_transfer) {
            (0..25, Some(index)) if is_running == Some(false) => self.post(host, index),
            (0..15, Some(index)) => self.cancel(host, index),
            (0..60, _) => self.prepare(host),
            (60..78, _) => self.notify(host),
            (78..84, _) => self.hosts[host].collects = self.some_time(),
            (84..90, _) => self.remove_peer(host),
            (90..96, _) => {
                let region = self.rng.choice(self.regions_of(&life, false));
                region.into_iter().for_each(|region| self.deregister(host, region));
            }
            _ => self.register(host),
        }
        if self.rng.bool() {
            let workers = self.rng.u64(..);
            self.application(host).process.turn_of(workers, 0, false, 32 << 10);
        }
        self.model.observe(&life);
    }

    fn transfers_of(&self, life: &Rc<Life>) -> Vec<usize> {
        let transfers = &self.model.transfers;
        (0..transfers.len()).filter(|&index| Rc::ptr_eq(&transfers[index].from, life)).collect()
    }

    fn regions_of(&self, life: &Rc<Life>, even_withdrawn: bool) -> Vec<Rc<ModelRegion>> {
        let suits = |region: &&Rc<ModelRegion>| {
            let is_withdrawn = region.local.in_flight.is_closed();
            Rc::ptr_eq(&region.owner, life) && (even_withdrawn || !is_withdrawn)
        };
        self.model.regions.iter().filter(suits).cloned().collect()
    }

    fn register(&mut self, host: usize) {
        let mut segment_bounds =
            vec![self.rng.u64(1..3000), self.rng.u64(3000..9000), REGION_BYTES];
        segment_bounds.drain(..self.rng.usize(..3));
        let kinds = [Kind::Staged, Kind::Gpu, Kind::Gpu, Kind::Host, Kind::Host];
        let (near, kind) = (self.rng.u64(1..8), kinds[self.rng.usize(..kinds.len())]);
        let Application { process, life, .. } = self.application(host);
        let local = process.register(segment_bounds, near, kind);
        let (exported, owner) = (process.export(&local), life.clone());
        let (used, is_freed) = Default::default();
        self.model.regions.push(Rc::new(ModelRegion { owner, local, exported, used, is_freed }));
    }

    fn block(&mut self, host: usize, call: Call) {
        let retries = self.network.borrow().kind == Medium::Slingshot;
        let limit = CALL_LIMIT + if retries { RETRY_WINDOW } else { Duration::ZERO };
        let Application { life, calls, .. } = self.application(host);
        calls.push((call, life.awake.get() + limit));
    }

    fn deregister(&mut self, host: usize, region: Rc<ModelRegion>) {
        tracing::info!("deregisters region {}", region.local.id);
        let deregistration = self.application(host).process.tick().withdraw(&region.local);
        self.block(host, Call::Deregister(region, deregistration));
        self.model.count("deregistrations", 1);
    }

    /// A peer that is loaded already, or any process that has ever run, this one included.
    fn some_peer(&mut self, host: usize) -> (Arc<LoadedPeer>, Rc<Life>) {
        let Application { process, peers, .. } = self.hosts[host].application.as_mut().unwrap();
        if peers.is_empty() || self.rng.u8(..5) == 0 {
            let life = self.rng.choice(&self.lives).unwrap().clone();
            peers.push((process.add_peer(life.metadata.clone()).unwrap(), life));
            return peers[peers.len() - 1].clone();
        }
        self.rng.choice(peers).unwrap().clone()
    }

    fn remove_peer(&mut self, host: usize) {
        let Application { process, peers, .. } = self.hosts[host].application.as_mut().unwrap();
        if let Some(index) = self.rng.choice(0..peers.len()) {
            let (peer_info, _) = peers.swap_remove(index);
            tracing::info!("removes {}", peer_info.name());
            process.tick().remove_peer(&peer_info);
            self.block(host, Call::RemovePeer(peer_info));
        }
    }

    fn note_len(&mut self) -> usize {
        let longest = self.rng.choice([1, 60, 60, 1100, 5000, 5000, 40_000]).unwrap();
        self.rng.usize(..longest)
    }

    fn notify(&mut self, host: usize) {
        let (peer_info, to) = self.some_peer(host);
        tracing::info!("notifies {}", peer_info.name());
        for _ in 0..self.rng.choice([1, 1, 1, 1, 1, 3, 3, 40]).unwrap() {
            let len = if self.rng.u8(..4) == 0 { self.note_len() } else { 0 };
            let Application { process, life, .. } = self.hosts[host].application.as_mut().unwrap();
            self.model
                .notify([life, &to], len, |note| process.tick().notify(&peer_info, note, None));
        }
    }

    fn prepare(&mut self, host: usize) {
        let ((peer_info, to), from) = (self.some_peer(host), self.application(host).life.clone());
        let operation = self.rng.choice([Operation::Read, Operation::Write]).unwrap();
        let locals = self.regions_of(&from, false);
        let remotes = [false, true].map(|even_withdrawn| self.regions_of(&to, even_withdrawn));
        let mut builder = JobBuilder::new(&peer_info, operation, 0);
        let mut sides = [ModelSide::default(), ModelSide::default()];
        for _ in 0..self.rng.choice([0, 1, 1, 1, 1, 1, 1, 2, 2, 3]).unwrap() {
            let is_stale = self.rng.u8(..8) == 0;
            let regions = [&locals, &remotes[usize::from(is_stale)]];
            let [Some(local), Some(remote)] = regions.map(|all| self.rng.choice(all)) else {
                break;
            };
            let (len, count) = match self.rng.u8(..3) {
                0 => (self.rng.u64(1..4000), 1),
                1 => (self.rng.u64(100..500), self.rng.u64(2..8)),
                _ => (self.rng.u64(40..100), self.rng.u64(2..40)),
            };
            let claim = |region: &ModelRegion| region.used.replace(region.used.get() + len * count);
            let (here, there) = (claim(local), claim(remote));
            if here.max(there) + len * count > REGION_BYTES {
                break;
            }
            let region_pair = builder.join(&local.local, &remote.exported).unwrap();
            for index in 0..count {
                let piece = Piece {
                    local: here + index * len,
                    remote: there + (count - 1 - index) * len,
                    len,
                };
                builder.extend(region_pair, [piece]);
                sides[0].pieces.push(((local.local.address + piece.local) as usize, len as usize));
                sides[1]
                    .pieces
                    .push(((remote.local.address + piece.remote) as usize, len as usize));
            }
            sides[0].regions.push(local.clone());
            sides[1].regions.push(remote.clone());
        }
        self.model.add(builder.finish(), [&from, &to], sides);
        let index = self.model.transfers.len() - 1;
        self.post(host, index);
        self.repeats.extend(vec![index; self.rng.choice([0, 0, 1, 3]).unwrap()]);
    }

    fn post(&mut self, host: usize, index: usize) {
        let note_len = self.rng.bool().then(|| self.note_len());
        let (note, job) =
            (self.model.post(index, note_len), self.model.transfers[index].job.clone());
        tracing::info!(
            "posts transfer {index}: {:?} of {} bytes with {} by {:?}, and a note of {note_len:?}",
            job.operation,
            job.bytes,
            job.peer.name(),
            job.legs.iter().map(|leg| leg.mode).collect::<Vec<_>>()
        );
        self.application(host).process.post(&job, note);
    }

    fn cancel(&mut self, host: usize, index: usize) {
        tracing::info!("cancels transfer {index}");
        self.model.cancel(index);
        let job = self.model.transfers[index].job.clone();
        self.application(host).process.tick().cancel(&job, "the schedule says so");
        self.block(host, Call::Cancel(job));
    }

    fn run_while(&mut self, goes_on: impl Fn(&Self) -> bool) {
        while goes_on(self) {
            self.step();
        }
    }

    /// Advances the clock and runs every host. As in a progress thread, the steps grow while idle.
    fn step(&mut self) {
        let step = (self.model.now - self.last_active).clamp(millis(2), millis(200));
        self.model.now += step;
        let (mut network, now) = (self.network.borrow_mut(), self.model.now);
        for (nic, _) in network.outages.iter_mut().zip(&self.repairs).filter(|(_, at)| now >= **at)
        {
            *nic = None;
        }
        network.advance(step);
        for Host { nics, downtimes, wakes, .. } in &self.hosts {
            if now < *wakes || network.outages[nics.clone()].iter().all(Option::is_some) {
                downtimes.borrow_mut().push((now - step, now));
            }
        }
        drop(network);
        for host in 0..self.hosts.len() {
            let _span = tracing::info_span!("turn", host, at = ?now).entered();
            match &self.hosts[host] {
                Host { wakes, .. } if now < *wakes => {}
                Host { application: Some(_), .. } => {
                    self.turn(host, step);
                    self.repeat(host);
                }
                Host { restarts, .. } if now >= *restarts => self.start(host),
                _ => {}
            }
        }
    }

    fn repeat(&mut self, host: usize) {
        let Some(Application { life, closes_by: None, .. }) = &self.hosts[host].application else {
            return;
        };
        let is_due = |&index: &usize| {
            let transfer = &self.model.transfers[index];
            Rc::ptr_eq(&transfer.from, life) && !transfer.is_running()
        };
        if let Some(place) = self.repeats.iter().position(is_due) {
            let index = self.repeats.swap_remove(place);
            self.post(host, index);
        }
    }

    fn turn(&mut self, host: usize, step: Duration) {
        let (now, Self { hosts, model, rng, .. }) = (self.model.now, &mut *self);
        let Host { application, collects, .. } = &mut hosts[host];
        let Application { process, life, calls, closes_by, .. } = application.as_mut().unwrap();
        life.awake.set(life.awake.get() + step);
        let mut active = false;
        for _ in 0..2 {
            // Threads run in any order, and some are late.
            let (workers, budget) =
                (rng.u64(..) | rng.u64(..), if rng.u8(..4) == 0 { 8 << 10 } else { 2 << 20 });
            active |= process.turn_of(workers, rng.usize(..3), true, budget);
        }
        model.observe(life);
        calls.retain_mut(|(call, deadline)| {
            let has_returned = match call {
                Call::Cancel(job) => !job.is_running(),
                Call::RemovePeer(peer_info) => !process.control.is_in_use(peer_info),
                Call::Deregister(region, deregistration) => process
                    .try_deregister(&region.local, deregistration)
                    .then(|| model.free(region))
                    .is_some(),
            };
            if let Call::RemovePeer(peer_info) = call
                && has_returned
            {
                let mut jobs = model.transfers.iter().map(|transfer| &transfer.job);
                assert!(!jobs.any(|job| Arc::ptr_eq(&job.peer, peer_info) && job.is_running()));
            } else if let Call::Cancel(job) = call {
                // The job may have been posted again meanwhile.
                let index = model.transfers.iter().position(|other| Arc::ptr_eq(&other.job, job));
                model.cancel(index.unwrap());
                process.control.cancel(job, "the schedule says so");
            }
            assert!(has_returned || life.awake.get() < *deadline, "a call hangs");
            !has_returned
        });
        model.observe(life);
        if now >= *collects {
            process.inbox.collect().0.into_iter().for_each(|note| model.arrive(life, note));
        }
        for transfer in model.transfers.iter().filter(|transfer| Rc::ptr_eq(&transfer.from, life)) {
            if transfer.job.is_cpu_copy && transfer.is_running() && rng.bool() {
                process.control.handle(ControlEvent::Lend(transfer.job.clone()));
            }
        }
        let is_finished = closes_by.is_some() && !process.control.is_unfinished();
        let is_overdue = closes_by.is_some_and(|deadline| life.awake.get() >= deadline);
        if is_finished || (is_overdue && !process.control.can_land_late()) {
            let Application { process, life, .. } = application.take().unwrap();
            process.close();
            model.observe(&life);
            let is_running = |transfer: &super::model::ModelTransfer| {
                Rc::ptr_eq(&transfer.from, &life) && transfer.is_running()
            };
            assert!(!model.transfers.iter().any(is_running), "a transfer outlived its engine");
            model.end_life(&life, is_finished);
        }
        if active {
            self.last_active = now;
        }
    }

    fn applications(&self) -> impl Iterator<Item = &Application> {
        self.hosts.iter().filter_map(|host| host.application.as_ref())
    }

    /// Runs until all faults are over and no engine has anything left to do.
    fn settle(&mut self) {
        let times = |host: &Host| [host.wakes, host.collects, host.restarts];
        let whole_at = self.hosts.iter().flat_map(times).chain(self.repairs.clone()).max();
        let whole_at = whole_at.unwrap().max(self.model.now) + millis(100);
        self.last_active = self.model.now;
        self.run_while(|world| {
            assert!(world.model.now < whole_at + 3 * TIMEOUT, "an engine never comes to rest");
            let is_busy = |application: &Application| {
                application.process.has_work()
                    || !application.calls.is_empty()
                    || application.closes_by.is_some()
            };
            world.model.now < whole_at.max(world.last_active + millis(100))
                || world.hosts.iter().any(|host| host.application.as_ref().is_none_or(is_busy))
        });
    }

    fn finish(mut self) -> Occurrences {
        self.repeats.clear();
        self.settle();
        self.model.check_outcome();
        for host in 0..self.hosts.len() {
            let Some(Application { process, life, peers, .. }) = &self.hosts[host].application
            else {
                continue;
            };
            self.model.count("fast requests", process.fast_requests);
            for counters in process.control.totals().rails {
                self.model.count("retries", counters.retries);
                self.model.count("failovers", counters.failovers);
                self.model.count("packed bytes", counters.packed_bytes);
                self.model.count("staged bytes", counters.staged_bytes);
            }
            let (regions, peers) = (self.regions_of(life, false), peers.len());
            regions.into_iter().for_each(|region| self.deregister(host, region));
            (0..peers).for_each(|_| self.remove_peer(host));
        }
        self.settle();
        // Half a notification of a sender that has gone is kept for a while.
        let until = self.model.now + 4 * TIMEOUT;
        let holds_room = |Application { process, .. }: &Application| {
            process.inbox.room() as u64 != process.metadata.notification_limit
        };
        self.run_while(|world| world.applications().any(holds_room) && world.model.now < until);
        assert!(!self.applications().any(holds_room), "room in an inbox leaked");
        let holds_slot = |application: &Application| application.process.holds_slot();
        self.run_while(|world| world.applications().any(holds_slot) && world.model.now < until);
        assert!(!self.applications().any(holds_slot), "a slot in a bounce pool leaked");
        self.applications().for_each(|application| application.process.close_what_is_shared());
        let Network { settlements, abandoned, key_changes, .. } = *self.network.borrow();
        self.model.count("settlements", settlements);
        self.model.count("abandoned operations", abandoned);
        self.model.count("key changes", key_changes);
        assert_eq!(self.network.borrow().held(), [0; 3], "links, registrations or buffers leaked");
        self.model.check_outcome();
        std::mem::take(&mut self.model.tally)
    }
}
