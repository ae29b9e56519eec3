//! Turns two sets of tensors into patterns of pieces, or says which tensor does not fit.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::layout::Layout;
use super::overlap::{self, Extent, Span};
use super::pages::{Pages, SIDES};
use crate::error::{Error, Result};
use crate::plan::{Operation, Pattern, Step, Strided};

const MAX_PIECES: usize = 16 << 20;
/// A pattern with fewer pieces is not worth repeating within a tensor.
const FEW_PIECES: usize = 64;

/// The base addresses of the two sides' regions.
pub(super) struct Addresses<'a> {
    /// Maps a side (0 is local, 1 remote) and a region's index to that region's address.
    pub of: &'a dyn Fn(usize, usize) -> usize,
    pub are_in_one_process: bool,
}

type Steps = SmallVec<[Step; 4]>;

/// All that a pattern depends on, but for the page numbers.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Form {
    piece_bytes: usize,
    steps: Steps,
    page_strides: Option<[isize; 2]>,
}

pub(super) struct Placement {
    pub pattern: usize,
    pub regions: [usize; 2],
    pub offsets: [usize; 2],
}

#[derive(Default)]
pub(super) struct Plan {
    pub patterns: Vec<Pattern>,
    pub placements: Vec<Placement>,
    /// The items that are transposed on the way, with their local and remote region.
    pub transposed: Vec<([usize; 2], Strided)>,
    /// Each form's index in `patterns`, and that pattern's offsets from the first element.
    forms: FxHashMap<Form, (usize, [isize; 2])>,
    pieces: usize,
}

/// Pairs the tensors by name, unless each side has only one.
pub(super) fn pair<'a>(local: &'a [Layout], remote: &'a [Layout]) -> Result<Vec<[&'a Layout; 2]>> {
    let is_aligned = |(ours, theirs): (&Layout, &Layout)| ours.name == theirs.name;
    if local.len() == remote.len() && (local.len() == 1 || local.iter().zip(remote).all(is_aligned))
    {
        return Ok(local.iter().zip(remote).map(Into::into).collect());
    }
    let by_name =
        |all: &'a [Layout]| all.iter().map(|it| (&*it.name, it)).collect::<FxHashMap<_, _>>();
    let lacks = |who, it: &Layout| {
        Error::Mismatch(format!(
            "{who} no tensor {:?}; select() the same names on both sides",
            it.name
        ))
    };
    let (ours, theirs) = (by_name(local), by_name(remote));
    let with_theirs =
        |it: &'a Layout| Ok([it, *theirs.get(&*it.name).ok_or_else(|| lacks("the peer has", it))?]);
    let pairs = local.iter().map(with_theirs).collect::<Result<_>>()?;
    remote
        .iter()
        .find(|it| !ours.contains_key(&*it.name))
        .map_or(Ok(pairs), |it| Err(lacks("we have", it)))
}

fn check([ours, theirs]: [&Layout; 2], pages: Option<&Pages>) -> Result<()> {
    let axis = pages.map(|pages| pages.axis_of(ours)).transpose()?;
    let (name, count) = (&ours.name, ours.dimensions.len());
    if (&ours.dtype, ours.item_bytes) != (&theirs.dtype, theirs.item_bytes) {
        let [here, there] = [ours, theirs].map(|it| it.dtype.escape_debug());
        return Err(Error::Mismatch(format!(
            "{name:?} is of {here} here, and of {there} at the peer"
        )));
    }
    let differs = |at: usize| Some(at) != axis && ours.dimensions[at].0 != theirs.dimensions[at].0;
    if count != theirs.dimensions.len() || (0..count).any(differs) {
        let [here, there] = [ours, theirs].map(Layout::shape);
        return Err(Error::Mismatch(format!(
            "{name:?} has the shape {here:?} here, and {there:?} at the peer"
        )));
    }
    Ok(())
}

/// The steps other than along `axis`, widest first, with contiguous steps merged, and the size of a
/// piece in bytes.
fn steps([ours, theirs]: [&Layout; 2], axis: Option<usize>) -> (Steps, usize) {
    let both = ours.dimensions.iter().zip(&theirs.dimensions).enumerate();
    let both = both.filter(|&(at, _)| Some(at) != axis);
    let both = both.map(|(_, (&(len, here), &(_, there)))| (len, [here, there]));
    let mut all: Steps = both.filter(|&(len, strides)| len > 1 && strides != [0; 2]).collect();
    all.sort_by_key(|&(_, [here, _])| here.unsigned_abs());
    let (mut merged, mut piece_bytes) = (Steps::new(), ours.item_bytes);
    for (len, strides) in all {
        let follows = |&(count, inner): &Step| {
            inner.map(|it| it.checked_mul(count as isize)) == strides.map(Some)
        };
        match merged.last_mut() {
            None if strides == [piece_bytes as isize; 2] => piece_bytes *= len,
            Some(inner) if follows(inner) => inner.0 = inner.0.saturating_mul(len),
            _ => merged.push((len, strides)),
        }
    }
    merged.reverse();
    (merged, piece_bytes)
}

fn count(steps: &[Step]) -> usize {
    steps.iter().fold(1, |count, &(len, _)| count.saturating_mul(len))
}

/// Every pair of offsets that the steps reach from each of `starts`.
fn walk(mut starts: Vec<[isize; 2]>, steps: &[Step]) -> Vec<[isize; 2]> {
    for &(len, [here, there]) in steps {
        let along =
            |[a, b]: [isize; 2]| (0..len as isize).map(move |at| [a + at * here, b + at * there]);
        starts = starts.into_iter().flat_map(along).collect();
    }
    starts
}

impl Form {
    fn new(pair: [&Layout; 2], pages: Option<&Pages>) -> Result<Self> {
        let axis = pages.map(|pages| pages.axis_of(pair[0])).transpose()?;
        let (steps, piece_bytes) = steps(pair, axis);
        let page_strides = axis.map(|axis| pair.map(|it| it.dimensions[axis].1));
        Ok(Self { piece_bytes, steps, page_strides })
    }

    /// Where each piece starts on the two sides, from the first element.
    fn places(&self, pages: Option<&Pages>) -> Vec<[isize; 2]> {
        let starts = match pages.zip(self.page_strides) {
            Some((Pages { numbers: [ours, theirs], .. }, [here, there])) => ours
                .iter()
                .zip(theirs)
                .map(|(&a, &b)| [a as isize * here, b as isize * there])
                .collect(),
            None => vec![[0; 2]],
        };
        walk(starts, &self.steps)
    }

    fn pattern(&self, pages: Option<&Pages>) -> (Pattern, [isize; 2]) {
        let places = self.places(pages);
        let low = [0, 1].map(|side| places.iter().map(|place| place[side]).min().unwrap_or(0));
        let piece = |[a, b]: [isize; 2]| (a.abs_diff(low[0]), b.abs_diff(low[1]), self.piece_bytes);
        (places.into_iter().map(piece).collect(), low)
    }
}

/// Adds the contiguous runs of a tensor whose offset is an address, each as from a source of its own.
pub(super) fn add_runs(layout: &Layout, tensor: usize, runs: &mut Vec<Span>) -> Result<()> {
    let (steps, bytes) = steps([layout; 2], None);
    let asked = runs.len().saturating_add(count(&steps));
    Error::check_limit("the number of pieces of interleaved tensors", MAX_PIECES, asked)?;
    // `steps` leaves out an expanded dimension, whose elements all lie in the same place.
    let is_expanded = layout.dimensions.iter().any(|&(len, stride)| len > 1 && stride == 0);
    for [offset, _] in walk(vec![[0; 2]; 1 + usize::from(is_expanded)], &steps) {
        let start = layout.offset.wrapping_add_signed(offset);
        runs.push(Span { start, end: start + bytes, tensor, shift: runs.len() });
    }
    Ok(())
}

/// Refuses a transfer in which a byte gets two values, or is overwritten while it is a source.
fn check_overlaps(
    pairs: &[[&Layout; 2]],
    sink: usize,
    pages: Option<&Pages>,
    addresses: &Addresses,
) -> Result<()> {
    let extents = |side: usize| -> Vec<_> {
        let layouts = pairs.iter().map(|pair| pair[side]).enumerate();
        layouts.map(|(at, it)| Extent::new(at, it, (addresses.of)(side, it.region))).collect()
    };
    let pieces = |side: usize, tensors: &[usize]| -> Result<Vec<Span>> {
        let mut all = Vec::new();
        for &tensor in tensors {
            let (pair, form) = (pairs[tensor], Form::new(pairs[tensor], pages)?);
            let more = count(&form.steps).saturating_mul(pages.map_or(1, |it| it.numbers[0].len()));
            let what = "the number of pieces of tensors that may overlap";
            Error::check_limit(what, MAX_PIECES, all.len().saturating_add(more))?;
            let first = [0, 1].map(|it| (addresses.of)(it, pair[it].region) + pair[it].offset);
            all.extend(form.places(pages).into_iter().map(|place| {
                let at = [0, 1].map(|it| first[it].wrapping_add_signed(place[it]));
                let (start, shift) = (at[side], at[1].wrapping_sub(at[0]));
                Span { start, end: start + form.piece_bytes, tensor, shift }
            }));
        }
        Ok(all)
    };
    let (mut destinations, mut overlapping, source) = (extents(sink), Vec::new(), 1 - sink);
    overlap::find_possible_overlaps(&mut destinations, &mut overlapping);
    if let Some(tensors) = overlap::find_conflict(&mut pieces(sink, &overlapping)?) {
        let ([first, second], place) = (tensors.map(|at| &pairs[at][sink].name), SIDES[sink]);
        return Err(Error::InvalidArgument(match tensors[0] == tensors[1] {
            true => format!(
                "elements of {first:?} share memory {place}, as when it is expanded, and would get different values; make it contiguous"
            ),
            false => format!(
                "{first:?} and {second:?} share memory {place}, and would get different values; select() one of them"
            ),
        }));
    }
    let spans = |extents: &[Extent]| extents.iter().map(overlap::span).collect();
    if addresses.are_in_one_process
        && overlap::find_common([spans(&extents(source)), spans(&destinations)]).is_some()
    {
        let all = Vec::from_iter(0..pairs.len());
        let mut changed = pieces(sink, &all)?;
        changed.retain(|piece| piece.shift != 0);
        if let Some([from, to]) = overlap::find_common([pieces(source, &all)?, changed]) {
            let (from, to) = (&pairs[from][source].name, &pairs[to][sink].name);
            return Err(Error::InvalidArgument(format!(
                "the source {from:?} overlaps the destination {to:?}; go by way of another tensor"
            )));
        }
    }
    Ok(())
}

impl Plan {
    /// Each layout's span lies in its region, so that no offset overflows. `can_transpose` takes a
    /// local region.
    pub fn new(
        operation: Operation,
        pairs: &[[&Layout; 2]],
        mut pages: Option<Pages>,
        addresses: &Addresses,
        can_transpose: &dyn Fn(usize) -> bool,
    ) -> Result<Self> {
        let sink = usize::from(operation == Operation::Write);
        pairs.iter().try_for_each(|&pair| check(pair, pages.as_ref()))?;
        if let Some(pages) = pages.as_mut().filter(|_| !pairs.is_empty()) {
            pages.check(pairs)?;
            pages.keep_last(sink);
        }
        let pages = pages.as_ref();
        if let Some(pair) =
            pairs.iter().find(|pair| !pair[sink].is_writable && !pair[sink].is_empty())
        {
            return Err(Error::Mismatch(format!(
                "{:?} is read-only {}",
                pair[sink].name, SIDES[sink]
            )));
        }
        // Tied tensors move once. As in `load_state_dict`, the last name wins.
        let place =
            |pair: &[&'_ Layout; 2]| (pair[sink].region, pair[sink].offset, pair[sink].item_bytes);
        let last: FxHashMap<_, _> =
            pairs.iter().enumerate().map(|(at, pair)| (place(pair), at)).collect();
        let moves = |&(at, pair): &(usize, &[&Layout; 2])| {
            let winner = last[&place(pair)];
            !pair.iter().any(|it| it.is_empty())
                && (winner == at || pairs[winner][sink].dimensions != pair[sink].dimensions)
        };
        let moving: Vec<_> = pairs.iter().enumerate().filter(moves).map(|(_, &it)| it).collect();
        let mut plan = Self::default();
        moving.iter().try_for_each(|&pair| plan.add(pair, pages, can_transpose))?;
        check_overlaps(&moving, sink, pages, addresses).map(|()| plan)
    }

    fn add(
        &mut self,
        pair: [&Layout; 2],
        pages: Option<&Pages>,
        can_transpose: &dyn Fn(usize) -> bool,
    ) -> Result<()> {
        let Form { piece_bytes, steps: all, page_strides } = Form::new(pair, pages)?;
        let page_count = pages.map_or(1, |pages| pages.numbers[0].len());
        let (regions, first) = (pair.map(|it| it.region), pair.map(|it| it.offset));
        let items = |offsets| Strided::new(offsets, piece_bytes, &all);
        let transposes = items(first).is_worth_transposing() && can_transpose(regions[0]);
        let each = if transposes { 1 } else { count(&all) };
        self.pieces = self.pieces.saturating_add(each.saturating_mul(page_count));
        if self.pieces > MAX_PIECES {
            return Err(Error::InvalidArgument(format!(
                "with {:?} the transfer has over {MAX_PIECES} pieces; split it, or make that tensor contiguous at the peer",
                pair[0].name
            )));
        } else if page_count == 0 {
            return Ok(());
        }
        let offsets = |start: [isize; 2]| [0, 1].map(|it| first[it].wrapping_add_signed(start[it]));
        if transposes {
            let starts = Form { piece_bytes, steps: Steps::new(), page_strides }.places(pages);
            self.transposed.extend(starts.into_iter().map(|it| (regions, items(offsets(it)))));
            return Ok(());
        }
        // Dimensions with a wider stride than the pages', such as layers, repeat the pages'
        // pattern.
        let is_outer = |(_, [stride, _]): &Step| {
            page_count >= FEW_PIECES
                && page_strides.is_some_and(|[page, _]| stride.unsigned_abs() > page.unsigned_abs())
        };
        let (outer, inner) = all.split_at(all.partition_point(is_outer));
        let form = Form { piece_bytes, steps: inner.into(), page_strides };
        let &mut (pattern, low) = self.forms.entry(form).or_insert_with_key(|form| {
            let (pattern, low) = form.pattern(pages);
            self.patterns.push(pattern);
            (self.patterns.len() - 1, low)
        });
        self.placements.extend(walk(vec![low], outer).into_iter().map(|start| Placement {
            pattern,
            regions,
            offsets: offsets(start),
        }));
        Ok(())
    }
}
