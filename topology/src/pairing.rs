//! Chooses NICs: those that share the deepest ancestor, then known wiring, then an even share.

use std::collections::BTreeMap;

use crate::tree::{Ancestor, Device, Tree};
use crate::{PciAddress, Reason, ex235a};

/// A NIC is passed over if another's PCIe link is more than this many times as fast.
const SLOWEST_SHARE: u32 = 4;

/// The NICs of one GPU.
pub(crate) struct Pairing {
    pub nics: Vec<PciAddress>,
    pub reason: Reason,
}

/// Pairs every GPU with some of `candidates`, in the order of `tree.gpus`.
pub(crate) fn pair_gpus(tree: &Tree, candidates: &[PciAddress]) -> Vec<Pairing> {
    let (is_ex235a, candidates) = (ex235a::is_blade(tree), &fast_enough(tree, candidates));
    let mut pairings: Vec<_> =
        tree.gpus.iter().map(|gpu| pair(tree, gpu, candidates, is_ex235a)).collect();
    balance(&mut pairings, candidates);
    pairings
}

/// The candidates whose PCIe links are fast enough. Some machines have slow fabric adapters that
/// only manage their switches.
fn fast_enough(tree: &Tree, candidates: &[PciAddress]) -> Vec<PciAddress> {
    let speed = |&nic: &PciAddress| tree.nic(nic).map(|nic| nic.link_speed).filter(|&it| it > 0);
    let least = candidates.iter().filter_map(speed).max().unwrap_or(0) / SLOWEST_SHARE;
    candidates.iter().copied().filter(|nic| speed(nic).is_none_or(|it| it >= least)).collect()
}

/// The candidates that share the most of `ancestors`, and the deepest one that they share.
///
/// A candidate that the tree lacks shares only the machine, as the farthest known ones do.
pub(crate) fn nearest(
    tree: &Tree,
    ancestors: &[Ancestor],
    candidates: &[PciAddress],
) -> (Vec<PciAddress>, Option<Ancestor>) {
    let shared = |&address: &PciAddress| {
        let theirs = tree.nic(address).map_or(&[][..], |nic| &nic.ancestors);
        ancestors.iter().zip(theirs).take_while(|(ours, theirs)| ours == theirs).count()
    };
    let candidates = fast_enough(tree, candidates);
    let most = candidates.iter().map(shared).max().unwrap_or(0);
    let nics = candidates.iter().copied().filter(|nic| shared(nic) == most).collect();
    (nics, ancestors[..most].last().copied())
}

fn pair(tree: &Tree, gpu: &Device, candidates: &[PciAddress], is_ex235a: bool) -> Pairing {
    let (nics, common_ancestor) = nearest(tree, &gpu.ancestors, candidates);
    if nics.is_empty() {
        return Pairing { nics, reason: Reason::NoNic };
    }
    let known = || nics.iter().filter_map(|&nic| tree.nic(nic));
    let lost_locality = gpu.lost_locality || known().any(|nic| nic.lost_locality);

    let tree_is_unsure =
        !common_ancestor.is_some_and(Ancestor::is_bridge) && (lost_locality || nics.len() > 1);
    let wired = ex235a::wired_nic(gpu.address)
        .filter(|nic| is_ex235a && tree_is_unsure && nics.contains(nic));
    if let Some(nic) = wired {
        return Pairing { nics: vec![nic], reason: Reason::Ex235aWiring };
    }
    let reason = match common_ancestor {
        Some(ancestor) => ancestor.nearness,
        None if lost_locality && known().next().is_some() => Reason::Balanced,
        None => tree.nearness,
    };
    Pairing { nics, reason }
}

/// Narrows the ties that come from missing locality, so that all NICs carry a similar load.
fn balance(pairings: &mut [Pairing], candidates: &[PciAddress]) {
    let (mut tied, settled): (Vec<_>, Vec<_>) =
        pairings.iter_mut().partition(|pairing| pairing.reason == Reason::Balanced);
    let mut load: BTreeMap<PciAddress, usize> = candidates.iter().map(|&nic| (nic, 0)).collect();
    for &nic in settled.iter().flat_map(|pairing| &pairing.nics) {
        *load.entry(nic).or_default() += 1;
    }

    // Every GPU gets a NIC, and every idle NIC a GPU.
    let gpus = tied.len();
    let shares = gpus.max(load.values().filter(|&&users| users == 0).count());
    let mut picks = Vec::with_capacity(shares);
    for _ in 0..shares {
        if let Some((&nic, users)) = load.iter_mut().min_by_key(|(_, users)| **users) {
            *users += 1;
            picks.push(nic);
        }
    }

    // Neighbours on the bus tend to be neighbours on the board.
    picks.sort_unstable();
    for (position, pairing) in tied.iter_mut().enumerate() {
        let share = &picks[position * shares / gpus..(position + 1) * shares / gpus];
        pairing.nics.retain(|nic| share.contains(nic));
    }
}
