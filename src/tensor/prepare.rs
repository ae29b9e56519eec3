//! Makes one transfer of any list of pairs of views.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::layout::Layout;
use super::pages::Pages;
use super::plan::{self, Addresses, Placement, Plan};
use super::registered::Tensors;
use super::remote::RemoteTensors;
use crate::engine::{Peer, Region, RemoteRegion, Repeat, Transfer};
use crate::error::{Error, Result};
use crate::plan::Operation;

/// Checks and plans one transfer for all the pairs, whose remote views are all of `peer`.
///
/// Within a pair, tensors are matched by name, unless each side has only one. With `pages`, only
/// those move, in every tensor. Where a destination is given twice, the last source wins.
///
/// # Errors
///
/// [`Error::Mismatch`] names a tensor whose name, shape, type or pages do not fit. Destinations that
/// overlap and would get different values are an [`Error::InvalidArgument`].
pub fn prepare(
    peer: &Peer,
    operation: Operation,
    pairs: &[(&Tensors, &RemoteTensors)],
    pages: Option<Pages>,
) -> Result<Transfer> {
    // All threads lock in the order of the addresses, so that closing cannot deadlock two of them.
    let registrations = pairs.iter().map(|(it, _)| &it.registration);
    let registrations: BTreeMap<_, _> = registrations.map(|it| (Arc::as_ptr(it), it)).collect();
    let held = registrations.values().map(|it| it.hold()).collect::<Result<Vec<_>>>()?;
    let (mut local, mut remote) = (Vec::new(), Vec::new());
    let (mut local_starts, mut remote_starts) = (BTreeMap::new(), BTreeMap::new());
    for (&key, open) in registrations.keys().zip(&held) {
        let regions = &open.as_ref().ok_or(Error::TensorsClosed)?.regions;
        if let [(ours, theirs)] = pairs {
            let layouts = plan::pair(&ours.layouts, &theirs.layouts)?;
            let sides = (|at| &regions[at], |at| &theirs.regions[at]);
            return finish(peer, operation, &layouts, pages, sides, theirs.is_in_this_process);
        }
        local_starts.insert(key, local.len());
        local.extend(regions);
    }
    let mut layouts = Vec::new();
    for (ours, theirs) in pairs {
        let remote_start = remote_starts.entry(theirs.regions.as_ptr()).or_insert_with(|| {
            remote.extend(theirs.regions.iter());
            remote.len() - theirs.regions.len()
        });
        let starts = [local_starts[&Arc::as_ptr(&ours.registration)], *remote_start];
        for pair in plan::pair(&ours.layouts, &theirs.layouts)? {
            let renumber =
                |at: usize| Layout { region: starts[at] + pair[at].region, ..pair[at].clone() };
            layouts.push([0, 1].map(renumber));
        }
    }
    let layouts: Vec<_> = layouts.iter().map(<[_; 2]>::each_ref).collect();
    let are_in_one_process = pairs.iter().any(|(_, it)| it.is_in_this_process);
    finish(peer, operation, &layouts, pages, (|at| local[at], |at| remote[at]), are_in_one_process)
}

/// `local` and `remote` give the region that a layout's number stands for.
fn finish<'a>(
    peer: &Peer,
    operation: Operation,
    layouts: &[[&Layout; 2]],
    pages: Option<Pages>,
    (local, remote): (impl Fn(usize) -> &'a Region, impl Fn(usize) -> &'a RemoteRegion),
    are_in_one_process: bool,
) -> Result<Transfer> {
    let of = &|side, at| if side == 0 { local(at).address() } else { remote(at).address() };
    let addresses = Addresses { of, are_in_one_process };
    let plan =
        Plan::new(operation, layouts, pages, &addresses, &|at| peer.can_transpose(local(at)))?;
    let repeats = plan.placements.iter().map(|&Placement { pattern, regions, offsets }| Repeat {
        local: local(regions[0]),
        local_offset: offsets[0],
        remote: remote(regions[1]),
        remote_offset: offsets[1],
        pattern: &plan.patterns[pattern],
    });
    let plain = peer.prepare_repeated(operation, repeats)?;
    if plan.transposed.is_empty() {
        return Ok(plain);
    }
    let place = |([here, there], items): ([usize; 2], _)| (local(here), remote(there), items);
    peer.with_transposed(plain, plan.transposed.into_iter().map(place))
}
