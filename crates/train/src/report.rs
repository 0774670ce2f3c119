//! The history of a run's loss and accuracy. Its encoding has a fixed length, which tells the host
//! nothing.

use std::path::Path;

use cloister_vault::{Access, AtomicFile, Error as VaultError, Key, Kind, Reader, RunId};
use ring::digest::{Context, SHA256};
use serde::Serialize;
use zeroize::Zeroizing;

/// The most points in a report. In a longer run, each point is the mean of several steps.
const POINTS: u64 = 1000;
const VERSION: u32 = 1;

/// How well the model did on some examples.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(into = "Printed")]
pub struct Score {
    /// The mean loss.
    pub loss: f32,
    /// The fraction that was classified correctly. `None` in a regression.
    pub accuracy: Option<f32>,
}

/// A score with the shortest decimal form of each `f32`. A JSON value would otherwise show the
/// spurious digits of a conversion to `f64`.
#[derive(Serialize)]
struct Printed {
    loss: Option<f64>,
    accuracy: Option<f64>,
}

impl From<Score> for Printed {
    fn from(Score { loss, accuracy }: Score) -> Self {
        let short = |value: f32| value.to_string().parse().ok();
        Self { loss: short(loss), accuracy: accuracy.and_then(short) }
    }
}

/// One point of the learning curve.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Point {
    /// The last of the steps that this point averages.
    pub step: u64,
    /// The mean training score of those steps.
    #[serde(flatten)]
    pub score: Score,
    /// The last validation among those steps.
    pub validation: Option<Score>,
    /// How often the run was resumed at one of those steps.
    pub restarts: u32,
}

/// A run's progress and learning curve.
#[derive(Clone)]
pub struct Report {
    /// The number of steps that are done, and the total.
    pub steps: [u64; 2],
    /// The SHA-256 of the trained weights, once the run has finished.
    pub weights_sha256: Option<[u8; 32]>,
    /// A row for the latest step, followed by one for each point.
    rows: Vec<Row>,
}

/// Columns 0 to 2 are the training steps' summed loss, summed accuracy and count. Columns 3 to 5
/// are the same for validation, and column 6 counts restarts. NaN means that there is no accuracy.
type Row = [f32; 7];

fn score(sums: &[f32]) -> Option<Score> {
    let accuracy = Some(sums[1] / sums[2]).filter(|accuracy| !accuracy.is_nan());
    (sums[2] > 0.0).then_some(Score { loss: sums[0] / sums[2], accuracy })
}

impl Report {
    pub(crate) fn new(steps: u64) -> Self {
        Self {
            steps: [0, steps],
            weights_sha256: None,
            rows: vec![[0.0; 7]; 1 + steps.min(POINTS) as usize],
        }
    }

    /// Opens a sealed report with the owner's `key`. Also returns the ID of the run that wrote it.
    pub fn open(path: &Path, key: &Key) -> Result<(Self, Option<RunId>), VaultError> {
        let (reader, bytes) = Reader::open(path, key, Kind::Report)?;
        let report = Self::decode(&bytes).ok_or_else(|| {
            VaultError::unsuitable(path, "is a newer kind of report; upgrade Cloister")
        })?;
        Ok((report, reader.run()))
    }

    /// Computes the [`Self::weights_sha256`] of a run that ended with `model`. `consume` gets the
    /// bytes as they are hashed.
    pub fn hash_weights(
        model: &Reader,
        mut consume: impl FnMut(&[u8]) -> Result<(), VaultError>,
    ) -> Result<[u8; 32], VaultError> {
        let (mut hash, mut buffer) =
            (Context::new(&SHA256), Zeroizing::new(vec![0; model.chunk_len()]));
        for section in 0..model.section_lens().len() {
            model.stream(section, &mut buffer, |bytes| {
                hash.update(bytes);
                consume(bytes)
            })?;
        }
        Ok(hash.finish().as_ref().try_into().expect("SHA-256 has 32 bytes"))
    }

    /// The training score of the latest step.
    pub fn score(&self) -> Option<Score> {
        score(&self.rows[0][..3])
    }

    /// The latest validation score.
    pub fn validation(&self) -> Option<Score> {
        score(&self.rows[0][3..6])
    }

    /// The learning curve so far.
    pub fn points(&self) -> impl Iterator<Item = Point> {
        let ([done, all], count) = (self.steps, self.rows.len() as u64 - 1);
        self.rows[1..].iter().zip(1..).filter_map(move |(row, number)| {
            let step = (number * all).div_ceil(count).min(done);
            Some(Point {
                step,
                score: score(&row[..3])?,
                validation: score(&row[3..6]),
                restarts: row[6] as u32,
            })
        })
    }

    /// The same progress in a run of `steps`, which are at least as many. Points may merge.
    pub(crate) fn lengthened(self, steps: u64) -> Self {
        let ([done, all], mut longer) = (self.steps, Self::new(steps));
        let [count, wider] = [&self, &longer].map(|report| report.rows.len() as u64 - 1);
        (longer.steps[0], longer.rows[0]) = (done, self.rows[0]);
        for (row, number) in self.rows[1..].iter().zip(1..).filter(|(row, _)| row[2] > 0.0) {
            let last = (number * all).div_ceil(count).min(done).saturating_sub(1);
            let merged = &mut longer.rows[1 + (last * wider / steps) as usize];
            [0, 1, 2, 6].into_iter().for_each(|column| merged[column] += row[column]);
            if row[5] > 0.0 {
                merged[3..6].copy_from_slice(&row[3..6]);
            }
        }
        longer
    }

    pub(crate) fn add(&mut self, score: Score, validation: Option<Score>, is_restart: bool) {
        let sums = |score: Score| [score.loss, score.accuracy.unwrap_or(f32::NAN), 1.0];
        let point = 1 + (self.steps[0] * (self.rows.len() as u64 - 1) / self.steps[1]) as usize;
        self.rows[0][..3].copy_from_slice(&sums(score));
        self.rows[point].iter_mut().zip(sums(score)).for_each(|(sum, new)| *sum += new);
        self.rows[point][6] += f32::from(is_restart);
        if let Some(validation) = validation {
            [0, point]
                .into_iter()
                .for_each(|row| self.rows[row][3..6].copy_from_slice(&sums(validation)));
        }
        self.steps[0] += 1;
    }

    pub(crate) fn save(&self, path: &Path, key: &Key) -> Result<(), VaultError> {
        AtomicFile::save(
            path,
            Access::Usual,
            &cloister_vault::seal(path, key, Kind::Report, &self.encode())?,
        )
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let (steps, digest) =
            (self.steps.map(u64::to_le_bytes), self.weights_sha256.unwrap_or_default());
        [&VERSION.to_le_bytes(), steps.as_flattened(), &digest, bytemuck::cast_slice(&self.rows)]
            .concat()
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let (done, rest) = bytes.strip_prefix(&VERSION.to_le_bytes())?.split_first_chunk()?;
        let (all, rest) = rest.split_first_chunk()?;
        let (digest, rows) = rest.split_first_chunk()?;
        let steps @ [done, all] = [*done, *all].map(u64::from_le_bytes);
        let mut report = Self {
            steps,
            weights_sha256: Some(*digest).filter(|digest| *digest != [0; 32]),
            ..Self::new(all)
        };
        let own: &mut [u8] = bytemuck::cast_slice_mut(&mut report.rows);
        (done <= all && all < 1 << 48 && own.len() == rows.len())
            .then(|| own.copy_from_slice(rows))?;
        Some(report)
    }
}
