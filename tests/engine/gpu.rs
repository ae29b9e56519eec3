//! GPU memory on whichever provider there is, between engines of one process.

use slingrail::Operation::Write;
use slingrail::Path;

use crate::rig::Kind::{Gpu, Host, Vmm};
use crate::rig::{self, MIB, Pair, engine};

rig::tests![
    gpu_memory_moves_between_engines,
    vmm_memory_moves_between_engines,
    gpu_memory_is_staged_on_request,
    an_engine_goes_on_when_its_neighbours_close,
];

fn gpu_memory_moves_between_engines() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    for kinds in [(Gpu(0), Gpu(5)), (Gpu(2), Host), (Host, Gpu(7))] {
        let pair = Pair::new(&a, &b, kinds, 3 * MIB);
        pair.check_every_shape();
        if pair.here.region.path() == Path::Direct && pair.there.region.path() == Path::Direct {
            assert_eq!(pair.way.peer.counters().staged_bytes, 0);
        }
    }
}

fn vmm_memory_moves_between_engines() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    for kinds in [(Vmm(1), Vmm(6)), (Gpu(1), Vmm(1))] {
        Pair::new(&a, &b, kinds, 6 * MIB).check_every_shape();
    }
}

fn gpu_memory_is_staged_on_request() {
    let (a, b) = (engine("a", &[]), engine("b", &[("gpu_path", "staged")]));
    let pair = Pair::new(&a, &b, (Gpu(0), Gpu(3)), 3 * MIB);
    assert_eq!(pair.there.region.path(), Path::Staged);
    assert_eq!(pair.there.region.device(), Some(&rig::gpu(3)));
    pair.check_every_shape();
    let counters = pair.way.peer.counters();
    assert_eq!(counters.staged_bytes, counters.bytes);
}

fn an_engine_goes_on_when_its_neighbours_close() {
    let a = engine("a", &[]);
    for ordinal in 0..4 {
        let b = engine("b", &[]);
        for (from, to) in [(&a, &b), (&b, &a), (&a, &a)] {
            let pair = Pair::new(from, to, (Gpu(0), Gpu(ordinal)), MIB);
            pair.check(Write, &pair.whole());
        }
    }
}
