//! Tries the interleavings of the hand-over between threads, on the product's own files.
#![allow(dead_code, reason = "the models use a part")]

mod parts;
mod planes;
mod primitives;
mod routes;

#[path = "../../src/progress/handover"]
mod handover {
    pub mod combining_lock;
    pub mod planes;
    pub mod slot;
    pub mod wake_flag;

    use crate::{parts, primitives};
}

#[path = "../../src/request"]
mod request {
    pub mod in_flight;
    pub mod routes;

    use crate::primitives;
}

#[path = "../../src/sys"]
mod sys {
    pub mod bits;
    pub mod critical;
    pub mod time;
}

/// Every interleaving with up to this many preemptions.
fn model(preemptions: usize, test: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    (builder.preemption_bound, builder.max_branches) = (Some(preemptions), 10_000);
    builder.check(test);
}
