//! Chains of element-wise operations, which run as one step and so pass over memory once.

use std::sync::Arc;

use cloister_graph::broadcast_strides;
use cloister_kernels::{
    Activation, BinaryOp, ImageLayout, ImageShape, Isa, LANES, StridedLoop, activate,
};

use crate::step::{Program, Step, Task};

/// The floats that go through all stages together. They stay in the L1 cache meanwhile.
const STRIP: usize = 2048;
/// Longer chains would save next to nothing more, and take ever longer to join.
const MAX_STAGES: usize = 16;
/// A chain waits for a later stage only if that holds no more than this part of its size meanwhile.
const SMALL_PART: usize = 4;

/// Operations that each update a tensor in place.
#[derive(Clone)]
pub(crate) struct Elementwise {
    pub len: usize,
    /// The tensor's shape, if it is blocked.
    pub image: Option<ImageShape>,
    pub stages: Vec<Stage>,
}

#[derive(Clone)]
pub(crate) enum Stage {
    Activate(Activation),
    /// Combines the step's next read into the tensor.
    Combine {
        op: BinaryOp,
        strided: Arc<StridedLoop>,
        /// That read's shape and layout, if the tensor is blocked.
        other: Option<(ImageShape, ImageLayout)>,
    },
}

impl Stage {
    /// Combines into the blocked image `whole`. The other has all its pixels or one, and is blocked
    /// with all its channels or plain with one.
    pub fn blocked(op: BinaryOp, whole: ImageShape, other: (ImageShape, ImageLayout)) -> Self {
        let strides = |(image, layout): (ImageShape, ImageLayout)| {
            let shape = match layout {
                ImageLayout::Plain => [image.batch, 1, image.pixels(), 1],
                ImageLayout::Blocked => [image.batch, image.blocks(), image.plane_stride(), LANES],
            };
            broadcast_strides(&shape, 4)
        };
        let steps = [whole.batch, whole.blocks(), whole.pixels(), LANES];
        let (source, output) = (strides(other), strides((whole, ImageLayout::Blocked)));
        let strided = Arc::new(StridedLoop::new(&steps, (0, &source), (0, &output)));
        Self::Combine { op, strided, other: Some(other) }
    }
}

impl Elementwise {
    /// The most reads of one step: the tensor, and an operand for each [`Stage::Combine`].
    pub const MAX_READS: usize = 5;

    /// For each read after the first, its shape and layout if it has the tensor's rows.
    pub fn image_operands(&self) -> impl Iterator<Item = Option<(ImageShape, ImageLayout)>> {
        self.stages.iter().filter_map(|stage| match stage {
            Stage::Activate(_) => None,
            Stage::Combine { other, .. } => Some(other.filter(|(image, _)| image.pixels() > 1)),
        })
    }

    /// Makes it work on `height` rows of its image, and of each of its image operands.
    pub fn crop(&mut self, height: usize) {
        let whole = ImageShape { height, ..self.image.expect("only an image has rows") };
        (self.image, self.len) = (Some(whole), whole.len(ImageLayout::Blocked));
        for stage in &mut self.stages {
            if let Stage::Combine { op, other: Some((mut image, layout)), .. } = *stage {
                image.height = if image.pixels() > 1 { height } else { 1 };
                *stage = Stage::blocked(op, whole, (image, layout));
            }
        }
    }

    /// Computes `output`, which starts at element `start`. `read` gives the step's reads, without
    /// the first if it works in place.
    pub fn run<'a>(
        &self,
        isa: Isa,
        read: impl Fn(usize) -> Option<&'a [f32]>,
        start: usize,
        output: &mut [f32],
    ) {
        let reads: [_; Self::MAX_READS] = std::array::from_fn(read);
        for (strip, start) in output.chunks_mut(STRIP).zip((start..).step_by(STRIP)) {
            if let Some(input) = reads[0] {
                strip.copy_from_slice(&input[start..][..strip.len()]);
            }
            let mut others = reads[1..].iter().flatten();
            for stage in &self.stages {
                match stage {
                    Stage::Activate(activation) => activate(isa, *activation, None, strip),
                    Stage::Combine { op, strided, .. } => {
                        let other = others.next().expect("each stage has its operand");
                        strided.combine(isa, *op, other, (start, strip));
                    }
                }
            }
        }
    }
}

/// Joins each element-wise step with the one that computes its tensor, if nothing else reads that.
pub(crate) fn fuse(program: &mut Program) {
    let mut readers = vec![0; program.slots.len()];
    let reads = program.steps.iter().flat_map(|step| step.reads.iter().flatten());
    reads.chain(program.outputs.iter().map(|(slot, _)| slot)).for_each(|slot| readers[slot.0] += 1);

    let mut writers: Vec<Option<usize>> = vec![None; program.slots.len()];
    let mut steps: Vec<Option<Step>> = Vec::with_capacity(program.steps.len());
    // The bytes that have been written before each step.
    let mut written = vec![0];
    for mut step in std::mem::take(&mut program.steps) {
        let first = step.reads.first().copied().flatten().filter(|slot| readers[slot.0] == 1);
        if let Some(index) = first.and_then(|slot| writers[slot.0])
            && let Some(earlier) = &steps[index]
        {
            let small = program.len(step.write) / SMALL_PART;
            let held: usize = earlier.reads.iter().skip(1).flatten().map(|&x| program.len(x)).sum();
            let between = written[steps.len()] - written[index + 1];
            if let Some(both) = joined(earlier, &step).filter(|_| held.min(between) <= small) {
                (steps[index], step) = (None, both);
            }
        }
        writers[step.write.0] = Some(steps.len());
        written.push(written[steps.len()] + program.len(step.write));
        steps.push(Some(step));
    }
    program.steps = steps.into_iter().flatten().collect();
}

fn joined(earlier: &Step, later: &Step) -> Option<Step> {
    let (Task::Elementwise(first), Task::Elementwise(second)) = (&earlier.task, &later.task) else {
        return None;
    };
    let reads = [&earlier.reads[..], &later.reads[1..]].concat();
    let fits = (first.len, first.image) == (second.len, second.image)
        && reads.len() <= Elementwise::MAX_READS
        && first.stages.len() + second.stages.len() <= MAX_STAGES;
    fits.then(|| {
        let stages = [&first.stages[..], &second.stages[..]].concat();
        let task = Task::Elementwise(Arc::new(Elementwise { stages, ..**first }));
        Step { task, reads, write: later.write, ..*earlier }
    })
}
