//! Reads a registration through its own NIC, to see which bytes peers would get.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::fabric::{
    AddressVector, CompletionQueue, Context, Domain, Endpoint, FabricError, Opcode, Request,
};
use crate::rail::Sample;
use crate::wire::RemoteKey;

/// A read within one NIC takes microseconds, unless its link is down.
const TIME_LIMIT: Duration = Duration::from_millis(500);

/// The endpoint is closed before the memory that it uses is freed.
pub(super) struct Checker {
    endpoint: Endpoint,
    cq: Arc<CompletionQueue>,
    target: u64,
    memory: Box<(Context, Sample)>,
    /// A read is still in flight, and owns `memory`.
    is_busy: bool,
}

impl Checker {
    pub fn new(domain: &Arc<Domain>, target: &Endpoint) -> Result<Self, FabricError> {
        let (av, cq) = (AddressVector::open(domain)?, CompletionQueue::open(domain, 64)?);
        let (endpoint, target) = (Endpoint::sender(domain, &cq, &av)?, av.insert(&target.name()?)?);
        let memory = Box::new((Context::default(), [0; size_of::<Sample>()]));
        Ok(Self { endpoint, cq, target, memory, is_busy: false })
    }

    /// Gives `None` if the NIC gives no answer.
    pub fn read(&mut self, from: RemoteKey, len: usize) -> Result<Option<Sample>, String> {
        if self.is_busy && self.cq.poll(drop) == 0 {
            return Ok(None);
        }
        let (context, bytes) = (&raw mut self.memory.0, &raw mut self.memory.1);
        let (mut request, piece) =
            (Request::default(), (bytes as usize, from.origin, len.min(size_of::<Sample>())));
        request.set_rma(Opcode::Read, 0, from.key, std::iter::once(piece));
        let (deadline, mut outcome) = (Instant::now() + TIME_LIMIT, None);
        self.is_busy = false;
        while outcome.is_none() && Instant::now() < deadline {
            // SAFETY: the memory is left alone while `is_busy`, and outlives the endpoint.
            self.is_busy = self.is_busy
                || unsafe { self.endpoint.post(&request, self.target, context, false) }.is_ok();
            self.cq.poll(|completion| outcome = Some(completion.result));
            std::thread::yield_now();
        }
        self.is_busy &= outcome.is_none();
        match outcome {
            Some(Ok(_)) => Ok(Some(self.memory.1)),
            Some(Err(failure)) if failure.code == libc::EIO && !failure.is_loss => {
                Err(failure.reason)
            }
            _ => Ok(None),
        }
    }
}
