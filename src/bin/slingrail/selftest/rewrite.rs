//! Rewrites a source and moves it again, many times, as a KV cache's pages are used again.
//!
//! A GPU that lacks a fence moves what its cache still holds, and reports success. Checking the target
//! would refresh that cache, so several rounds go to different slots before any is checked.

use crate::failure::Failure;
use crate::pair::{Direction, Layout, Pair, Placement};

/// Slots are small, so that all the memory that the rounds touch stays in the GPU's cache.
const SLOT_BYTES: usize = 32 << 10;
const SLOTS: usize = 8;
const PASSES: usize = 4;

/// One piece for a copy call, and many for a kernel.
fn layouts(slot: usize) -> [Layout; 2] {
    [(1, 8191, 3, 0), (128, 129, 8200, 190)].map(|(count, len, start, stride)| Layout {
        count,
        len,
        source: Placement { start, stride },
        target: Placement { start: slot * SLOT_BYTES + start, stride },
    })
}

/// Returns the number of rounds.
pub fn run(pair: &mut Pair, direction: Direction) -> Result<usize, Failure> {
    pair.fill_start(direction, SLOTS * SLOT_BYTES)?;
    let prepare = |layout: Layout| pair.prepare(direction, layout.len, &layout.pieces());
    let transfers: Vec<Vec<_>> = (0..SLOTS)
        .map(|slot| layouts(slot).into_iter().map(prepare).collect())
        .collect::<Result<_, _>>()?;
    for pass in 0..PASSES {
        let mut seeds = Vec::new();
        for slots_transfers in &transfers {
            seeds.push(pair.rewrite_source(direction, SLOT_BYTES)?);
            for transfer in slots_transfers {
                transfer.post(None)?;
                transfer.wait()?;
            }
        }
        for (slot, seed) in seeds.into_iter().enumerate() {
            let part = slot * SLOT_BYTES..(slot + 1) * SLOT_BYTES;
            pair.verify_part(direction, &layouts(slot), seed, part).map_err(|failure| {
                let round = pass * SLOTS + slot + 1;
                Failure::Failed(format!("rewrite {round} of the source did not arrive: {failure}"))
            })?;
        }
    }
    Ok(PASSES * SLOTS)
}
