//! Which replicas get traffic: S3ML's Algorithm 1. It does no I/O, and each step is one sample.

use std::collections::{BTreeMap, BTreeSet};

/// The steps that a drained replica waits before its first probe. The wait then doubles.
const FIRST_WAIT: u32 = 10;
const LONGEST_WAIT: u32 = 640;
/// A replica that has been back for this many steps starts again from the first wait.
const SETTLED: u32 = 60;

/// When a replica is taken out of rotation.
#[derive(Clone, Copy)]
pub struct Rules {
    /// The highest acceptable paging rate, in pages a second.
    pub limit: f64,
    /// A replica is drained after this many samples in a row above the limit, and put back after
    /// this many in a row without a rate.
    pub samples: u32,
    /// The fewest healthy replicas to keep in rotation.
    pub minimum: usize,
}

/// One replica at one step.
#[derive(Clone, Debug, Default)]
pub struct Observation {
    pub is_healthy: bool,
    /// The paging rate of its node.
    pub rate: Option<f64>,
    /// The foreign enclaves on its node, if the monitor can see them.
    pub foreign: Option<BTreeSet<String>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Move {
    Out,
    ForeignGone,
    Probe,
    Blind,
    Needed,
}

#[derive(Default)]
pub struct Rotation(BTreeMap<String, ReplicaState>);

#[derive(Default)]
struct ReplicaState {
    is_out: bool,
    /// Steps since it last moved.
    age: u32,
    /// Steps in a row: above the limit while it is in, and without a rate while it is out.
    streak: u32,
    wait: u32,
    /// The foreign enclaves that were seen while it was out.
    blamed: BTreeSet<String>,
}

impl Rotation {
    pub fn is_out(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|replica| replica.is_out)
    }

    /// Forgets the replicas that are not in `seen`. New ones start in rotation.
    pub fn step<'a>(
        &mut self,
        rules: Rules,
        seen: &'a BTreeMap<String, Observation>,
    ) -> Vec<(&'a str, Move)> {
        self.0.retain(|name, _| seen.contains_key(name));
        let mut moves = Vec::new();
        for (name, now) in seen {
            let replica = self.0.entry(name.clone()).or_default();
            moves.extend(replica.observe(rules, now).map(|why| (&name[..], replica.put_back(why))));
        }

        // From the least paging to the most.
        let mut order = Vec::from_iter(seen.iter().zip(self.0.values_mut()));
        order.sort_by(|((_, a), _), ((_, b), _)| {
            a.rate.unwrap_or(0.0).total_cmp(&b.rate.unwrap_or(0.0))
        });
        let mut serving =
            order.iter().filter(|((_, now), it)| now.is_healthy && !it.is_out).count();
        for ((name, now), replica) in &mut order {
            if serving < rules.minimum && replica.is_out && now.is_healthy {
                moves.push((name, replica.put_back(Move::Needed)));
                serving += 1;
            }
        }
        for ((name, now), replica) in order.into_iter().rev() {
            if serving > rules.minimum && !replica.is_out && replica.streak >= rules.samples {
                serving -= usize::from(now.is_healthy);
                replica.take_out(now);
                moves.push((name, Move::Out));
            }
        }
        moves
    }
}

impl ReplicaState {
    /// Returns the reason to put the replica back, if there is one. Less paging is no reason,
    /// because draining itself causes that.
    fn observe(&mut self, rules: Rules, now: &Observation) -> Option<Move> {
        let goes_on = if self.is_out {
            now.rate.is_none()
        } else {
            now.rate.is_some_and(|r| r > rules.limit)
        };
        self.streak = if goes_on { self.streak.saturating_add(1) } else { 0 };
        self.age = self.age.saturating_add(1);
        if !self.is_out {
            return None;
        } else if self.streak >= rules.samples {
            return Some(Move::Blind);
        }
        let is_due = self.age >= self.wait;
        match &now.foreign {
            Some(foreign) if !self.blamed.is_empty() => {
                self.blamed.extend(foreign.iter().cloned());
                match foreign.len() {
                    0 => Some(Move::ForeignGone),
                    // The enclaves that remain may be harmless.
                    left => (is_due && left < self.blamed.len()).then_some(Move::Probe),
                }
            }
            _ => is_due.then_some(Move::Probe),
        }
    }

    fn take_out(&mut self, now: &Observation) {
        let wait = if self.age < SETTLED { 2 * self.wait } else { 0 };
        let (wait, blamed) =
            (wait.clamp(FIRST_WAIT, LONGEST_WAIT), now.foreign.clone().unwrap_or_default());
        *self = Self { is_out: true, age: 0, streak: 0, wait, blamed };
    }

    fn put_back(&mut self, why: Move) -> Move {
        *self = Self { wait: self.wait, ..Self::default() };
        why
    }
}

impl Move {
    pub fn explanation(self) -> &'static str {
        match self {
            Self::Out => "is out of rotation: its node pages too much",
            Self::ForeignGone => "is back in rotation: the foreign enclaves have gone",
            Self::Probe => "is back in rotation, to see whether its node still pages",
            Self::Blind => "is back in rotation: its node's paging is not known",
            Self::Needed => "is back in rotation: too few others are",
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const RULES: Rules = Rules { limit: 700.0, samples: 5, minimum: 1 };

    fn node(rate: Option<f64>, foreign: Option<&[&str]>) -> Observation {
        let foreign = foreign.map(|names| names.iter().map(|name| name.to_string()).collect());
        Observation { is_healthy: true, rate, foreign }
    }

    /// The moves of replica `a` beside a calm `b`, with their steps from 1.
    fn run(rotation: &mut Rotation, steps: u32, a: &Observation) -> Vec<(u32, Move)> {
        let seen = BTreeMap::from([("a".into(), a.clone()), ("b".into(), node(Some(0.0), None))]);
        let moves = |step| rotation.step(RULES, &seen).pop().map(|(_, why)| (step, why));
        (1..=steps).filter_map(moves).collect()
    }

    #[test]
    fn it_takes_five_in_a_row_and_ends_when_the_foreign_enclaves_do() {
        let (rotation, batch) = (&mut Rotation::default(), Some(&["batch", "idle"][..]));
        assert_eq!(run(rotation, 4, &node(Some(701.0), batch)), []);
        assert_eq!(run(rotation, 1, &node(Some(700.0), batch)), []);
        assert_eq!(run(rotation, 9, &node(Some(701.0), batch)), [(5, Move::Out)]);
        assert_eq!(run(rotation, 5000, &node(Some(0.0), batch)), []);
        assert_eq!(run(rotation, 9, &node(Some(0.0), Some(&["idle"]))), [(1, Move::Probe)]);
        assert_eq!(run(rotation, 99, &node(Some(701.0), Some(&["idle"]))), [(5, Move::Out)]);
        assert_eq!(run(rotation, 9, &node(Some(0.0), Some(&[]))), [(1, Move::ForeignGone)]);
    }

    #[test]
    fn what_cannot_be_seen_is_probed_less_and_less_often() {
        for foreign in [None, Some(&[][..])] {
            let (rotation, paging) = (&mut Rotation::default(), node(Some(999.0), foreign));
            let moves = run(rotation, 2000, &paging);
            let waits = Vec::from_iter(moves.chunks_exact(2).map(|pair| pair[1].0 - pair[0].0));
            assert_eq!(waits, [10, 20, 40, 80, 160, 320, 640, 640]);
            run(rotation, 999, &node(Some(0.0), foreign));
            assert_eq!(run(rotation, 15, &paging), [(5, Move::Out), (15, Move::Probe)]);
        }
    }

    #[test]
    fn without_a_rate_nothing_stays_out() {
        let rotation = &mut Rotation::default();
        run(rotation, 5, &node(Some(999.0), Some(&["batch"])));
        assert_eq!(run(rotation, 99, &node(None, None)), [(5, Move::Blind)]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), ..ProptestConfig::with_cases(200) })]

        #[test]
        fn the_minimum_holds_whatever_is_seen(
            minimum in 1..4_usize,
            steps in prop::collection::vec(prop::collection::vec((0..10_u8, 0..12_u8, 0..4_usize), 1..6), 60),
        ) {
            let mut rotation = Rotation::default();
            for step in steps {
                let observe = |(number, (health, rate, foreign)): (usize, (u8, u8, usize))| {
                    let now = node(rate.checked_sub(1).map(|rate| 750.0 * f64::from(rate)), ["x", "y"].get(..foreign));
                    (number.to_string(), Observation { is_healthy: health > 0, ..now })
                };
                let seen = BTreeMap::from_iter(step.into_iter().enumerate().map(observe));
                rotation.step(Rules { minimum, ..RULES }, &seen);
                let healthy = Vec::from_iter(seen.iter().filter(|(_, now)| now.is_healthy));
                let serving = healthy.iter().filter(|(name, _)| !rotation.is_out(name)).count();
                prop_assert!(serving >= minimum.min(healthy.len()));
            }
        }
    }
}
