//! The engine's own cost and growth. `scripts/bench engine` runs it on a provider that does nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use slingrail::{
    Descriptor, Engine, HostBuffer, Operation, Peer, Region, RemoteRegion, Result, Settings,
    Transfer,
};

/// Large enough not to be packed. No byte is touched, so the pool takes no memory.
const PIECE: usize = 32 << 10;
const POOL_PIECES: usize = 1 << 14;

static HEAP: AtomicIsize = AtomicIsize::new(0);

struct Counting;

// SAFETY: this allocator only counts bytes, and leaves the rest to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.fetch_add(layout.size() as isize, Relaxed);
        // SAFETY: the caller upholds `GlobalAlloc`'s contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        HEAP.fetch_sub(layout.size() as isize, Relaxed);
        // SAFETY: the caller upholds `GlobalAlloc`'s contract.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[derive(Clone, Copy, Default)]
struct Cost {
    time: Duration,
    heap: isize,
}

impl Cost {
    fn add<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let (heap, began) = (HEAP.load(Relaxed), Instant::now());
        let result = work();
        self.time += began.elapsed();
        self.heap += HEAP.load(Relaxed) - heap;
        result
    }
}

struct Side {
    engine: Engine,
    pool: Region,
}

impl Side {
    /// An engine on one NIC with no progress thread, so the caller drives its one worker.
    fn new() -> Result<Self> {
        let mut settings = Settings::default();
        (settings.nics, settings.progress_thread) = (vec!["null0".into()], false);
        Self::with(settings)
    }

    fn with(settings: Settings) -> Result<Self> {
        let engine = Engine::new("bench", settings)?;
        let pool = engine.register(Arc::new(HostBuffer::new(PIECE * POOL_PIECES)?))?;
        Ok(Self { engine, pool })
    }

    fn connect(&self, other: &Self) -> Result<(Peer, RemoteRegion)> {
        let peer = self.engine.add_peer(&other.engine.metadata())?;
        let remote = peer.load_region(&other.pool.metadata())?;
        Ok((peer, remote))
    }

    /// Prepares a read of pieces that cannot be merged. On an unknown provider, a write would use
    /// active messages instead of RMA.
    fn prepare(&self, (peer, remote): &(Peer, RemoteRegion), count: usize) -> Result<Transfer> {
        let offset = |index: usize| index * 7 % POOL_PIECES * PIECE;
        let piece = |index| Descriptor {
            local: &self.pool,
            local_offset: offset(index),
            remote,
            remote_offset: offset(index + 1),
            len: PIECE,
        };
        peer.prepare(Operation::Read, (0..count).map(piece))
    }
}

fn run(transfer: &Transfer) -> Result<()> {
    transfer.post(None)?;
    transfer.wait()
}

/// The best of several tries, each in an engine of its own.
fn best_of(count: usize, measure: fn(usize) -> Result<Cost>) -> Result<Cost> {
    let costs = (0..5).map(|_| measure(count)).collect::<Result<Vec<_>>>()?;
    Ok(costs.into_iter().min_by_key(|cost| cost.time).unwrap_or_default())
}

fn descriptors(count: usize) -> Result<Cost> {
    let (side, mut cost) = (Side::new()?, Cost::default());
    let own = side.connect(&side)?;
    run(&side.prepare(&own, 1)?)?;
    let transfer = cost.add(|| side.prepare(&own, count))?;
    cost.add(|| run(&transfer))?;
    Ok(cost)
}

fn regions(count: usize) -> Result<Cost> {
    let (side, mut cost) = (Side::new()?, Cost::default());
    let (peer, buffer) = (side.connect(&side)?.0, Arc::new(HostBuffer::new(PIECE)?));
    let held = cost.add(|| -> Result<_> {
        let locals =
            (0..count).map(|_| side.engine.register(buffer.clone())).collect::<Result<Vec<_>>>()?;
        let remotes = locals
            .iter()
            .map(|local| peer.load_region(&local.metadata()))
            .collect::<Result<Vec<_>>>()?;
        let piece = |(local, remote)| Descriptor {
            local,
            local_offset: 0,
            remote,
            remote_offset: 0,
            len: PIECE,
        };
        run(&peer.prepare(Operation::Read, locals.iter().zip(&remotes).map(piece))?)?;
        Ok((locals, remotes))
    })?;
    let heap = cost.heap;
    cost.add(|| drop(held));
    Ok(Cost { heap, ..cost })
}

/// Counts only the initiator's cost of adding each peer and reading from it.
fn peers(count: usize) -> Result<Cost> {
    let (side, mut cost, mut held) = (Side::new()?, Cost::default(), Vec::with_capacity(count));
    for _ in 0..count {
        let other = Side::new()?;
        let known = cost.add(|| side.connect(&other))?;
        let transfer = cost.add(|| side.prepare(&known, 1))?;
        cost.add(|| transfer.post(None))?;
        while cost.add(|| transfer.poll()).is_pending() {
            other.engine.progress();
        }
        transfer.wait()?;
        cost.add(|| drop(transfer));
        held.push((known, other));
    }
    Ok(cost)
}

fn operations_per_second(total: usize) -> Result<f64> {
    let side = Side::new()?;
    let own = side.connect(&side)?;
    let (transfer, mut cost) = (side.prepare(&own, 10_000)?, Cost::default());
    cost.add(|| (0..total / 10_000).try_for_each(|_| run(&transfer)))?;
    Ok(own.0.counters().operations as f64 / cost.time.as_secs_f64())
}

/// Reposts one READ of 4 KiB. With a notification, this thread also does the target's part.
fn small_transfers(count: usize, notification: Option<&[u8]>) -> Result<()> {
    let (near, far) = (Side::new()?, Side::new()?);
    let (peer, remote) = near.connect(&far)?;
    let piece = Descriptor {
        local: &near.pool,
        local_offset: 0,
        remote: &remote,
        remote_offset: 0,
        len: 4096,
    };
    let transfer = peer.prepare(Operation::Read, [piece])?;
    for _ in 0..count {
        transfer.post(notification)?;
        // Each of these waits is one turn. The first completes the read, and sends the notification.
        while notification.is_some()
            && transfer.wait_for(Duration::from_nanos(1)).is_pending()
            && far.engine.wait_for_notifications(Duration::from_nanos(1))?.is_empty()
        {
            std::thread::yield_now();
        }
        transfer.wait()?;
    }
    Ok(())
}

/// The best of several tries, with a NIC for each worker. The caller sleeps, and so takes no core.
fn operations_per_second_with(workers: usize) -> Result<f64> {
    let mut settings = Settings::default();
    settings.nics = (0..workers).map(|nic| format!("null{nic}")).collect();
    settings.threads = Some(workers);
    let side = Side::with(settings)?;
    let own = side.connect(&side)?;
    let transfers = (0..4).map(|_| side.prepare(&own, 1_000_000)).collect::<Result<Vec<_>>>()?;
    let mut best = 0f64;
    for _ in 0..5 {
        let (began, before) = (Instant::now(), own.0.counters().operations);
        while began.elapsed() < Duration::from_millis(300) {
            let idle = transfers.iter().filter(|transfer| transfer.poll().is_ready());
            idle.into_iter().try_for_each(|transfer| transfer.post(None))?;
            std::thread::sleep(Duration::from_millis(5));
        }
        let operations = own.0.counters().operations - before;
        best = best.max(operations as f64 / began.elapsed().as_secs_f64());
    }
    Ok(best)
}

fn scaling() -> Result<()> {
    let one = operations_per_second_with(1)?;
    for workers in [2, 4] {
        let many = operations_per_second_with(workers)?;
        println!(
            "{workers} workers: {:.1} million operations a second, {:.2} times one's",
            many / 1e6,
            many / one
        );
    }
    Ok(())
}

fn reposting(count: usize) -> Result<Duration> {
    let side = Side::new()?;
    let own = side.connect(&side)?;
    let transfer = side.prepare(&own, count)?;
    let mut times = Vec::new();
    for _ in 0..15 {
        let mut cost = Cost::default();
        cost.add(|| transfer.post(None))?;
        transfer.wait()?;
        times.push(cost.time);
    }
    times.sort();
    Ok(times[times.len() / 2])
}

fn resident_mebibytes() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kibibytes = status
        .lines()
        .find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next()?.parse().ok());
    kibibytes.unwrap_or(f64::NAN) / 1024.0
}

/// The CPU time of this process's threads.
fn busy_seconds() -> f64 {
    let threads = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    let nanoseconds = threads.filter_map(|thread| {
        let counts = std::fs::read_to_string(thread.path().join("schedstat")).ok()?;
        counts.split(' ').next()?.parse::<f64>().ok()
    });
    nanoseconds.sum::<f64>() / 1e9
}

/// What libfabric and an engine add to a process, with the engine as both ends of packed transfers.
fn footprint() -> Result<()> {
    let (size, piece) = (64 << 20, 4096);
    let buffer = Arc::new(HostBuffer::new(size)?);
    (0..size).step_by(piece).try_for_each(|offset| buffer.write(offset, &[1]))?;
    let before = resident_mebibytes();
    let engine = Engine::new("bench", Settings::default())?;
    let (local, peer) = (&engine.register(buffer)?, engine.add_peer(&engine.metadata())?);
    let remote = &peer.load_region(&local.metadata())?;
    let rest = |state: &str| {
        std::thread::sleep(Duration::from_millis(100));
        let busy = busy_seconds();
        std::thread::sleep(Duration::from_secs(2));
        let (cores, resident) = ((busy_seconds() - busy) / 2.0, resident_mebibytes() - before);
        println!("{state}: {resident:.0} MiB resident, {cores:.4} cores while idle");
    };
    rest("before the first transfer");
    let pieces = (0..size).step_by(2 * piece).map(|offset| Descriptor {
        local,
        local_offset: offset,
        remote,
        remote_offset: offset + piece,
        len: piece,
    });
    for operation in [Operation::Read, Operation::Write].repeat(20) {
        run(&peer.prepare(operation, pieces.clone())?)?;
    }
    rest("after every worker has been busy");
    Ok(())
}

fn main() -> Result<()> {
    if std::env::args().any(|word| word == "--footprint") {
        return footprint();
    }
    let count_of = |flag| std::env::args().skip_while(|word| word != flag).nth(1)?.parse().ok();
    if let Some(total) = count_of("--operations") {
        return operations_per_second(total).map(drop);
    } else if let Some(count) = count_of("--small") {
        return small_transfers(count, None);
    } else if let Some(count) = count_of("--notified") {
        return small_transfers(count, Some(b"request 7"));
    }
    println!(
        "million operations a second on one core: {:.1}",
        operations_per_second(30_000_000)? / 1e6
    );
    scaling()?;
    for count in [100, 10_000, 1_000_000] {
        println!("reposting {count} descriptors: {:.1?}", reposting(count)?);
    }
    let kinds = [
        ("descriptors", 100_000, descriptors as fn(_) -> _),
        ("regions", 1_000, regions),
        ("peers", 30, peers),
    ];
    for (kind, count, measure) in kinds {
        let (few, many) = (best_of(count, measure)?, best_of(10 * count, measure)?);
        println!(
            "{} {kind}: {:.1?} and {} KiB of heap, which is {:.1} and {:.1} times what {count} take",
            10 * count,
            many.time,
            many.heap >> 10,
            many.time.div_duration_f64(few.time),
            many.heap as f64 / few.heap as f64
        );
    }
    Ok(())
}
