//! A node with what an engine puts around it.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use super::TIMEOUT;
use super::network::{Network, open_rail};
use crate::fabric::Exposure;
use crate::plan::{Operation, Piece};
use crate::protocol::{Contact, Identity, Inbox, Job, JobBuilder, LocalRegion, Node, PeerRegion};
use crate::wire::{EngineMetadata, RegionKind};

pub(super) const ROOMY_INBOX: usize = 64 << 20;

pub(super) struct Process {
    pub node: Node,
    pub inbox: Arc<Inbox>,
    pub metadata: EngineMetadata,
    network: Rc<RefCell<Network>>,
    born: Instant,
    regions: u64,
}

impl Process {
    /// `instance` is not zero.
    pub fn start(
        network: &Rc<RefCell<Network>>,
        nics: Range<usize>,
        instance: u64,
        active: bool,
        inbox_bytes: usize,
    ) -> Self {
        let (name, secret) = (format!("process {instance}"), !instance);
        let rails: Vec<_> = nics.map(|nic| open_rail(network, nic, instance)).collect();
        let metadata = EngineMetadata {
            name: name.clone(),
            instance,
            secret,
            active,
            notification_limit: inbox_bytes as u64,
            rails: rails.iter().map(|(traits, _)| traits.address.clone()).collect(),
        };
        let (inbox, born) = (Arc::new(Inbox::new(inbox_bytes)), Instant::now());
        let (identity, now) = (Identity { name, instance, secret }, born + network.borrow().now);
        let node = Node::new(identity, rails, inbox.clone(), TIMEOUT, now);
        Self { node, inbox, metadata, network: network.clone(), born, regions: 0 }
    }

    pub fn tick(&mut self) -> &mut Node {
        self.node.tick(self.born + self.network.borrow().now);
        &mut self.node
    }

    /// Registers new memory. Like a GPU's that the provider cannot take, `staged` memory is on no rail.
    pub fn register(&mut self, seams: Vec<u64>, near: u64, staged: bool) -> Arc<LocalRegion> {
        let address = self.network.borrow().heap.allocate(seams[seams.len() - 1] as usize);
        let rails = if staged { 0 } else { self.metadata.rails.len() };
        let register_on = |rail| {
            let register = |(&start, &end): (&u64, &u64)| {
                let (address, len) = (address + start as usize, (end - start) as usize);
                let range = Exposure { address, len, device: None, dmabuf: None, remote: true };
                // SAFETY: the heap outlives every process.
                unsafe { self.node.rail(rail).register(range) }.unwrap()
            };
            (rail, [0].iter().chain(&seams).zip(&seams).map(register).collect())
        };
        let registrations: Vec<_> = (0..rails).map(register_on).collect();
        let kind = if staged { RegionKind::Gpu { may_stage: true } } else { RegionKind::Host };
        let mut region =
            LocalRegion::new(address, kind, seams, near, None).with_registrations(&registrations);
        self.regions += 1;
        region.region.id = self.regions;
        let region = Arc::new(region);
        self.node.add_region(region.clone());
        region
    }

    pub fn export(&self, region: &LocalRegion) -> Arc<PeerRegion> {
        Arc::new(region.metadata(self.metadata.instance).into())
    }

    pub fn post(&mut self, job: &Arc<Job>, note: Option<Vec<u8>>) {
        job.begin().unwrap();
        self.tick().start(job.clone(), note);
    }
}

/// Plans a transfer between one pair of regions, unless no way joins them.
pub(super) fn plan(
    contact: &Arc<Contact>,
    operation: Operation,
    (local, remote): (&Arc<LocalRegion>, &Arc<PeerRegion>),
    pieces: impl IntoIterator<Item = Piece>,
) -> Option<Arc<Job>> {
    let mut builder = JobBuilder::new(contact, operation, 0);
    let joint = builder.join(local, remote).ok()?;
    pieces.into_iter().for_each(|piece| builder.push(joint, piece));
    Some(builder.finish())
}
