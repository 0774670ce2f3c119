//! Turns a YOLO model's candidates into boxes, by thresholding and non-maximum suppression. The
//! number of boxes depends on the photo, so the client does this: a server's answer must always
//! have the same size.

use cloister_graph::View;
use cloister_media::photo::{ImageInput, PhotoRegion};
use cloister_protocol::inference::ModelMetadata;
use serde::Serialize;

use crate::Error;

const MAX_BOXES: usize = 300;

/// Which candidates are kept as boxes.
#[derive(Clone, Copy)]
pub struct Thresholds {
    /// A box is kept only if its probability is above this.
    pub probability: f64,
    /// A box is dropped if its intersection over union with a better box of its class is above
    /// this.
    pub overlap: f64,
}

/// A detected object. Coordinates are in pixels of the photo, or of the model's input if an array
/// was given instead.
#[derive(Serialize)]
pub struct Detection {
    /// The number of its class.
    pub index: usize,
    /// The name of its class.
    pub label: String,
    /// From 0 to 1.
    pub probability: f64,
    /// The x coordinate of the left edge.
    pub left: f64,
    /// The y coordinate of the top edge.
    pub top: f64,
    /// The x coordinate of the right edge.
    pub right: f64,
    /// The y coordinate of the bottom edge.
    pub bottom: f64,
}

struct Candidate {
    class: usize,
    probability: f64,
    /// Left, top, right and bottom, as fractions of the input's size.
    edges: [f64; 4],
}

impl Thresholds {
    /// Darknet's defaults.
    pub const DEFAULT: Self = Self { probability: 0.25, overlap: 0.45 };

    /// Checks that `model` is a detector, and that both thresholds are between 0 and 1.
    pub fn check(self, model: &ModelMetadata) -> Result<(), Error> {
        if !model.parameters.boxes {
            return Err(Error::input(format!(
                "{:?} is not a Darknet YOLO model, so it gives no boxes",
                model.name
            )));
        }
        if ![self.probability, self.overlap].iter().all(|share| (0.0..=1.0).contains(share)) {
            return Err(Error::input("the threshold and the overlap must be from 0 to 1"));
        }
        Ok(())
    }

    /// Returns the boxes of each item in the batch, best first. `region` is the part of the photo
    /// that the model saw.
    pub fn find(
        self,
        model: &ModelMetadata,
        outputs: &[View],
        region: Option<PhotoRegion>,
    ) -> Vec<Vec<Detection>> {
        let region = region.unwrap_or_else(|| {
            let size = model
                .ports()
                .first()
                .and_then(|port| ImageInput::of(port, None).ok()?.size)
                .unwrap_or([1, 1]);
            let size = [size[1].into(), size[0].into()];
            PhotoRegion { start: [0.0; 2], size, bounds: size }
        });
        let detection = |Candidate { class, probability, edges }| {
            let [left, top, right, bottom] = std::array::from_fn(|side| {
                (region.start[side % 2] + edges[side] * region.size[side % 2])
                    .clamp(0.0, region.bounds[side % 2])
            });
            let label = crate::classes::label(&model.parameters.labels, class);
            Detection { index: class, label, probability, left, top, right, bottom }
        };
        let batch = outputs
            .iter()
            .filter(|output| !output.is_empty())
            .filter_map(|output| output.shape.first())
            .min();
        (0..*batch.unwrap_or(&0))
            .map(|item| self.best(outputs, item).into_iter().map(detection).collect())
            .collect()
    }

    fn best(self, outputs: &[View], item: usize) -> Vec<Candidate> {
        let mut candidates = Vec::new();
        for output in outputs {
            let &[_, rows, len @ (6..)] = output.shape else { continue };
            for row in item * rows..(item + 1) * rows {
                let value = |at: usize| output.get(row * len + at).real();
                let [x, y, width, height] = [0, 1, 2, 3].map(value);
                let edges = [x - width / 2.0, y - height / 2.0, x + width / 2.0, y + height / 2.0];
                let classes = (0..len - 5).map(|class| Candidate {
                    class,
                    probability: value(5 + class),
                    edges,
                });
                candidates
                    .extend(classes.filter(|candidate| candidate.probability > self.probability));
            }
        }
        candidates.sort_by(|a, b| b.probability.total_cmp(&a.probability));
        let mut kept: Vec<Candidate> = Vec::new();
        for candidate in candidates {
            let hides = |better: &Candidate| {
                better.class == candidate.class
                    && overlap(better.edges, candidate.edges) > self.overlap
            };
            if kept.len() < MAX_BOXES && !kept.iter().any(hides) {
                kept.push(candidate);
            }
        }
        kept
    }
}

/// Intersection over union.
fn overlap(a: [f64; 4], b: [f64; 4]) -> f64 {
    let area =
        |[left, top, right, bottom]: [f64; 4]| (right - left).max(0.0) * (bottom - top).max(0.0);
    let shared = area([a[0].max(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].min(b[3])]);
    shared / (area(a) + area(b) - shared)
}
