//! Packed operations whose bytes pass through both sides' GPU bounce pools, and never the host.
//!
//! A write gathers into a slot, sends `Offer`, and sends `BounceDone` once the target has read the
//! slot. A read sends `Gather`, reads the target's slot, sends `BounceDone`, and scatters once the
//! target has confirmed that it kept its slot until then.

use std::sync::Arc;
use std::time::Instant;

use slotmap::Key;

use super::Outgoing;
use super::state::{Endpoint, Op, OpKey, Stage};
use crate::plan::Operation;
use crate::rail::Posted;
use crate::request::{BounceSlot, Job, Side, Vacancy};
use crate::route::Leg;
use crate::sys::bits;
use crate::wire::{Body, RemoteKey};
use crate::worker::ports::Ports;

/// How many messages go through the host once the peer's bounce pool has refused one.
pub(super) const BYPASS_MESSAGES: u8 = 16;

/// An operation's slot in our bounce pool.
pub(super) struct Stored {
    pub slot: Arc<BounceSlot>,
    /// The receiving side has read the bytes into its own slot.
    pub is_fetched: bool,
}

/// A slot for the leg's next message, with its size. `None` sends that through the host.
pub(super) fn vacancy(
    job: &Job,
    leg: &Leg,
    endpoint: &Endpoint,
    now: Instant,
) -> Option<(Vacancy, usize)> {
    let lane = &job.peer.lanes[endpoint.opening.lane];
    let bounce_pool =
        job.local(leg).bounce_pools.iter().find(|bounce_pool| bounce_pool.rail == lane.local)?;
    let side = if job.operation == Operation::Write {
        Side::Outbound { peer: endpoint.opening.peer }
    } else {
        Side::Inbound
    };
    (endpoint.skips_bounce_pools == 0 && bits::has(job.remote(leg).bounce_rails, lane.remote))
        .then(|| (bounce_pool.take(side, endpoint.opening.serial, now), bounce_pool.slot_bytes))
}

impl Outgoing {
    pub(super) fn on_gathered(&mut self, key: OpKey, at: RemoteKey) {
        if at.is_sound() && self.tasks[&self.ops[key].task].job.operation == Operation::Read {
            self.fetches.push_back((key, at));
        }
    }

    /// Posts the reads of the slots that peers have filled. Returns whether any was posted.
    #[inline]
    pub(super) fn post_fetches(&mut self, ports: &mut Ports) -> bool {
        let waiting = self.fetches.len();
        for _ in 0..waiting {
            let Some((key, at)) = self.fetches.pop_front() else { break };
            let stored = self.stored.get(&key).filter(|stored| !stored.is_fetched);
            let (Some(stored), Some(&Op { turn, span, stage: Stage::AwaitingReply, .. })) =
                (stored, self.ops.get(key))
            else {
                continue;
            };
            let Some(port) = self.endpoints[turn.endpoint].port else { continue };
            let rma = stored.slot.fetch(at, span.bytes());
            // SAFETY: the operation keeps the slot until it has ended, and a bounce pool stays
            // registered.
            match unsafe { ports.rail(port).post(port.link, &rma, key.data().as_ffi()) } {
                Posted::Busy => self.fetches.push_back((key, at)),
                // Only NICs have bounce pools, so no CPU makes the copy.
                _ => self.enter_stage(key, Stage::Rma),
            }
        }
        self.fetches.len() < waiting
    }

    /// Sends `BounceDone`, once the operation's bytes have gone from one bounce pool to the other.
    pub(super) fn settle(&mut self, key: OpKey, ports: &mut Ports) {
        let endpoint = &self.endpoints[self.ops[key].turn.endpoint];
        let (Some(port), Some(stored)) = (endpoint.port, self.stored.get_mut(&key)) else {
            return self.retire(key, false);
        };
        stored.is_fetched = true;
        let body = Body::BounceDone { operation: key.data().as_ffi() };
        ports.send_or_queue(port, endpoint.head(self.instance, body), None);
        self.enter_stage(key, Stage::AwaitingReply);
    }
}
