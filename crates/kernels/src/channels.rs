//! Slices and concatenations of blocked images whose channels do not start on a block.

use crate::simd::{Block, Isa, Kernel, Simd};
use crate::{ImageLayout, ImageShape, LANES};

/// Copies consecutive channels from one blocked image to another with the same batch and pixels.
///
/// It may clear the later channels of the last block that it writes, so the parts of one output
/// must be copied in rising order.
#[derive(Clone, Copy, Debug)]
pub struct ChannelCopy {
    /// The input's size, and the first channel to read.
    pub source: (ImageShape, usize),
    /// The output's size, and the first channel to write.
    pub target: (ImageShape, usize),
    /// The number of channels.
    pub count: usize,
}

impl ChannelCopy {
    /// Copies bits, so the elements may also hold integers.
    pub fn run(&self, isa: Isa, input: &[f32], output: &mut [f32]) {
        isa.run(ChannelCopyKernel { copy: self, input, output });
    }
}

/// One in the lanes before `end`, and zero in the others.
#[inline(always)]
fn lanes_before<S: Simd>(s: S, end: usize) -> S::Vector {
    static STEP: [Block; 2] = [[1.0; LANES], [0.0; LANES]];
    s.load(STEP.as_flattened()[LANES - end..].first_chunk().expect("a whole block"))
}

/// One in the lanes from `first` up to `end`, and zero in the others.
#[inline(always)]
pub(crate) fn lane_mask<S: Simd>(s: S, first: usize, end: usize) -> S::Vector {
    s.sub(lanes_before(s, end), lanes_before(s, first))
}

struct ChannelCopyKernel<'a> {
    copy: &'a ChannelCopy,
    input: &'a [f32],
    output: &'a mut [f32],
}

impl Kernel for ChannelCopyKernel<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let ChannelCopy { source: (source, first), target: (target, start), count } = *self.copy;
        let [from, to] = [source, target].map(|image| image.strides(ImageLayout::Blocked));
        let (pixels, zero) = (target.pixels(), s.splat(0.0));
        for image in 0..target.batch {
            let mut done = 0;
            // Each piece lies in one plane of the input and one of the output.
            while done < count {
                let (read, written) = (first + done, start + done);
                let lane = written % LANES;
                let len = (count - done).min(LANES - lane).min(LANES - read % LANES);
                let input = image * from.image + from.offset(read);
                let plane = image * to.image + written / LANES * to.block;
                let plane: &mut [Block] = self.output[plane..][..pixels * LANES].as_chunks_mut().0;
                let mask = lane_mask(s, lane, lane + len);
                for (pixel, block) in plane.iter_mut().enumerate() {
                    // A load that is out of line with the blocks moves the lanes into place.
                    let at = input + pixel * LANES;
                    let shifted = self.input.get(at.wrapping_sub(lane)..);
                    let kept = if lane == 0 { zero } else { s.load(block) };
                    if let Some(shifted) = shifted.and_then(<[f32]>::first_chunk) {
                        s.store(s.if_greater([mask, zero], [s.load(shifted), kept]), block);
                    } else {
                        s.store(kept, block);
                        block[lane..][..len].copy_from_slice(&self.input[at..][..len]);
                    }
                }
                done += len;
            }
        }
    }
}
