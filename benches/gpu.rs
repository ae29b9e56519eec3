//! On a real GPU: copying against remapping, the gather kernel against a copy for each piece,
//! packing on the device, and what VMM chunks cost the host. The argument `chunks` runs only the last,
//! whose first column also holds on a simulated GPU.

#[path = "../tests/gpu/private.rs"]
mod private;

#[allow(dead_code, unused_imports, reason = "only a part is used")]
#[path = "../src"]
mod pure {
    pub mod plan;
    pub mod wire;
}

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use device::{Copier, Extent, Packed, Packing};
use private::{device, sys, twin};
use pure::plan::{Group, Piece, Planner, Regions, SegmentBounds};
use pure::wire;
use slingrail::vmm::{Allocation, Allocator, Cutoff, Reservation, Stream, Window};
use slingrail::{Descriptor, Device, DeviceBuffer, Engine, Memory, Operation, Region, Settings};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

fn main() -> Result {
    let Some(device) = Device::all()?.into_iter().next() else {
        println!("skipped: needs a HIP or CUDA GPU");
        return Ok(());
    };
    println!("{device:?}, version {}", device.runtime().probe()?.version);
    if !std::env::args().any(|argument| argument == "chunks") {
        copy_against_remap(&device)?;
        kernel_against_copies(&device)?;
        through_a_bounce_pool(&device)?;
    }
    chunks_against_ordinary_memory(&device)
}

/// The median time of `runs` calls, after one warm-up call.
fn median(runs: usize, mut run: impl FnMut() -> Result) -> Result<Duration> {
    run()?;
    let timed = |_| {
        let start = Instant::now();
        run().map(|()| start.elapsed())
    };
    let mut times = (0..runs).map(timed).collect::<Result<Vec<_>>>()?;
    times.sort();
    Ok(times[runs / 2])
}

fn label(bytes: usize) -> String {
    match bytes {
        MIB.. => format!("{} MiB", bytes / MIB),
        KIB.. => format!("{} KiB", bytes / KIB),
        _ => format!("{bytes} B"),
    }
}

/// Each step binds a new buffer to a one-slot window, writes it back, and waits.
fn copy_against_remap(device: &Device) -> Result {
    let (allocator, stream) = (Allocator::new(device)?, Stream::new(device)?);
    println!("\n| Buffer | Copy in and out, µs | Remap, µs |\n|---|---|---|");
    for size in [4, 64, 1024, 8192, 32_768, 131_072, 524_288].map(|kib| kib * KIB) {
        let mut buffers = [allocator.allocate(size)?, allocator.allocate(size)?].map(Arc::new);
        let mut step_micros = |cutoff| -> Result<f64> {
            let mut window = Window::new(&stream, &[size], cutoff)?;
            let time = median(101, || {
                buffers.swap(0, 1);
                window.bind(&buffers[..1])?;
                window.write_back()?;
                Ok(stream.synchronize()?)
            })?;
            Ok(time.as_secs_f64() * 1e6)
        };
        let copy = step_micros(Cutoff::Bytes(usize::MAX))?;
        let remap = step_micros(Cutoff::Off)?;
        println!("| {} | {copy:.0} | {remap:.0} |", label(size));
    }
    let automatic = Window::new(&stream, &[1], Cutoff::Automatic)?.cutoff();
    println!("\nThe automatic cutoff is {}.", label(automatic));
    Ok(())
}

/// Moves every other piece of a buffer to pinned host memory and back, 1 MiB a call.
fn kernel_against_copies(device: &Device) -> Result {
    const TOTAL: usize = 32 * MIB;
    let (buffer, private) = (DeviceBuffer::new(device, 2 * TOTAL)?, twin(device));
    let mut host = vec![0u8; TOTAL];
    let host = host.as_mut_ptr();
    // SAFETY: the vector outlives the pin, and the pin the copiers.
    let _pinned = unsafe { private.pin(host as usize, TOTAL) }?;
    let mut with_kernel = Copier::new(&private)?;
    let mut without = Copier::without_kernel(&private)?;
    let rate = |time: Duration| TOTAL as f64 / time.as_secs_f64() / 1e9;

    println!("\n| Piece | Gather, GB/s | Scatter, GB/s | Gather by copy calls, GB/s |");
    println!("|---|---|---|---|");
    for len in [256, 4 * KIB, 32 * KIB, MIB] {
        let piece = |index| Extent { address: buffer.address() + 2 * index * len, len };
        let pieces: Vec<_> = (0..TOTAL / len).map(piece).collect();
        let measure = |runs, copier: &mut Copier, gathers| {
            let time = median(runs, || {
                for (call, pieces) in pieces.chunks(MIB / len).enumerate() {
                    // SAFETY: both ends outlive the wait, and each call has its own host bytes.
                    unsafe {
                        let host = host.add(call * MIB);
                        match gathers {
                            true => copier.gather(pieces, host)?,
                            false => copier.scatter(host, pieces)?,
                        };
                    }
                }
                Ok(copier.wait(Duration::from_secs(60))?)
            });
            time.map(rate)
        };
        let gather = measure(21, &mut with_kernel, true)?;
        let scatter = measure(21, &mut with_kernel, false)?;
        let copies = measure(3, &mut without, true)?;
        println!("| {} | {gather:.1} | {scatter:.1} | {copies:.2} |", label(len));
    }
    Ok(())
}

/// Times the sender's and the receiver's work for SGLang's 1.3 million pieces of 256 B: plan, write
/// or check each message's table, and gather into a slot or scatter from it. Each end has one
/// thread.
fn through_a_bounce_pool(device: &Device) -> Result {
    const LAYERS: usize = 160;
    const TOKENS: usize = 8192;
    const LEN: usize = 256;
    const SLOT: usize = 2 * MIB;
    const LAYER: usize = 2 * TOKENS * LEN;
    let [from, to, slot] =
        [LAYERS * LAYER, LAYERS * LAYER, SLOT].map(|size| DeviceBuffer::new(device, size));
    let (from, to, slot) = (from?, to?, slot?);
    let (mut random, mut source) = (fastrand::Rng::with_seed(1), vec![0; from.size()]);
    random.fill(&mut source);
    from.write(0, &source)?;
    let [near, far] = [(); 2].map(|()| {
        let mut places: Vec<_> = (0..2 * TOKENS).map(|place| place * LEN).collect();
        random.shuffle(&mut places);
        places
    });
    let pages = || near.iter().zip(&far).take(TOKENS).map(|(&near, &far)| (near, far, LEN));
    let (layers, segment_bounds) =
        (|| (0..LAYERS).map(|layer| layer * LAYER), SegmentBounds([from.size() as u64].into()));
    let plan = |as_pattern: bool| {
        let (pattern, mut planner) =
            (pages().collect(), Planner::new(if as_pattern { 0 } else { LAYERS * TOKENS }));
        sys::pages::prefer_huge_pages(planner.room());
        let regions = Regions {
            local: planner.add_local(&segment_bounds),
            remote: planner.add_remote(&segment_bounds),
        };
        for origin in layers() {
            if as_pattern {
                planner.repeat(regions, &pattern, [origin as u64; 2], u64::MAX);
                continue;
            }
            let piece = |(local, remote, len)| Piece {
                local: (origin + local) as u64,
                remote: (origin + remote) as u64,
                len: len as u64,
            };
            planner.extend(regions, pages().map(piece), u64::MAX);
        }
        planner.finish()
    };
    let (mut copier, mut extents) = (Copier::new(&twin(device))?, Vec::new());
    let mut tables = vec![vec![0; wire::table_bytes(SLOT / LEN)]; LAYERS];
    let mut carry = |groups: &[Group], ends: &[Packing]| -> Result {
        let mut tables = tables.iter_mut();
        for group in groups {
            let mut rest = group.span(0..group.bytes);
            while let Some(table) = (rest.bytes() > 0).then(|| tables.next()).flatten() {
                let (span, rows, after) = group.split(rest, SLOT as u64, 0, wire::MAX_ROWS);
                let within = |buffer: &DeviceBuffer, offset: u64, len: u64| {
                    assert!(offset + len <= (LAYERS * LAYER) as u64);
                    Extent { address: buffer.address() + offset as usize, len: len as usize }
                };
                for &packing in ends {
                    extents.clear();
                    if packing == Packing::Gather {
                        wire::write_table(
                            table,
                            group.counted_pieces(span).map(|it| (it.remote, it.len as u32)),
                        );
                        extents.extend(
                            group.counted_pieces(span).map(|it| within(&from, it.local, it.len)),
                        );
                    } else {
                        let (rows, _) =
                            wire::read_table(table, rows as u32).ok_or("a bad table")?;
                        extents.extend(rows.map(|(offset, len)| within(&to, offset, len.into())));
                    }
                    while !copier.has_room() {}
                    // SAFETY: the buffers outlive the wait, and one stream uses the slot in turn.
                    unsafe { copier.start(packing, Packed::Device(slot.address()), &extents) }?;
                }
                rest = after;
            }
        }
        Ok(copier.wait(Duration::from_secs(60))?)
    };

    println!("\n| 1,310,720 x 256 B through a bounce pool | GB/s |\n|---|---|");
    let row = |what: &str, run: &mut dyn FnMut() -> Result| -> Result {
        let rate = (LAYERS * TOKENS * LEN) as f64 / median(9, run)?.as_secs_f64() / 1e9;
        println!("| {what} | {rate:.1} |");
        Ok(())
    };
    let listed = plan(false);
    row("Planning from descriptors", &mut || {
        std::hint::black_box(plan(false));
        Ok(())
    })?;
    row("The sender, once that is planned", &mut || carry(&listed, &[Packing::Gather]))?;
    row("The sender, with that planning", &mut || carry(&plan(false), &[Packing::Gather]))?;
    row("The sender, with planning from a page list", &mut || {
        carry(&plan(true), &[Packing::Gather])
    })?;
    row("The receiver", &mut || carry(&listed, &[Packing::Scatter]))?;
    row("Both on one thread, from a page list", &mut || {
        carry(&plan(true), &[Packing::Gather, Packing::Scatter])
    })?;

    let mut landed = vec![0; to.size()];
    to.read(0, &mut landed)?;
    for (origin, (near, far, len)) in
        layers().flat_map(|origin| pages().map(move |it| (origin, it)))
    {
        assert!(source[origin + near..][..len] == landed[origin + far..][..len], "wrong bytes");
    }
    Ok(())
}

/// Reads half the blocks of a pool, in random order, through a mapping and with a new transfer each
/// time. Only the start of each block moves, so that the times are the host's.
fn chunks_against_ordinary_memory(device: &Device) -> Result {
    const POOL: usize = 640 * MIB;
    const BLOCK: usize = 32 * KIB;
    const RUNS: usize = 21;
    let mut settings = Settings::default();
    settings.set("provider", "shm")?;
    let (ours, theirs) = (Engine::new("ours", settings.clone())?, Engine::new("theirs", settings)?);
    let (peer, mut random) = (ours.add_peer(&theirs.metadata())?, fastrand::Rng::with_seed(1));
    let [near, far] = [(); 2].map(|()| {
        let mut places: Vec<_> = (0..POOL).step_by(BLOCK).collect();
        random.shuffle(&mut places);
        places[..places.len() / 2].to_vec()
    });

    println!(
        "\n| 10,240 random blocks | Prepare and drop, µs | With one run, µs | Run again, µs |"
    );
    println!("|---|---|---|---|");
    for chunk in [None, Some(20 * MIB), Some(2 * MIB)] {
        let pool = |engine: &Engine| -> Result<Region> {
            let Some(chunk) = chunk else {
                return Ok(engine.register(Arc::new(DeviceBuffer::new(device, POOL)?))?);
            };
            let allocate = |_| Ok(Arc::new(Allocation::new(device, chunk)?));
            let chunks = (0..POOL / chunk).map(allocate).collect::<Result<Vec<_>>>()?;
            Ok(engine.register(Arc::new(Reservation::new(device, POOL)?.map(0, &chunks)?))?)
        };
        let (local, exposed) = (&pool(&ours)?, pool(&theirs)?);
        let remote = &peer.load_region(&exposed.metadata())?;
        let block = |(&local_offset, &remote_offset)| Descriptor {
            local,
            local_offset,
            remote,
            remote_offset,
            len: 16,
        };
        let prepare = || peer.prepare(Operation::Read, near.iter().zip(&far).map(block));
        let run = |transfer: &slingrail::Transfer| -> Result {
            transfer.post(None)?;
            Ok(transfer.wait()?)
        };
        let kept = prepare()?;
        let [planned, fresh, again] = [
            median(RUNS, || Ok(prepare().map(drop)?))?,
            median(RUNS, || run(&prepare()?))?,
            median(RUNS, || run(&kept))?,
        ]
        .map(|time| time.as_micros());
        let memory = chunk.map_or("Ordinary".into(), |chunk| format!("Chunks of {}", label(chunk)));
        println!("| {memory} | {planned} | {fresh} | {again} |");
    }
    let counters = peer.counters();
    assert_eq!(counters.mapped_bytes, counters.bytes, "some bytes were not mapped");
    Ok(())
}
