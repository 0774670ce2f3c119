//! Operations that move elements without changing them.

use super::{Builder, Built, NarrowTensor};
use crate::error::ensure;
use crate::shape::{around, broadcast};
use crate::{Layout, MAX_RANK, Op, Source, ValueId, broadcast_strides, checked_len, strides};

impl Builder {
    pub fn reshape(&mut self, x: ValueId, shape: &[usize]) -> Built {
        let from = self.shape(x);
        ensure!(checked_len(shape)? == self.len(x), "shape {from:?} cannot become {shape:?}");
        if from == shape {
            return Ok(x);
        }
        self.compute(Op::Reshape, &[x], self.dtype(x), shape.to_vec())
    }

    /// Reshapes `x` to `[outer, extent, inner]`, where `extent` is the length of `axis`.
    pub fn lines(&mut self, x: ValueId, axis: usize) -> Built {
        self.reshape(x, &around(&self.shape(x), axis))
    }

    /// Output axis `i` is input axis `order[i]`.
    pub fn transpose(&mut self, x: ValueId, order: &[usize]) -> Built {
        let from = self.shape(x);
        ensure!(
            order.len() == from.len() && (0..from.len()).all(|axis| order.contains(&axis)),
            "{order:?} is not a permutation of {} axes",
            from.len()
        );
        // The panels of a matrix are those of its transpose too.
        if let (&Source::Stored { section, layout: Layout::Panels(axis) }, [1, 0]) =
            (&self.values[x.0].source, order)
        {
            let source = Source::Stored { section, layout: Layout::Panels(1 - axis) };
            return self.add(self.dtype(x), vec![from[1], from[0]], source);
        }
        if let (Source::Widened, [1, 0]) = (&self.values[x.0].source, order) {
            let narrow = self.narrow[&x];
            let (value, axis) =
                (self.transpose(narrow.value, order)?, narrow.axis.map(|axis| 1 - axis));
            return self.widen(NarrowTensor { value, axis, ..narrow }, self.dtype(x), |_| {
                unreachable!("it is in panels")
            });
        }
        let own = strides(&from);
        let moved = std::array::from_fn(|axis| order.get(axis).map_or(0, |&axis| own[axis]));
        self.view(x, order.iter().map(|&axis| from[axis]).collect(), 0, moved)
    }

    pub fn expand(&mut self, x: ValueId, shape: &[usize]) -> Built {
        let from = self.shape(x);
        checked_len(shape)?;
        ensure!(
            broadcast(&from, shape)? == shape,
            "shape {from:?} does not broadcast to {shape:?}"
        );
        self.view(x, shape.to_vec(), 0, broadcast_strides(&from, shape.len()))
    }

    /// `count` entries of `axis`, from `first` on and `step` apart.
    pub fn slice(
        &mut self,
        x: ValueId,
        axis: usize,
        first: usize,
        step: i64,
        count: usize,
    ) -> Built {
        let mut shape = self.shape(x);
        let (extent, mut moved) = (shape[axis] as i128, strides(&shape));
        let last = first as i128 + i128::from(step) * (count as i128 - 1);
        ensure!(
            count == 0 || ((first as i128) < extent && (0..extent).contains(&last)),
            "it reaches outside axis {axis}, which has {extent} entries"
        );
        let start = if count == 0 { 0 } else { first * moved[axis] as usize };
        moved[axis] *= if count > 1 { step as isize } else { 0 };
        shape[axis] = count;
        self.view(x, shape, start, moved)
    }

    /// Cuts each row of a matrix into frames of `len` that start `step` apart.
    pub fn frames(&mut self, x: ValueId, len: usize, step: usize) -> Built {
        let [rows, total] = self.shape(x)[..] else { return Err("it needs a matrix".into()) };
        ensure!(
            step > 0 && (1..=total).contains(&len),
            "frames of {len}, {step} apart, do not fit a signal of {total}"
        );
        let moved = std::array::from_fn(|axis| *[total, step, 1].get(axis).unwrap_or(&0) as isize);
        self.view(x, vec![rows, (total - len) / step + 1, len], 0, moved)
    }

    /// Reshapes a vector to `rank` axes, so that it broadcasts along all but `axis`.
    pub fn along(&mut self, list: ValueId, axis: usize, rank: usize) -> Built {
        let len = |other| if other == axis { self.len(list) } else { 1 };
        self.reshape(list, &(0..rank).map(len).collect::<Vec<_>>())
    }

    /// Repeats each entry of `axis` `times` times in a row, like NumPy's `repeat`.
    pub fn repeat(&mut self, x: ValueId, axis: usize, times: usize) -> Built {
        let mut shape = self.shape(x);
        let [outer, extent, inner] = around(&shape, axis);
        let x = self.reshape(x, &[outer * extent, 1, inner])?;
        let x = self.expand(x, &[outer * extent, times, inner])?;
        shape[axis] *= times;
        self.reshape(x, &shape)
    }

    /// See [`Op::View`]. The strides must stay within `x`.
    pub fn view(
        &mut self,
        x: ValueId,
        shape: Vec<usize>,
        start: usize,
        moved: [isize; MAX_RANK],
    ) -> Built {
        let in_order = (shape.iter().zip(strides(&shape)).zip(moved))
            .all(|((&len, plain), moved)| len == 1 || plain == moved);
        if in_order && checked_len(&shape)? == self.len(x) {
            return self.reshape(x, &shape);
        }
        self.compute(Op::View { start, strides: moved }, &[x], self.dtype(x), shape)
    }

    pub fn concat(&mut self, parts: &[ValueId], axis: usize) -> Built {
        let mut shape = self.shape(parts[0]);
        let mut total = 0;
        for &part in parts {
            self.same_type(parts[0], part)?;
            let found = self.shape(part);
            let agrees = |other: usize| other == axis || found[other] == shape[other];
            ensure!(
                found.len() == shape.len() && (0..shape.len()).all(agrees),
                "shapes {shape:?} and {found:?} cannot be joined along axis {axis}"
            );
            total += found[axis];
        }
        shape[axis] = total;
        let filled: Vec<ValueId> = parts.iter().copied().filter(|&x| self.len(x) > 0).collect();
        if let [only] = filled[..] {
            return Ok(only);
        }
        self.compute(Op::Concat { axis }, &filled, self.dtype(parts[0]), shape)
    }
}
