//! A weights file: a header, then each layer's floats with nothing between them.

use std::path::Path;
use std::sync::Arc;

use cloister_graph::{DType, Tensor, checked_len};

use crate::Error;
use crate::imported::{SourceFile, Weight, WeightData};

/// Where a Darknet model's weights are. Other formats carry their own.
#[derive(Clone, Copy)]
pub enum Weights<'a> {
    /// In the file at this path.
    At(&'a Path),
    /// In the file of the same name that ends in `.weights`.
    Beside,
    /// Nowhere: the model is only planned, or trained from its start.
    Unneeded,
}

#[derive(Default)]
pub(super) struct WeightsReader {
    source_file: Option<Arc<SourceFile>>,
    position: u64,
    /// For a network that starts its training without a file.
    seed: Option<u64>,
    /// Old files keep a connected layer as `[inputs][outputs]`.
    pub is_transposed: bool,
    /// Whether AlexeyAB's fork wrote it. The fork's version is 0.2.5, and the original's 0.2.0.
    pub is_from_fork: bool,
}

impl WeightsReader {
    pub fn open(cfg: &Path, weights: Weights, seed: Option<u64>) -> Result<Self, Error> {
        let beside = cfg.with_extension("weights");
        let path = match weights {
            Weights::Unneeded => return Ok(Self { seed, ..Self::default() }),
            Weights::At(path) => path,
            Weights::Beside if beside.exists() => &beside,
            Weights::Beside => {
                return Err(Error::invalid(
                    cfg,
                    "a Darknet cfg has no weights; name them with --weights",
                ));
            }
        };
        let start = cloister_vault::read_start(path)?;
        let [major, minor, revision] = [0, 1, 2].map(|at| {
            start.as_chunks().0.get(at).map_or(0, |&word| i64::from(i32::from_le_bytes(word)))
        });
        // The version is three words. The count of images seen has two from 0.2 on, and had one.
        let is_wide = major * 10 + minor >= 2 && major < 1000 && minor < 1000;
        let (position, is_transposed) =
            (if is_wide { 20 } else { 16 }, major > 1000 || minor > 1000);
        let (source_file, is_from_fork) =
            (Some(SourceFile::open(path)?), is_wide && (major, minor, revision) >= (0, 2, 5));
        Ok(Self { source_file, position, seed: None, is_transposed, is_from_fork })
    }

    /// Takes the next tensor. Past the end of the file it gives zeros, so that
    /// [`finish`](Self::finish) can say how much is missing.
    pub fn take(&mut self, shape: &[usize]) -> Result<Weight, String> {
        let (offset, len) = (self.position, 4 * checked_len(shape)? as u64);
        self.position += len;
        let source_file =
            self.source_file.clone().filter(|source_file| self.position <= source_file.len);
        let content = source_file.map_or(WeightData::Zeros, |source_file| WeightData::File {
            source_file,
            offset,
            len,
        });
        Weight::new(DType::Float32, shape.to_vec(), content)
    }

    /// Takes a layer's weights, or initialises them randomly. The first axis counts the outputs.
    pub fn take_matrix(&mut self, shape: &[usize]) -> Result<Weight, String> {
        let (position, stored) = (self.position, self.take(shape)?);
        let depth = shape[1..].iter().product::<usize>() as f64;
        // Kaiming He's uniform initialisation, which preserves the variance through a ReLU.
        self.seed.map_or(Ok(stored), |seed| {
            Weight::random(shape.to_vec(), (seed, position), (6.0 / depth).sqrt())
        })
    }

    /// Takes a scale or a variance of batch normalisation, or initialises it with ones.
    pub fn take_ones(&mut self, len: usize) -> Result<Weight, String> {
        let stored = self.take(&[len])?;
        let ones = |_| {
            Tensor::from_values(DType::Float32, vec![len], std::iter::repeat_n(1.0, len))
                .map(Weight::from)
        };
        self.seed.map_or(Ok(stored), ones)
    }

    /// Checks that the file was used up exactly. Darknet does not, and so gives nonsense with
    /// another network's weights.
    pub fn finish(self) -> Result<(), Error> {
        self.source_file.filter(|source_file| source_file.len != self.position).map_or(Ok(()), |source_file| {
            let problem = format!(
                "it has {} bytes, but the cfg needs {}; use the cfg that it was trained with, or download it again",
                source_file.len, self.position
            );
            Err(Error::invalid(&source_file.path, problem))
        })
    }
}
