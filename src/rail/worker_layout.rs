//! How many workers an engine has, and which rails each owns. It does no I/O.
//!
//! Worker 0 has the express rails, and the others move the bulk.

/// Beyond about this many streams, memory bandwidth is the limit and not cores.
const USEFUL_STREAMS: usize = 8;
/// With offloading NICs, same-host copies get this many more workers.
const USEFUL_COPIERS: usize = 4;
/// The limit over all interfaces. Each stream costs descriptors, and an rkey in all region metadata.
const MAX_STREAMS: usize = 16;

/// How many threads may move bulk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Threads {
    /// One worker has every rail.
    One,
    /// As many as the rails can use, up to this number.
    AtMost(usize),
    /// This number, unless the rails cannot be shared among so many.
    Exactly(usize),
}

#[derive(Debug)]
pub(super) struct WorkerLayout {
    /// The number of workers other than worker 0.
    workers: usize,
    /// How many of those have streams on the NICs.
    streaming: usize,
    nics: usize,
    /// The NICs move the bytes themselves, so that one stream fills each.
    offloaded: bool,
}

impl WorkerLayout {
    pub fn new(threads: Threads, nics: usize, offloaded: bool, same_host: bool) -> Self {
        let (useful, most) = match (offloaded, same_host) {
            (true, true) => (nics + USEFUL_COPIERS, nics + MAX_STREAMS),
            (true, false) => (nics, nics),
            (false, _) => (USEFUL_STREAMS, MAX_STREAMS),
        };
        let workers = match threads {
            Threads::One => 0,
            Threads::AtMost(limit) => limit.clamp(1, useful),
            Threads::Exactly(count) => count.clamp(1, most),
        };
        // A stream keeps a thread busy at both ends. If those share their CPUs, the model needs some left.
        let streaming = match threads {
            Threads::AtMost(limit) if !offloaded => workers.min(limit - limit / 4).max(1),
            _ => workers,
        };
        Self { workers: if same_host { workers } else { streaming }, streaming, nics, offloaded }
    }

    /// The worker of each stream on a NIC. Only the first stream is essential.
    pub fn streams(&self, nic: usize) -> Vec<usize> {
        let each = if self.offloaded { 1 } else { MAX_STREAMS / self.nics };
        match each.max(1).min(self.streaming) {
            0 => vec![0],
            each => {
                let bulk = (0..each).map(|stream| 1 + (nic * each + stream) % self.streaming);
                bulk.chain((!self.offloaded).then_some(0)).collect()
            }
        }
    }

    /// The worker of each same-host rail. A copy can block on a page fault, so copiers avoid the
    /// NICs' workers where there are others.
    pub fn copiers(&self) -> Vec<usize> {
        let first = if self.offloaded && self.workers > self.nics { self.nics + 1 } else { 1 };
        (first..=self.workers).take(MAX_STREAMS).chain([0]).collect()
    }

    /// A dedicated worker for a rail on which any call can block on a GPU.
    pub fn dedicated_worker(&self) -> usize {
        if self.workers == 0 { 0 } else { self.workers + 1 }
    }

    /// Whether that worker's rails are kept free of bulk.
    pub fn is_express(&self, worker: usize) -> bool {
        worker == 0 && self.workers > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout(threads: Threads, nics: usize, offloaded: bool) -> (Vec<Vec<usize>>, Vec<usize>) {
        let worker_layout = WorkerLayout::new(threads, nics, offloaded, true);
        ((0..nics).map(|nic| worker_layout.streams(nic)).collect(), worker_layout.copiers())
    }

    #[test]
    fn each_nic_gets_a_worker_and_copiers_get_the_rest() {
        let apart = [[1], [2], [3], [4]].map(Vec::from).to_vec();
        assert_eq!(layout(Threads::AtMost(32), 4, true), (apart.clone(), vec![5, 6, 7, 8, 0]));
        assert_eq!(layout(Threads::AtMost(4), 4, true), (apart, vec![1, 2, 3, 4, 0]));
        assert_eq!(layout(Threads::AtMost(0), 2, true), (vec![vec![1]; 2], vec![1, 0]));
    }

    #[test]
    fn an_interface_gets_a_stream_for_each_worker_and_an_express_one() {
        let all = vec![1, 2, 3, 4, 5, 6, 7, 8, 0];
        assert_eq!(layout(Threads::AtMost(32), 2, false), (vec![all.clone(); 2], all));
        assert_eq!(layout(Threads::Exactly(8), 8, false).0[5], [3, 4, 0]);
    }

    #[test]
    fn streams_take_three_quarters_of_a_share_that_was_not_asked_for() {
        let (streams, copiers) = layout(Threads::AtMost(8), 1, false);
        assert_eq!((&streams[0][..], copiers.len()), (&[1, 2, 3, 4, 5, 6, 0][..], 9));
        assert_eq!(layout(Threads::Exactly(8), 1, false).0[0].len(), 9);
        assert_eq!(WorkerLayout::new(Threads::AtMost(8), 1, false, false).dedicated_worker(), 7);
    }

    #[test]
    fn a_single_worker_has_one_rail_of_each() {
        assert_eq!(layout(Threads::One, 2, false), (vec![vec![0]; 2], vec![0]));
    }

    #[test]
    fn every_worker_has_a_rail_and_the_rails_fit_one_word() {
        let cases = (1..=32).map(|nics| (nics, true)).chain((0..=8).map(|nics| (nics, false)));
        for ((nics, offloaded), count) in cases.flat_map(|case| (1..70).map(move |n| (case, n))) {
            let worker_layout = WorkerLayout::new(Threads::Exactly(count), nics, offloaded, true);
            let streams = (0..nics).flat_map(|nic| worker_layout.streams(nic));
            let rails: Vec<_> = streams.chain(worker_layout.copiers()).collect();
            assert!(rails.len() < crate::wire::MAX_RAILS && worker_layout.workers <= count);
            assert!((0..worker_layout.dedicated_worker()).all(|worker| rails.contains(&worker)));
        }
    }
}
