//! What the targets in `fuzz/` do with their input. Each panics if the code under test misbehaves.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use super::network::{Medium, Network};
use super::process::{Kind, Process, plan};
use super::{TIMEOUT, millis};
use crate::plan::{Operation, Piece};
use crate::request::{Job, LocalRegion, PeerRegion};
use crate::wire::{
    self, EngineMetadata, HEAD_BYTES, Head, MIN_MESSAGE_BYTES, Metadata, RegionMetadata,
};

const REGION_BYTES: u64 = 3000;

/// Two processes, on NICs 0 and 1 and on NICs 2 and 3, and the transfers between them.
struct Bench {
    processes: [Process; 2],
    network: Rc<RefCell<Network>>,
    jobs: Vec<Arc<Job>>,
    /// The ranges on both sides of each region, which nothing may write.
    guards: Vec<(usize, usize)>,
}

impl Bench {
    fn new(kind: Medium) -> Self {
        let network = Rc::new(RefCell::new(Network::new(kind, 4, 1, 0)));
        let processes = [(0..2, 1), (2..4, 2)]
            .map(|(nics, id)| Process::start(&network, nics, id, false, 8192));
        Self { processes, network, jobs: Vec::new(), guards: Vec::new() }
    }

    fn register(&mut self, side: usize) -> Arc<LocalRegion> {
        let heap = self.network.borrow().heap.clone();
        self.guards.push((heap.allocate(64), 64));
        let region = self.processes[side].register(vec![1000, REGION_BYTES], 3, Kind::Gpu);
        self.guards.push((heap.allocate(64), 64));
        heap.store(
            &[(region.address as usize, REGION_BYTES as usize)],
            &[1; REGION_BYTES as usize],
        );
        region
    }

    /// Posts a read and a write from `side`, each with a large piece, small ones and a note.
    fn post(&mut self, side: usize, peer: EngineMetadata, remote: &Arc<PeerRegion>) {
        let Ok(peer_info) = self.processes[side].add_peer(peer) else { return };
        let local = self.register(side);
        let small = (0..5).map(|index| Piece { local: 30 * index, remote: 40 * index, len: 20 });
        let len = remote.segment_bounds.len().min(1500);
        let large = Piece { local: 500, remote: remote.segment_bounds.len() - len, len };
        let pieces = small
            .chain([large])
            .filter(|piece| piece.remote + piece.len <= remote.segment_bounds.len());
        for operation in [Operation::Read, Operation::Write] {
            let Some(job) = plan(&peer_info, operation, (&local, remote), pieces.clone()) else {
                return;
            };
            self.processes[side].post(&job, Some(wire::encode_note("sender", &[2; 1200])));
            self.jobs.push(job);
        }
    }

    fn exported(&mut self, side: usize) -> (EngineMetadata, Arc<PeerRegion>) {
        let region = self.register(side);
        (self.processes[side].metadata.clone(), self.processes[side].export(&region))
    }

    fn step(&mut self, milliseconds: u64) {
        self.network.borrow_mut().advance(millis(milliseconds));
        for process in &mut self.processes {
            process.turn();
            process.inbox.collect();
        }
    }

    fn finish(mut self) {
        let deadline = self.network.borrow().now + 8 * TIMEOUT;
        for step in 0.. {
            if !self.jobs.iter().any(|job| job.is_running()) {
                break;
            }
            assert!(self.network.borrow().now < deadline, "a transfer hangs");
            self.step(if step < 30 { 3 } else { 250 });
        }
        let guards = self.network.borrow().heap.load(&self.guards);
        assert!(guards.iter().all(|&byte| byte == 0), "bytes landed outside a region");
        assert_eq!(self.network.borrow().held()[2], 0, "buffers leaked");
    }
}

/// Decodes the input as it is, and as a record under a right magic, version and checksum.
fn decode<M: Metadata + PartialEq + std::fmt::Debug>(input: &[u8]) -> Option<M> {
    let _ = M::decode(input);
    let mut blob = [&M::MAGIC[..], &[wire::VERSION], input].concat();
    blob.extend(crc32fast::hash(&blob).to_le_bytes());
    let metadata = M::decode(&blob).ok()?;
    assert_eq!(M::decode(&metadata.encode()).as_ref(), Ok(&metadata));
    Some(metadata)
}

/// Loads an engine's metadata, and starts transfers with that peer.
pub fn engine_metadata(input: &[u8]) {
    let Some(mut metadata) = decode::<EngineMetadata>(input) else { return };
    let mut bench = Bench::new(Medium::Slingshot);
    // Otherwise hardly any input would name a provider that we have.
    for rail in metadata.rails.iter_mut().filter(|rail| rail.provider.is_empty()) {
        rail.provider = bench.processes[0].metadata.rails[0].provider.clone();
    }
    let (_, remote) = bench.exported(1);
    bench.post(0, metadata, &remote);
    bench.finish();
}

/// Loads a region's metadata, and starts transfers with that region.
pub fn region_metadata(input: &[u8]) {
    let Some(metadata) = decode::<RegionMetadata>(input) else { return };
    let mut bench = Bench::new(Medium::Slingshot);
    let (peer, _) = bench.exported(1);
    bench.post(0, peer, &Arc::new(metadata.into()));
    bench.finish();
}

/// Decodes a message's head, and its tail as a table and as a note.
pub fn message(input: &[u8]) {
    if let Some((sender, message, _)) = wire::decode_note(input.to_vec()) {
        assert!(input.starts_with(&message) && sender.len() <= 3 * input.len());
    }
    let Ok((head, tail)) = Head::decode(input) else { return };
    assert_eq!(Head::decode(&head.encode()), Ok((head, &[][..])));
    if let wire::Body::Read(active_message) | wire::Body::Write(active_message) = head.body
        && let Some((rows, rest)) = wire::read_table(tail, active_message.rows)
    {
        assert_eq!(wire::table_bytes(rows.count()) + rest.len(), tail.len());
    }
}

/// Feeds messages to two engines that have transfers under way in both directions.
///
/// Each message is a byte of choices, a byte of length, 16 bytes of a head's body, and its tail. It
/// gets the secret, sender and epoch of a real message, since no fuzzer would guess those.
pub fn node(mut input: &[u8]) {
    let mut bench = Bench::new(Medium::Leased);
    for side in 0..2 {
        let (peer, remote) = bench.exported(1 - side);
        bench.post(side, peer, &remote);
    }
    bench.network.borrow_mut().tap = Some(Vec::new());
    bench.step(3);
    while let Some((&[choices, len, ref body @ ..], rest)) = input.split_first_chunk::<18>() {
        let longest = MIN_MESSAGE_BYTES as usize - HEAD_BYTES;
        let len = usize::from(len) * if choices & 0x80 == 0 { 1 } else { 4 };
        let tail;
        (tail, input) = rest.split_at(len.min(longest).min(rest.len()));
        let mut network = bench.network.borrow_mut();
        let seen = network.tap.iter().flatten().rev().take(usize::from(choices & 15) + 1);
        if let Some((from, to, mut head)) = seen.last().copied() {
            head.epoch += u64::from(choices >> 4 & 1);
            let mut message = [&head.encode()[..], tail].concat();
            message[25..][..body.len()].copy_from_slice(body);
            network.inject(from, to, message);
        }
        drop(network);
        bench.step([0, 1, 3, 400][usize::from(choices >> 5 & 3)]);
    }
    bench.finish();
}

#[test]
fn the_fuzz_targets_take_noise() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let input: Vec<_> = (0..rng.usize(..200)).map(|_| rng.u8(..7)).collect();
        [engine_metadata, region_metadata, message, node].iter().for_each(|target| target(&input));
    }
}
