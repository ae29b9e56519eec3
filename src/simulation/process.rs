//! A control plane and its workers, with what an engine puts around them.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use super::TIMEOUT;
use super::bounce::{SLOT_BYTES, SimulatedSlots};
use super::gpu::SimulatedGpu;
use super::network::{Network, open_rail};
use crate::control::{Control, ControlEvent, Deregistration};
use crate::error::Result;
use crate::fabric::{Access, MemoryRange};
use crate::plan::{Operation, Piece};
use crate::rail::{RailAttributes, Reach, Registrar, Role};
use crate::request::{
    BouncePool, Clock, Command, Inbox, Job, JobBuilder, LoadedPeer, LocalRegion, PeerRegion,
};
use crate::route::pair_rails;
use crate::sys::bits;
use crate::sys::time::Nanos;
use crate::wire::{Credentials, EngineMetadata, RegionKind};
use crate::worker::{GpuResource, Input, Worker};

pub(super) const ROOMY_INBOX: usize = 64 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Host,
    Gpu,
    /// A GPU's memory that no rail takes.
    Staged,
}

pub(super) struct Process {
    pub control: Control,
    pub inbox: Arc<Inbox>,
    pub metadata: EngineMetadata,
    /// How many requests have taken the fast path.
    pub fast_requests: u64,
    /// Each worker with the commands that it has yet to handle.
    workers: Vec<(Worker, VecDeque<Command>)>,
    rails: Arc<[RailAttributes]>,
    registrars: Vec<Arc<dyn Registrar>>,
    network: Rc<RefCell<Network>>,
    regions: u64,
    /// The rail and handle of each registration that has outlived its region, as shared ones do.
    shared: Vec<(usize, usize)>,
    /// Opened for the first GPU memory that the NICs take.
    bounce_pools: Option<Vec<(Arc<BouncePool>, Arc<SimulatedSlots>)>>,
}

impl Process {
    /// `instance` is not zero. With several streams on a NIC, the second is the express one.
    pub fn start(
        network: &Rc<RefCell<Network>>,
        nics: Range<usize>,
        instance: u64,
        has_one_worker: bool,
        inbox_bytes: usize,
    ) -> Self {
        let (streams, mut opened) = (network.borrow().streams, Vec::<crate::rail::Opened>::new());
        for (nic, stream) in nics.clone().flat_map(|nic| {
            (0..if has_one_worker { 1 } else { streams }).map(move |stream| (nic, stream))
        }) {
            let mut rail = open_rail(network, nic * streams + stream, instance);
            let worker = match streams {
                _ if has_one_worker => 0,
                1 => nic - nics.start,
                _ => [1, 0, 2][stream],
            };
            let attributes = &mut rail.attributes;
            attributes.place =
                opened.iter().filter(|other| other.attributes.worker == worker).count();
            (attributes.worker, attributes.address.nic, attributes.address.express) =
                (worker, nic as u8, stream == 1);
            opened.push(rail);
        }
        let rails: Arc<[RailAttributes]> =
            opened.iter().map(|opened| opened.attributes.clone()).collect();
        let registrars = opened.iter().map(|opened| opened.registrar.clone()).collect();
        let credentials = Credentials { instance, secret: !instance };
        let metadata = EngineMetadata {
            name: format!("process {instance}"),
            instance,
            secret: credentials.secret,
            notification_limit: inbox_bytes as u64,
            rails: rails.iter().map(|attributes| attributes.address.clone()).collect(),
        };
        let (inbox, born) = (Arc::new(Inbox::new(inbox_bytes)), Instant::now());
        let clock = Clock::new(born + network.borrow().now, network.borrow().now.into(), TIMEOUT);
        let with_gpu = |mut worker: Worker| {
            worker.accept(Input::Gpu(GpuResource::Copies(Box::new(SimulatedGpu::new(network)))));
            (worker, VecDeque::new())
        };
        let workers =
            Worker::share(opened, credentials, inbox.clone(), clock).map(with_gpu).collect();
        let control = Control::new(credentials, rails.clone(), inbox.clone(), clock);
        Self {
            control,
            inbox,
            metadata,
            workers,
            rails,
            registrars,
            network: network.clone(),
            fast_requests: 0,
            regions: 0,
            shared: Vec::new(),
            bounce_pools: None,
        }
    }

    pub fn tick(&mut self) -> &mut Control {
        self.control.tick(Nanos::from(self.network.borrow().now));
        &mut self.control
    }

    fn deliver(&mut self) {
        for (worker, command) in self.control.advance() {
            self.workers[worker].1.push_back(command);
        }
    }

    /// Gives each of the set `workers` a turn, starting with `first`. Returns whether anything
    /// happened.
    pub fn turn_of(&mut self, workers: u64, first: usize, listens: bool, budget: usize) -> bool {
        self.tick();
        self.deliver();
        let (mut active, count) = (false, self.workers.len());
        for number in (0..count)
            .map(|step| (first + step) % count)
            .filter(|&number| bits::has(workers, number))
        {
            let (worker, commands) = &mut self.workers[number];
            worker.tick(Nanos::from(self.network.borrow().now));
            active |= (listens && worker.poll_rails()) | !commands.is_empty();
            commands.drain(..).for_each(|command| match command {
                // As a caller does, which finds the worker free.
                Command::Move(request) if request.is_fast() && !listens => worker.start(request),
                command => worker.accept(Input::Command(command)),
            });
            active |= worker.progress(budget);
            while let Some(copy) = worker.take_copy() {
                worker.accept(Input::Copied(copy.run()));
                worker.resume();
            }
            worker
                .reports()
                .drain(..)
                .for_each(|event| self.control.handle(ControlEvent::Worker(event)));
            self.deliver();
        }
        active || self.has_commands()
    }

    /// Gives every worker two turns, so that the messages received in the first are answered.
    pub fn turn(&mut self) {
        (0..2).for_each(|_| _ = self.turn_of(u64::MAX, 0, true, 1 << 20));
    }

    fn has_commands(&self) -> bool {
        self.workers.iter().any(|(_, commands)| !commands.is_empty())
    }

    pub fn has_work(&self) -> bool {
        self.control.has_work()
            || self.has_commands()
            || self.workers.iter().any(|(worker, _)| worker.has_work())
    }

    pub fn add_peer(&mut self, metadata: EngineMetadata) -> Result<Arc<LoadedPeer>> {
        let lanes = pair_rails(
            self.metadata.instance,
            &self.rails,
            &metadata,
            |_, _| Reach::Rma,
            &|_, _| None,
        );
        self.tick().add_peer(metadata, lanes)
    }

    /// Returns whether the region is now deregistered.
    pub fn try_deregister(
        &mut self,
        region: &LocalRegion,
        deregistration: &mut Deregistration,
    ) -> bool {
        let is_still = self.control.is_withdrawn(deregistration);
        let registrations = region.registrations().filter(|_| is_still);
        match region.is_gpu() && self.rails[0].profile.changes_keys {
            true => self.shared.extend(registrations),
            false => {
                registrations.for_each(|(rail, handle)| self.registrars[rail].deregister(handle))
            }
        }
        is_still
    }

    pub fn close(mut self) {
        self.deliver();
        // Closing blocks until the GPU is done, which no virtual clock would bring about.
        self.network.borrow_mut().gpus_hurry = true;
        for (mut worker, commands) in self.workers {
            commands.into_iter().for_each(|command| worker.accept(Input::Command(command)));
            assert!(worker.stop());
            worker
                .reports()
                .drain(..)
                .for_each(|event| self.control.handle(ControlEvent::Worker(event)));
            worker.close();
        }
        self.network.borrow_mut().gpus_hurry = false;
        self.control.close();
    }

    fn open_bounce_pools(&self) -> Vec<(Arc<BouncePool>, Arc<SimulatedSlots>)> {
        let open = |(rail, attributes): (usize, &RailAttributes)| {
            let heap = self.network.borrow().heap.clone();
            let slots = Arc::new(SimulatedSlots::new(self.registrars[rail].clone(), heap));
            (
                BouncePool::new(
                    (rail, (attributes.worker, attributes.place)),
                    SLOT_BYTES,
                    attributes.tuning.retry_window,
                    slots.clone(),
                ),
                slots,
            )
        };
        self.rails
            .iter()
            .enumerate()
            .filter(|(_, rail)| rail.role == Role::Hardware)
            .map(open)
            .collect()
    }

    #[cfg(test)]
    pub fn holds_slot(&self) -> bool {
        self.bounce_pools.iter().flatten().any(|(bounce_pool, _)| !bounce_pool.is_empty())
    }

    #[cfg(test)]
    pub fn close_what_is_shared(&self) {
        self.shared.iter().for_each(|&(rail, handle)| self.registrars[rail].deregister(handle));
        self.bounce_pools.iter().flatten().for_each(|(_, slots)| slots.close());
    }

    /// Registers new memory. `near` is a set of NICs.
    pub fn register(
        &mut self,
        segment_bounds: Vec<u64>,
        near: u64,
        kind: Kind,
    ) -> Arc<LocalRegion> {
        let address =
            self.network.borrow().heap.allocate(segment_bounds[segment_bounds.len() - 1] as usize);
        let rails = if kind == Kind::Staged { 0 } else { self.metadata.rails.len() };
        let register_on = |rail: usize| {
            let register = |(&start, &end): (&u64, &u64)| {
                let (address, len) = (address + start as usize, (end - start) as usize);
                let range =
                    MemoryRange { address, len, device: None, dmabuf: None, access: Access::Full };
                // SAFETY: the heap outlives every process.
                unsafe { self.registrars[rail].register(range) }.unwrap()
            };
            (rail, [0].iter().chain(&segment_bounds).zip(&segment_bounds).map(register).collect())
        };
        let registrations: Vec<_> = (0..rails).map(register_on).collect();
        if kind == Kind::Gpu && self.bounce_pools.is_none() {
            self.bounce_pools = Some(self.open_bounce_pools());
        }
        let bounce_pools = self.bounce_pools.iter().flatten().filter(|_| kind != Kind::Host);
        let bounce_pools = bounce_pools.map(|(bounce_pool, _)| bounce_pool.clone()).collect();
        let kind = match kind {
            Kind::Host => RegionKind::Host,
            _ => RegionKind::Gpu { may_stage: true, may_map: true },
        };
        let first = self.metadata.rails[0].nic;
        let near =
            bits::set_of(&self.metadata.rails, |rail| bits::has(near, (rail.nic - first).into()));
        let mut region = LocalRegion::new(address, kind, segment_bounds, near, None)
            .with_registrations(&registrations)
            .with_bounce_pools(bounce_pools);
        self.regions += 1;
        region.region.id = self.regions;
        let region = Arc::new(region);
        self.control.add_region(&region);
        self.deliver();
        region
    }

    pub fn export(&self, region: &LocalRegion) -> Arc<PeerRegion> {
        Arc::new(region.metadata(self.metadata.instance).into())
    }

    pub fn post(&mut self, job: &Arc<Job>, mut note: Option<Vec<u8>>) {
        job.begin().unwrap();
        let now = Nanos::from(self.network.borrow().now);
        match job.enter_fast_path(&mut note, now) {
            Some((worker, request)) => {
                self.fast_requests += 1;
                self.workers[worker].1.push_back(Command::Move(request))
            }
            None => self.tick().handle(ControlEvent::Start(job.clone(), note, None)),
        }
    }
}

/// Plans a transfer between one pair of regions, unless no route joins them.
pub(super) fn plan(
    peer_info: &Arc<LoadedPeer>,
    operation: Operation,
    (local, remote): (&Arc<LocalRegion>, &Arc<PeerRegion>),
    pieces: impl IntoIterator<Item = Piece>,
) -> Option<Arc<Job>> {
    let mut builder = JobBuilder::new(peer_info, operation, 0);
    let region_pair = builder.join(local, remote).ok()?;
    builder.extend(region_pair, pieces);
    Some(builder.finish())
}
