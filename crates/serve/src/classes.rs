//! Triton's classification extension: the best classes along an output's last axis, each as
//! `score:index`, and `:label` if there is one.

use cloister_graph::{DType, Scalar, View};
use cloister_protocol::inference::Refusal;
use cloister_protocol::inference::padding::json_width;

use crate::catalog::LoadedModel;

/// The most classes that one output may return, over all its rows.
const MAX_CLASSES: usize = 4096;

/// The top classes of each row of an output. It keeps only positions, since labels may be long.
pub(crate) struct Ranking {
    pub shape: Vec<usize>,
    /// How many classes each row has to choose from.
    classes: usize,
    /// Indices into the output, row by row, with the best class first.
    positions: Vec<usize>,
}

/// A ranking, with all that its texts are made from.
#[derive(Clone, Copy)]
pub(crate) struct Classes<'a> {
    pub ranking: &'a Ranking,
    pub scores: View<'a>,
    pub loaded: &'a LoadedModel,
}

impl Ranking {
    pub fn of(scores: View, count: usize) -> Result<Self, Refusal> {
        let (&classes, outer) = scores.shape.split_last().unwrap_or((&1, &[]));
        let (rows, count) = (outer.iter().product::<usize>(), count.min(classes));
        if rows.saturating_mul(count) > MAX_CLASSES {
            return Err(Refusal::invalid(format!(
                "that is over {MAX_CLASSES} classes; ask for the tensor"
            )));
        }
        let (mut positions, score) = (Vec::with_capacity(rows * count), |at| scores.get(at).real());
        for row in 0..rows * count.min(1) {
            let mut best = Vec::new();
            for at in row * classes..(row + 1) * classes {
                best.insert(best.partition_point(|&other| score(other) >= score(at)), at);
                best.truncate(count);
            }
            positions.extend(best);
        }
        Ok(Self { shape: [outer, &[count]].concat(), classes, positions })
    }

    pub fn heap_bytes(&self) -> usize {
        size_of_val(&self.positions[..])
    }
}

impl<'a> Classes<'a> {
    pub fn texts(self) -> impl ExactSizeIterator<Item = String> + Send + 'a {
        let labels = &self.loaded.model.description().labels;
        self.ranking.positions.iter().map(move |&position| {
            let class = position % self.ranking.classes;
            let label = labels.get(class).filter(|_| self.has_labels());
            let label = label.map_or(String::new(), |label| format!(":{label}"));
            match self.scores.get(position) {
                Scalar::Float(score) => format!("{score:.6}:{class}{label}"),
                Scalar::Int(score) => format!("{score}:{class}{label}"),
            }
        })
    }

    /// The most bytes that the texts can take for any scores, with four more each for a length
    /// prefix or JSON's punctuation.
    pub fn max_bytes(self) -> usize {
        let score = match self.scores.dtype {
            DType::Float64 => format!("{:.6}", f64::MIN).len(),
            dtype if dtype.is_float() => format!("{:.6}", f32::MIN).len(),
            dtype => json_width(dtype),
        };
        let class = ":".len() + self.ranking.classes.to_string().len();
        let label = if self.has_labels() { ":".len() + self.loaded.longest_label } else { 0 };
        self.ranking.positions.len() * (score + class + label + 4)
    }

    fn has_labels(self) -> bool {
        self.loaded.model.description().labels.len() == self.ranking.classes
    }
}
