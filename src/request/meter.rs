//! Measures the transfers to one peer, to predict the next.

use std::time::Duration;

/// Transfers below this size measure latency, and the others a rate.
const LARGE_BYTES: u64 = 256 << 10;
/// What is assumed until something has been measured.
const ASSUMED_SECONDS: f64 = 20e-6;
const ASSUMED_SECONDS_PER_BYTE: f64 = 1.0 / 3e9;

/// How long a transfer is expected to take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Estimate {
    /// From posting to completion.
    pub duration: Duration,
    /// The usual error, either way. It equals `duration` until like transfers have been measured.
    pub margin: Duration,
}

/// A moving mean and mean deviation.
#[derive(Clone, Copy, Debug)]
struct Average {
    mean: f64,
    deviation: f64,
}

impl Average {
    fn add(average: &mut Option<Self>, sample: f64) {
        let Self { mean, deviation } =
            average.get_or_insert(Self { mean: sample, deviation: sample / 2.0 });
        *deviation += ((sample - *mean).abs() - *deviation) / 4.0;
        *mean += (sample - *mean) / 4.0;
    }

    fn guess(mean: f64) -> Self {
        Self { mean, deviation: mean }
    }
}

#[derive(Debug, Default)]
struct Averages {
    latency: Option<Average>,
    /// Seconds a byte, by the logarithm of the mean piece size.
    seconds_per_byte: [Option<Average>; 21],
}

#[derive(Debug, Default)]
pub(crate) struct Meter(Option<Box<Averages>>);

fn class(bytes: u64, pieces: usize) -> usize {
    (bytes / pieces.max(1) as u64).max(1).ilog2().min(20) as usize
}

impl Meter {
    #[inline]
    pub fn record(&mut self, bytes: u64, pieces: usize, seconds: f64) {
        let averages = self.0.get_or_insert_default();
        if bytes < LARGE_BYTES {
            Average::add(&mut averages.latency, seconds);
        } else {
            Average::add(
                &mut averages.seconds_per_byte[class(bytes, pieces)],
                seconds / bytes as f64,
            );
        }
    }

    pub fn estimate(
        &mut self,
        bytes: u64,
        pieces: usize,
        bits_per_second: Option<u64>,
    ) -> Estimate {
        let (averages, class) = (self.0.get_or_insert_default(), class(bytes, pieces));
        let nearest = averages
            .seconds_per_byte
            .iter()
            .enumerate()
            .filter_map(|(other, seconds_per_byte)| {
                Some((other.abs_diff(class), (*seconds_per_byte)?.mean))
            })
            .min_by_key(|(distance, _)| *distance);
        let assumed =
            nearest.map(|(_, mean)| mean).or(bits_per_second.map(|speed| 8.0 / speed as f64));
        let seconds_per_byte = averages.seconds_per_byte[class]
            .unwrap_or(Average::guess(assumed.unwrap_or(ASSUMED_SECONDS_PER_BYTE)));
        let moving = Average {
            mean: seconds_per_byte.mean * bytes as f64,
            deviation: seconds_per_byte.deviation * bytes as f64,
        };
        // A measured rate includes the latency and vice versa, so the larger estimate is taken, not
        // the sum.
        let latency = averages.latency.unwrap_or(Average::guess(ASSUMED_SECONDS));
        let larger = if moving.mean > latency.mean { moving } else { latency };
        let duration = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
        Estimate { duration: duration(larger.mean), margin: duration(larger.deviation) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn measurements_replace_the_link_speed_for_their_piece_size() {
        let (mut meter, gigabyte) = (Meter::default(), 1_000_000_000);
        let guess = meter.estimate(gigabyte, 1, Some(200 * gigabyte));
        assert_eq!((guess.duration.as_millis(), guess.margin), (40, guess.duration));
        for _ in 0..20 {
            meter.record(gigabyte, 1, 0.1);
            meter.record(gigabyte, 4_000_000, 0.5);
        }
        let mut millis = |pieces| {
            meter.estimate(2 * gigabyte, pieces, None).duration.as_secs_f64().mul_add(1e3, 0.5)
                as u64
        };
        assert_eq!((millis(2), millis(8_000_000)), (200, 1000));
        assert!(meter.estimate(gigabyte, 1, None).margin < Duration::from_millis(1));
    }
}
