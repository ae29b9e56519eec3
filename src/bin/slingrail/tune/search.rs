//! Finds the best value of each knob in turn. It does no I/O: the caller runs the trials.

use std::collections::BTreeMap;

/// Knob values by name. A knob that is absent keeps its default.
pub type Values = BTreeMap<String, u64>;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// A candidate has to be this much faster than the baseline overall, in every round.
const MARGIN: f64 = 1.04;
/// Averaged over the rounds, no workload may fall below this fraction of its baseline rate.
const TOLERANCE: f64 = 0.97;
const ROUNDS: usize = 3;

/// Each knob with the values to try, the most influential knob first.
pub fn candidates(most_threads: u64) -> Vec<(&'static str, u64)> {
    let threads =
        [1, 2, 4, 8, 12, 16].into_iter().filter(|&count| most_threads > 1 && count <= most_threads);
    let knobs: [(_, Vec<_>); 5] = [
        ("threads", threads.collect()),
        ("pack_below_bytes", vec![512, 2 * KIB, 8 * KIB, 64 * KIB, 256 * KIB]),
        ("operation_bytes", vec![256 * KIB, 2 * MIB, 4 * MIB]),
        ("window_bytes", vec![2 * MIB, 8 * MIB, 32 * MIB]),
        ("window_messages", vec![4, 16]),
    ];
    knobs
        .into_iter()
        .flat_map(|(name, values)| values.into_iter().map(move |value| (name, value)))
        .collect()
}

/// The rate of each workload, for the baseline and for the candidate.
pub type Rates = [Vec<f64>; 2];

fn geometric_mean(ratios: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = ratios.len() as f64;
    (ratios.map(f64::ln).sum::<f64>() / count).exp()
}

/// A machine's speed drifts, so baseline and candidate are measured side by side, and in
/// alternating order. Returns their mean rates if the candidate wins.
pub fn compare_rates<E>(
    baseline: &Values,
    candidate: &Values,
    mut trial: impl FnMut(&Values) -> Result<Vec<f64>, E>,
) -> Result<Option<Rates>, E> {
    let mut rounds: Vec<Rates> = Vec::new();
    for round in 0..ROUNDS {
        let [old, new] = match round % 2 {
            0 => [trial(baseline)?, trial(candidate)?],
            _ => {
                let new = trial(candidate)?;
                [trial(baseline)?, new]
            }
        };
        if geometric_mean(new.iter().zip(&old).map(|(new, old)| new / old)) < MARGIN {
            return Ok(None);
        }
        rounds.push([old, new]);
    }
    let means = |side: usize| -> Vec<f64> {
        let mean = |workload| geometric_mean(rounds.iter().map(|rates| rates[side][workload]));
        (0..rounds[0][side].len()).map(mean).collect()
    };
    let (old, new) = (means(0), means(1));
    Ok(new.iter().zip(&old).all(|(new, old)| new / old >= TOLERANCE).then_some([old, new]))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The candidate's rates are `gains` times the baseline's, on a machine whose speed is `drift`.
    fn wins(gains: [f64; 2], drift: impl Fn(u32) -> f64) -> bool {
        let (candidate, mut trials) = (Values::from([("threads".into(), 2)]), 0);
        let trial = |values: &Values| {
            trials += 1;
            let gains = if values.is_empty() { [1.0; 2] } else { gains };
            Ok::<_, ()>(gains.map(|gain| gain * drift(trials)).into())
        };
        compare_rates(&Values::new(), &candidate, trial).unwrap().is_some()
    }

    #[test]
    fn only_a_clear_gain_that_harms_no_workload_wins() {
        assert!(wins([1.3, 1.0], |_| 1.0));
        assert!(!wins([1.02, 1.02], |_| 1.0));
        assert!(!wins([2.0, 0.9], |_| 1.0));
    }

    #[test]
    fn drift_or_one_fast_trial_does_not_make_a_candidate_win() {
        assert!(!wins([1.0; 2], |trial| 1.2f64.powi(trial as i32)));
        assert!(!wins([1.0; 2], |trial| if trial == 2 { 3.0 } else { 1.0 }));
    }
}
