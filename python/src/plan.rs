//! Turns two sets of tensors into patterns of pieces, or says which tensor does not fit.

use rustc_hash::FxHashMap;
use slingrail::{Error, Operation, Pattern};
use smallvec::SmallVec;

use crate::errors::{Result, mismatch};
use crate::layout::Layout;

const SIDES: [&str; 2] = ["here", "at the peer"];
const MAX_PIECES: usize = 16 << 20;
/// A pattern with fewer pieces is not worth repeating within a tensor.
const FEW_PIECES: usize = 64;

/// Places along one axis, here and there.
pub struct Pages {
    pub axis: usize,
    pub numbers: [Vec<i64>; 2],
}

/// A length, and the strides on the two sides.
type Step = (usize, [isize; 2]);
type Steps = SmallVec<[Step; 4]>;

/// All that a pattern depends on, but for the page numbers.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Form {
    piece_bytes: usize,
    steps: Steps,
    page_strides: Option<[isize; 2]>,
}

pub struct Placement {
    pub pattern: usize,
    pub regions: [usize; 2],
    pub offsets: [usize; 2],
}

#[derive(Default)]
pub struct Plan {
    pub patterns: Vec<Pattern>,
    pub placements: Vec<Placement>,
    /// Each one's pattern, and where that starts from the first element.
    forms: FxHashMap<Form, (usize, [isize; 2])>,
    pieces: usize,
}

fn pair<'a>(local: &'a [Layout], remote: &'a [Layout]) -> Result<Vec<[&'a Layout; 2]>> {
    let is_aligned = |(ours, theirs): (&Layout, &Layout)| ours.name == theirs.name;
    if local.len() == remote.len() && (local.len() == 1 || local.iter().zip(remote).all(is_aligned))
    {
        return Ok(local.iter().zip(remote).map(Into::into).collect());
    }
    let by_name =
        |all: &'a [Layout]| all.iter().map(|it| (&*it.name, it)).collect::<FxHashMap<_, _>>();
    let lacks = |who, it: &Layout| {
        mismatch(format!("{who} no tensor {:?}; select() the same names on both sides", it.name))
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

fn check([ours, theirs]: [&Layout; 2], axis: Option<usize>) -> Result<()> {
    let (name, count) = (&ours.name, ours.dimensions.len());
    if (&ours.dtype, ours.item_bytes) != (&theirs.dtype, theirs.item_bytes) {
        let [here, there] = [ours, theirs].map(|it| it.dtype.escape_debug());
        return Err(mismatch(format!("{name:?} is of {here} here, and of {there} at the peer")));
    }
    let differs = |at: usize| Some(at) != axis && ours.dimensions[at].0 != theirs.dimensions[at].0;
    if count != theirs.dimensions.len() || (0..count).any(differs) {
        let [here, there] = [ours, theirs].map(Layout::shape);
        return Err(mismatch(format!(
            "{name:?} has the shape {here:?} here, and {there:?} at the peer"
        )));
    }
    match axis.filter(|&axis| axis >= count) {
        Some(axis) => Err(mismatch(format!("{name:?} has no axis {axis} for its pages"))),
        None => Ok(()),
    }
}

/// The steps other than along `axis`, widest first, with those merged that continue each other.
fn steps([ours, theirs]: [&Layout; 2], axis: Option<usize>) -> (Steps, usize) {
    let both = ours.dimensions.iter().zip(&theirs.dimensions).enumerate();
    let both = both.filter(|&(at, (&(len, _), _))| Some(at) != axis && len > 1);
    let mut all: Steps =
        both.map(|(_, (&(len, here), &(_, there)))| (len, [here, there])).collect();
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

/// Every place that the steps reach from each of `starts`.
fn walk(mut starts: Vec<[isize; 2]>, steps: &[Step]) -> Vec<[isize; 2]> {
    for &(len, [here, there]) in steps {
        let along =
            |[a, b]: [isize; 2]| (0..len as isize).map(move |at| [a + at * here, b + at * there]);
        starts = starts.into_iter().flat_map(along).collect();
    }
    starts
}

impl Form {
    fn pattern(&self, pages: Option<&Pages>) -> (Pattern, [isize; 2]) {
        let starts = match pages.zip(self.page_strides) {
            Some((Pages { numbers: [ours, theirs], .. }, [here, there])) => ours
                .iter()
                .zip(theirs)
                .map(|(&a, &b)| [a as isize * here, b as isize * there])
                .collect(),
            None => vec![[0; 2]],
        };
        let places = walk(starts, &self.steps);
        let low = [0, 1].map(|side| places.iter().map(|place| place[side]).min().unwrap_or(0));
        let piece = |[a, b]: [isize; 2]| (a.abs_diff(low[0]), b.abs_diff(low[1]), self.piece_bytes);
        (places.into_iter().map(piece).collect(), low)
    }
}

impl Plan {
    /// Each layout's span lies in its region, so that no offset overflows.
    pub fn new(
        operation: Operation,
        local: &[Layout],
        remote: &[Layout],
        pages: Option<&Pages>,
    ) -> Result<Self> {
        let (pairs, axis) = (pair(local, remote)?, pages.map(|pages| pages.axis));
        pairs.iter().try_for_each(|&pair| check(pair, axis))?;
        pages.map_or(Ok(()), |pages| pages.check(&pairs))?;
        let sink = usize::from(operation == Operation::Write);
        if let Some(pair) =
            pairs.iter().find(|pair| !pair[sink].is_writable && !pair[sink].is_empty())
        {
            return Err(mismatch(format!("{:?} is read-only {}", pair[sink].name, SIDES[sink])));
        }
        // Tied tensors move once. As in `load_state_dict`, the last name wins.
        let place =
            |pair: &[&'_ Layout; 2]| (pair[sink].region, pair[sink].offset, pair[sink].item_bytes);
        let last: FxHashMap<_, _> =
            pairs.iter().enumerate().map(|(at, pair)| (place(pair), at)).collect();
        let mut plan = Self::default();
        for (at, pair) in pairs.iter().enumerate().filter(|(_, pair)| !pair[0].is_empty()) {
            let winner = last[&place(pair)];
            if winner == at || pairs[winner][sink].dimensions != pair[sink].dimensions {
                plan.add(*pair, pages)?;
            }
        }
        Ok(plan)
    }

    fn add(&mut self, pair: [&Layout; 2], pages: Option<&Pages>) -> Result<()> {
        let (all, piece_bytes) = steps(pair, pages.map(|pages| pages.axis));
        let page_strides = pages.map(|pages| pair.map(|it| it.dimensions[pages.axis].1));
        let page_count = pages.map_or(1, |pages| pages.numbers[0].len());
        self.pieces = self.pieces.saturating_add(count(&all).saturating_mul(page_count));
        if self.pieces > MAX_PIECES {
            return Err(Error::InvalidArgument(format!(
                "with {:?} the transfer has over {MAX_PIECES} pieces; split it, or lay that tensor out alike on both sides",
                pair[0].name
            )).into());
        } else if page_count == 0 {
            return Ok(());
        }
        // What lies outside the pages, as layers do, repeats their pattern.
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
            regions: pair.map(|it| it.region),
            offsets: [0, 1].map(|side| pair[side].offset.wrapping_add_signed(start[side])),
        }));
        Ok(())
    }
}

impl Pages {
    fn check(&self, pairs: &[[&Layout; 2]]) -> Result<()> {
        let [here, there] = [0, 1].map(|side| self.numbers[side].len());
        if here != there {
            return Err(mismatch(format!("there are {here} pages here, and {there} at the peer")));
        }
        for (side, place) in SIDES.into_iter().enumerate() {
            let Some(worst) = self.numbers[side].iter().max_by_key(|&&page| page as u64) else {
                continue;
            };
            let len = |pair: &[&Layout; 2]| pair[side].dimensions[self.axis].0;
            if let Some(pair) = pairs.iter().find(|pair| *worst as u64 >= len(pair) as u64) {
                let (name, len) = (&pair[side].name, len(pair));
                return Err(mismatch(format!(
                    "{name:?} has {len} pages {place}, so there is no page {worst}"
                )));
            }
        }
        Ok(())
    }
}
