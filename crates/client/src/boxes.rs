//! A detector's candidates as its boxes. How many there are depends on the photo, so this is the
//! client's work: a server's answer always has the same size.

use cloister_graph::View;
use cloister_media::photo::{Frame, Region};
use cloister_protocol::inference::ModelMetadata;
use serde::Serialize;

use crate::Error;

const MAX_BOXES: usize = 300;

#[derive(Clone, Copy)]
pub struct Thresholds {
    /// The least probability of a box.
    pub probability: f64,
    /// The most intersection over union that a box may have with a better one of its class.
    pub overlap: f64,
}

/// In pixels of the photo, or without one, of the model's input.
#[derive(Serialize)]
pub struct Detection {
    pub index: usize,
    pub label: String,
    pub probability: f64,
    pub left: f64,
    pub top: f64,
    pub right: f64,
    pub bottom: f64,
}

struct Candidate {
    class: usize,
    probability: f64,
    /// Left, top, right and bottom, as shares of the input.
    edges: [f64; 4],
}

impl Thresholds {
    pub const USUAL: Self = Self { probability: 0.25, overlap: 0.45 };

    /// Checks that they can be applied to `model`.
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

    /// For each item of the batch, its boxes, best first.
    pub fn find(
        self,
        model: &ModelMetadata,
        outputs: &[View],
        region: Option<Region>,
    ) -> Vec<Vec<Detection>> {
        let region = region.unwrap_or_else(|| {
            let size = model
                .ports()
                .first()
                .and_then(|port| Frame::of(port, None).ok()?.size)
                .unwrap_or([1, 1]);
            let size = [size[1].into(), size[0].into()];
            Region { start: [0.0; 2], size, bounds: size }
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

fn overlap(a: [f64; 4], b: [f64; 4]) -> f64 {
    let area =
        |[left, top, right, bottom]: [f64; 4]| (right - left).max(0.0) * (bottom - top).max(0.0);
    let shared = area([a[0].max(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].min(b[3])]);
    shared / (area(a) + area(b) - shared)
}
