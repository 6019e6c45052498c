//! Estimates the uncertainty of a median of runs, and whether two medians differ. Performs no I/O.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// With fewer runs, nothing is known of the noise.
pub const RUNS_MIN: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

/// One measurement from each run, sorted. It must not be empty.
pub struct Sample(Vec<f64>);

impl Sample {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        Self(values)
    }

    fn quantile(&self, share: f64) -> f64 {
        let place = share * (self.0.len() - 1) as f64;
        let [low, high] = [place.floor(), place.ceil()].map(|index| self.0[index as usize]);
        low + (high - low) * place.fract()
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    pub fn spread(&self) -> Spread {
        Spread { median: self.median(), min: self.quantile(0.0), max: self.quantile(1.0) }
    }

    /// Half the width of the median's 95% confidence interval, as a share of the median.
    ///
    /// The interval lies between the two runs that a sign test cannot reject, so it assumes nothing about
    /// the distribution. Up to eight runs, those are the fastest and the slowest.
    pub fn noise(&self) -> f64 {
        let runs = self.0.len();
        let left_out = ((runs as f64 - 1.96 * (runs as f64).sqrt() - 1.0) / 2.0) as usize;
        (self.0[runs - 1 - left_out] - self.0[left_out]) / 2.0 / self.median()
    }
}

/// When a point has had enough timed runs.
#[derive(Clone, Copy)]
pub enum Enough {
    Runs(usize),
    Time(Duration),
    /// After a minimum of runs: once the noise is small, or a time limit has passed.
    Steady,
}

impl Enough {
    const STEADY_RUNS_MIN: usize = 5;
    const STEADY_NOISE: f64 = 0.02;
    const STEADY_TIME_MAX: Duration = Duration::from_secs(30);

    pub fn is_reached(self, runs: usize, elapsed: Duration, noise: impl FnOnce() -> f64) -> bool {
        match self {
            Self::Runs(wanted) => runs >= wanted,
            Self::Time(wanted) => elapsed >= wanted,
            Self::Steady => {
                runs >= Self::STEADY_RUNS_MIN
                    && (elapsed >= Self::STEADY_TIME_MAX || noise() <= Self::STEADY_NOISE)
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    Faster,
    Slower,
    Same,
    /// There are too few runs, or the change is beyond the tolerance but within the noise.
    Unclear,
}

/// How the times of one sample differ from those of another.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Difference {
    pub verdict: Direction,
    /// The relative change of the median: 0.2 means 20% more time.
    pub time_change: f64,
    /// The sum of the two samples' noise.
    pub noise: f64,
}

impl Difference {
    /// `tolerance` is the smallest relative change that counts. It allows for drift that is too slow to show as noise.
    pub fn between(before: &Sample, now: &Sample, tolerance: f64) -> Self {
        let (ratio, noise) = (now.median() / before.median(), before.noise() + now.noise());
        let verdict = match ratio.max(1.0 / ratio) - 1.0 {
            _ if before.0.len().min(now.0.len()) < RUNS_MIN => Direction::Unclear,
            change if change <= tolerance => Direction::Same,
            change if change <= noise => Direction::Unclear,
            _ if ratio > 1.0 => Direction::Slower,
            _ => Direction::Faster,
        };
        Self { verdict, time_change: ratio - 1.0, noise }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_of_an_even_count_is_between_the_middle_two() {
        let spread = Sample::of([9.0, 1.0, 2.0, 4.0]).spread();
        assert_eq!(spread, Spread { median: 3.0, min: 1.0, max: 9.0 });
        assert_eq!(Sample::of([9.0, 1.0, 2.0]).median(), 2.0);
        assert_eq!(Sample::of([7.0]).median(), 7.0);
    }

    #[test]
    fn more_runs_outweigh_an_outlier() {
        let noise = |runs: usize| Sample::of([2.0].into_iter().chain(vec![1.0; runs - 1])).noise();
        assert_eq!([2, 5, 8, 9].map(noise), [1.0 / 3.0, 0.5, 0.5, 0.0]);
    }

    #[test]
    fn runs_go_on_while_they_vary_and_there_is_time() {
        let is_enough = |runs, seconds, noise| {
            Enough::Steady.is_reached(runs, Duration::from_secs(seconds), || noise)
        };
        assert!(is_enough(5, 1, 0.01) && is_enough(5, 31, 0.5));
        assert!(!is_enough(4, 99, 0.0) && !is_enough(50, 29, 0.03));
    }

    #[test]
    fn a_change_counts_only_beyond_both_the_noise_and_the_tolerance() {
        let verdict = |now: [f64; 3], tolerance| {
            Difference::between(&Sample::of([0.99, 1.0, 1.01]), &Sample::of(now), tolerance).verdict
        };
        assert_eq!(verdict([1.19, 1.2, 1.21], 0.1), Direction::Slower);
        assert_eq!(verdict([0.79, 0.8, 0.81], 0.1), Direction::Faster);
        assert_eq!(verdict([1.04, 1.05, 1.06], 0.1), Direction::Same);
        assert_eq!(verdict([1.04, 1.05, 1.06], 0.02), Direction::Slower);
        assert_eq!(verdict([0.6, 0.8, 1.15], 0.1), Direction::Unclear);
        let one_run = Difference::between(&Sample::of([1.0]), &Sample::of([2.0; 9]), 0.1);
        assert_eq!(one_run.verdict, Direction::Unclear);
    }

    #[test]
    fn reruns_of_one_distribution_seldom_differ() {
        let mut rng = fastrand::Rng::with_seed(1);
        for runs in [5, 12, 40] {
            let mut sample = || Sample::of((0..runs).map(|_| 1.0 + rng.f64().powi(3)));
            let verdicts =
                (0..1000).map(|_| Difference::between(&sample(), &sample(), 0.0).verdict);
            let false_alarms = verdicts
                .filter(|&verdict| matches!(verdict, Direction::Faster | Direction::Slower))
                .count();
            assert!(false_alarms < 100, "{runs} runs: {false_alarms}");
        }
    }
}
