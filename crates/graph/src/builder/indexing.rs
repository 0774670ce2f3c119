//! Operations that take or produce indices.

use super::{Builder, Built, NarrowTensor};
use crate::error::ensure;
use crate::shape::around;
use crate::{Binary, DType, Op, Scalar, ValueId, strides};

impl Builder {
    /// The integers from 0 to `len - 1`.
    pub fn iota(&mut self, len: usize) -> Built {
        self.compute(Op::Iota, &[], DType::Int64, vec![len])
    }

    /// The indices along `axis` of `shape`, in a tensor that broadcasts along the other axes.
    pub fn positions(&mut self, shape: &[usize], axis: usize) -> Built {
        let numbers = self.iota(shape[axis])?;
        self.along(numbers, axis, shape.len())
    }

    /// The entries of `axis` that `indices` lists.
    pub fn gather(&mut self, x: ValueId, axis: usize, indices: ValueId) -> Built {
        ensure!(self.dtype(indices).is_integer(), "its indices are {}", self.dtype(indices));
        ensure!(axis < self.rank(x), "it cannot look up rows of a scalar");
        // A table is widened after the look-up, and so never as a whole.
        if let Some(&NarrowTensor { value, scale, zero, axis: None }) = self.narrow.get(&x)
            && !self.narrow.contains_key(&value)
        {
            let rows = self.gather(value, axis, indices)?;
            return match scale {
                Some(scale) => self.dequantize(rows, scale, zero),
                None => self.cast(rows, self.dtype(x)),
            };
        }
        let from = self.shape(x);
        if let Some(times) = self.repetitions(indices, from[axis])
            && !self.is_table(x, axis)
        {
            return self.repeat(x, axis, times);
        }
        let shape = [&from[..axis], &self.shape(indices), &from[axis + 1..]].concat();
        let picked =
            match self.known(indices).filter(|_| self.len(indices) == 1 && !self.is_table(x, axis))
            {
                Some(index) => {
                    let index = index.view().get(0).index(from[axis]).map_err(|f| f.to_string())?;
                    self.slice(x, axis, index, 1, 1)?
                }
                None => {
                    let [outer, _, inner] = around(&from, axis);
                    let rows = vec![outer, self.len(indices), inner];
                    let operands = [self.lines(x, axis)?, indices];
                    self.compute(Op::Gather, &operands, self.dtype(x), rows)?
                }
            };
        self.reshape(picked, &shape)
    }

    /// If `indices` only repeats each of `len` entries in turn, as in `0, 0, 1, 1`, returns how
    /// often. Upsampling by an integer factor then needs no gather.
    fn repetitions(&self, indices: ValueId, len: usize) -> Option<usize> {
        let list = self.known(indices).filter(|_| self.rank(indices) == 1)?.view();
        let times = list.len().checked_div(len).filter(|&times| times * len == list.len())?;
        let is_in_turn = |(at, index): (usize, Scalar)| index.index(len) == Ok(at / times);
        (times > 0 && list.values().enumerate().all(is_in_turn)).then_some(times)
    }

    /// Whether the engine can stream `x` past a look-up along `axis`.
    fn is_table(&self, x: ValueId, axis: usize) -> bool {
        axis == 0 && matches!(self.values[x.0].source, crate::Source::Stored { .. })
    }

    /// The row-major offsets in `shape` of elements whose coordinates, which broadcast and may
    /// count from the end, are given for each axis.
    pub fn offsets(&mut self, shape: &[usize], coordinates: &[ValueId]) -> Built {
        let mut sum = self.int64(0_i64)?;
        for ((&len, stride), &coordinate) in shape.iter().zip(strides(shape)).zip(coordinates) {
            ensure!(self.dtype(coordinate).is_integer(), "its indices are not integers");
            let coordinate = self.cast(coordinate, DType::Int64)?;
            let checked = self.with_scalar(Binary::Index, coordinate, len)?;
            let term = self.with_scalar(Binary::Mul, checked, stride as usize)?;
            sum = self.binary(Binary::Add, sum, term)?;
        }
        Ok(sum)
    }

    /// The offsets in `x` of the elements that `indices`, of the same rank, picks along `axis`.
    pub fn element_offsets(&mut self, x: ValueId, axis: usize, indices: ValueId) -> Built {
        let (from, shape) = (self.shape(x), self.shape(indices));
        ensure!(from.len() == shape.len(), "indices of shape {shape:?} do not fit {from:?}");
        let coordinate = |own| if own == axis { Ok(indices) } else { self.positions(&shape, own) };
        let coordinates: Vec<ValueId> =
            (0..shape.len()).map(coordinate).collect::<Result<_, _>>()?;
        self.offsets(&from, &coordinates)
    }

    pub fn gather_elements(&mut self, x: ValueId, axis: usize, indices: ValueId) -> Built {
        let offsets = self.element_offsets(x, axis, indices)?;
        let flat = self.reshape(x, &[self.len(x)])?;
        self.gather(flat, 0, offsets)
    }

    /// `x` with `updates` at `offsets`, which count the entries of its first `rank` axes.
    pub fn scatter(
        &mut self,
        (x, rank): (ValueId, usize),
        offsets: ValueId,
        updates: ValueId,
        function: Option<Binary>,
    ) -> Built {
        let (dtype, shape) = (self.same_type(x, updates)?, self.shape(x));
        let expected = [&self.shape(offsets), &shape[rank..]].concat();
        ensure!(self.shape(updates) == expected, "its updates do not have the shape {expected:?}");
        let rows = vec![shape[..rank].iter().product(), shape[rank..].iter().product()];
        let operands = [self.reshape(x, &rows)?, offsets, updates];
        let result = self.compute(Op::Scatter(function), &operands, dtype, rows)?;
        self.reshape(result, &shape)
    }

    /// The indices along `axis` of the first `count` elements in sorted order.
    pub fn argsort(&mut self, x: ValueId, axis: usize, count: usize, descending: bool) -> Built {
        let mut shape = self.shape(x);
        ensure!(count <= shape[axis], "it asks for {count} of {} elements", shape[axis]);
        shape[axis] = count;
        let (lines, ranked) = (self.lines(x, axis)?, around(&shape, axis).to_vec());
        let positions = self.compute(Op::ArgSort { descending }, &[lines], DType::Int64, ranked)?;
        self.reshape(positions, &shape)
    }
}
