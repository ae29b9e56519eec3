//! Finds the best value of each knob in turn. It does no I/O: the caller runs the trials.

use std::collections::BTreeMap;

/// Those left out keep their defaults.
pub type Values = BTreeMap<String, u64>;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// A challenger has to be this much faster overall, in every one of its duels.
const MARGIN: f64 = 1.04;
/// And over its duels, no workload may be slower than this.
const TOLERANCE: f64 = 0.97;
const DUELS: usize = 3;

/// Each knob with the values to try, the weightiest first.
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

/// The rate of each workload, for the holder and for its challenger.
pub type Duel = [Vec<f64>; 2];

fn geometric_mean(ratios: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = ratios.len() as f64;
    (ratios.map(f64::ln).sum::<f64>() / count).exp()
}

/// A machine's speed drifts, so the two are measured side by side, and in alternating order.
/// Gives their mean rates if the challenger wins.
pub fn challenge<E>(
    holder: &Values,
    challenger: &Values,
    mut trial: impl FnMut(&Values) -> Result<Vec<f64>, E>,
) -> Result<Option<Duel>, E> {
    let mut duels: Vec<Duel> = Vec::new();
    for round in 0..DUELS {
        let [old, new] = match round % 2 {
            0 => [trial(holder)?, trial(challenger)?],
            _ => {
                let new = trial(challenger)?;
                [trial(holder)?, new]
            }
        };
        if geometric_mean(new.iter().zip(&old).map(|(new, old)| new / old)) < MARGIN {
            return Ok(None);
        }
        duels.push([old, new]);
    }
    let means = |side: usize| -> Vec<f64> {
        let mean = |workload| geometric_mean(duels.iter().map(|duel| duel[side][workload]));
        (0..duels[0][side].len()).map(mean).collect()
    };
    let (old, new) = (means(0), means(1));
    Ok(new.iter().zip(&old).all(|(new, old)| new / old >= TOLERANCE).then_some([old, new]))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The challenger's rates are `gains` times the holder's, on a machine whose speed is `drift`.
    fn wins(gains: [f64; 2], drift: impl Fn(u32) -> f64) -> bool {
        let (challenger, mut trials) = (Values::from([("threads".into(), 2)]), 0);
        let trial = |values: &Values| {
            trials += 1;
            let gains = if values.is_empty() { [1.0; 2] } else { gains };
            Ok::<_, ()>(gains.map(|gain| gain * drift(trials)).into())
        };
        challenge(&Values::new(), &challenger, trial).unwrap().is_some()
    }

    #[test]
    fn only_a_clear_gain_that_harms_no_workload_wins() {
        assert!(wins([1.3, 1.0], |_| 1.0));
        assert!(!wins([1.02, 1.02], |_| 1.0));
        assert!(!wins([2.0, 0.9], |_| 1.0));
    }

    #[test]
    fn a_machine_that_speeds_up_or_has_one_good_moment_crowns_nobody() {
        assert!(!wins([1.0; 2], |trial| 1.2f64.powi(trial as i32)));
        assert!(!wins([1.0; 2], |trial| if trial == 2 { 3.0 } else { 1.0 }));
    }
}
