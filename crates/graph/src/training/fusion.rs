//! Rewrites of the forward graph that come before its gradients.

use std::collections::HashMap;

use crate::builder::{Builder, Built};
use crate::{Binary, DType, Error, Graph, Layout, Op, Reduce, Source, Unary, ValueId, Window1d};

/// LoRA: the product with a frozen matrix `W` becomes one with `W + scale * B A`.
pub struct LowRank {
    /// The rows of `A` and the columns of `B`.
    pub rank: usize,
    /// The factor for the update.
    pub scale: f32,
    /// For the section of each adapted matrix, a new number for that of `A`. `B` has the next.
    pub sections: HashMap<usize, usize>,
}

impl Graph {
    /// Joins biases with their products and activations with batch normalisations, and writes
    /// global pooling and products of two activations as the primitives for those.
    pub fn fused_for_training(mut self) -> Result<Self, Error> {
        let users = self.users();
        for id in (0..self.values.len()).map(ValueId).filter(|id| !users[id.0].is_empty()) {
            let is_sole = |graph: &Self, x: ValueId| {
                let earlier = |&x: &ValueId| (graph.origin(x) != x).then(|| graph[x].operands()[0]);
                std::iter::successors(Some(x), earlier).all(|x| users[x.0].len() == 1)
            };
            let kept = match (self[id].op(), self[id].operands()) {
                (Some(Op::Binary(Binary::Add)), &[a, b]) => [[a, b], [b, a]]
                    .into_iter()
                    .find(|&[x, bias]| is_sole(&self, x) && self.join_bias(id, x, bias))
                    .map(|[x, _]| x),
                (Some(&Op::Unary(function)), &[x]) if is_sole(&self, x) => {
                    self.join_activation(x, function).then_some(x)
                }
                _ => None,
            };
            if let (Some(x), Source::Computed { op, operands, .. }) =
                (kept, &mut self.values[id.0].source)
            {
                (*op, *operands) = (Op::Reshape, vec![x]);
            }
        }
        let images = self.images();
        let pooled =
            Vec::from_iter(self.values.iter().map(|value| images[value.operands().first()?.0]));
        self.rebuilt(|builder, old, new| builder.canonical(new, pooled[old.0]))
    }

    /// Adds the adapters beside the products with their matrices.
    pub fn with_adapters(self, lora: &LowRank) -> Result<Self, Error> {
        self.rebuilt(|builder, _, y| {
            let (Some(Op::Linear | Op::Conv { .. }), &[x, matrix, ..]) =
                (builder.values[y.0].op(), builder.values[y.0].operands())
            else {
                return Ok(y);
            };
            let Source::Stored { section, layout } = builder.values[matrix.0].source else {
                return Ok(y);
            };
            let Some(&first) = lora.sections.get(&section) else { return Ok(y) };
            let axis = if let Layout::Panels(axis) = layout { axis } else { 0 };
            let (outputs, depth) =
                Layout::matrix(axis, &builder.shape(matrix)).ok_or("it is not a matrix")?;
            let [a, b] = [(first, [lora.rank, depth]), (first + 1, [outputs, lora.rank])].map(
                |(section, shape)| {
                    let source = Source::Stored { section, layout: Layout::Panels(0) };
                    builder.add(DType::Float32, shape.into(), source)
                },
            );
            let rows = builder.reshape(x, &[builder.len(x) / depth, depth])?;
            let narrow = builder.linear(rows, (a?, 0))?;
            let narrow = builder.with_scalar(Binary::Mul, narrow, lora.scale)?;
            let update = builder.linear(narrow, (b?, 0))?;
            let update = builder.reshape(update, &builder.shape(y))?;
            builder.binary(Binary::Add, y, update)
        })
    }

    /// Makes `bias` that of the convolution that gives `x`, if their `sum` adds it along the channels.
    fn join_bias(&mut self, sum: ValueId, x: ValueId, bias: ValueId) -> bool {
        let (product, stored) = (self.origin(x), self.origin(bias));
        let (Some(Op::Conv { .. }), [_, _], [_, channels, extents @ ..]) =
            (self[product].op(), self[product].operands(), &self[product].shape[..])
        else {
            return false;
        };
        let after = self[bias].shape.iter().rev().take_while(|&&len| len == 1).count();
        let inner: usize = self[sum].shape.iter().rev().take(after).product();
        let fits = matches!(self[stored].source, Source::Stored { layout: Layout::Plain, .. })
            && self[sum].len() == self[product].len()
            && self[bias].len() == *channels
            && (*channels == 1
                || (self[bias].shape.contains(channels) && inner == extents.iter().product()));
        if let (true, Source::Computed { operands, .. }) =
            (fits, &mut self.values[product.0].source)
        {
            operands.push(stored);
        }
        fits
    }

    fn join_activation(&mut self, x: ValueId, function: Unary) -> bool {
        let norm = self.origin(x);
        match &mut self.values[norm.0].source {
            Source::Computed { op: Op::BatchNorm { activation: own @ None, .. }, .. }
                if function.is_piecewise_linear() =>
            {
                *own = Some(function);
                true
            }
            _ => false,
        }
    }

    /// The channels, the height and the width of each value that is the input, or a map of features
    /// that comes from it or from a convolution.
    fn images(&self) -> Vec<Option<[usize; 3]>> {
        let mut images: Vec<Option<[usize; 3]>> = Vec::new();
        for value in &self.values {
            let own = match value.shape[..] {
                [1, channels] => Some([channels, 1, 1]),
                [1, channels, width] => Some([channels, 1, width]),
                [1, channels, height, width] => Some([channels, height, width]),
                _ => None,
            };
            let inherited = value.operands().iter().find_map(|operand| images[operand.0]);
            images.push(match (&value.source, value.op()) {
                (Source::Input(_), _) => own.filter(|_| value.dtype == DType::Float32),
                (_, Some(Op::Conv { .. } | Op::BatchNorm { .. } | Op::Pool { .. })) => own,
                (_, Some(Op::Reshape | Op::Unary(_) | Op::Dropout { .. })) => inherited,
                (_, Some(Op::Binary(_) | Op::Concat { .. })) => inherited.and(own),
                _ => None,
            });
        }
        images
    }
}

impl Builder {
    /// The form of `y` that training has kernels for. `image` is that of its first operand.
    fn canonical(&mut self, y: ValueId, image: Option<[usize; 3]>) -> Built {
        let (shape, operands) = (self.shape(y), self.values[y.0].operands().to_vec());
        let Some(op) = self.values[y.0].op().filter(|_| self.dtype(y) == DType::Float32) else {
            return Ok(y);
        };
        let result = match (op, &operands[..], image) {
            (&Op::Reduce(reduce @ (Reduce::Mean | Reduce::Max)), &[x], Some([channels, h, w]))
                if self.shape(x) == [channels, h * w, 1] =>
            {
                let x = self.reshape(x, &[1, channels, h, w])?;
                let window = [1, h, w].map(|size| Window1d { size, ..Window1d::POINT });
                self.pool(x, (window, [1; 3]), (reduce == Reduce::Mean).then_some(false))?
            }
            (Op::Binary(Binary::Div), &[x, divisor], _) if self.known(divisor).is_some() => {
                let factor = self.unary(Unary::Reciprocal, divisor)?;
                self.binary(Binary::Mul, x, factor)?
            }
            (&Op::Conv { axis, groups: 1, .. }, &[x, matrix, ref bias @ ..], _)
                if self.check_plain(matrix).is_ok()
                    && self.rank(matrix) == 2
                    && self.len(y) == shape[0] * shape[1]
                    && self.shape(x)[2..] == [1, 1] =>
            {
                let x = self.reshape(x, &[&[1], &self.shape(x)[..2]].concat())?;
                let matrix = self.reshape(matrix, &[&[1], &self.shape(matrix)[..]].concat())?;
                let matrix = if axis == 0 { self.transpose(matrix, &[0, 2, 1])? } else { matrix };
                let product = self.matmul(x, matrix)?;
                let Some(&bias) = bias.first() else { return self.reshape(product, &shape) };
                let bias = self.reshape(bias, &[shape[1]])?;
                self.binary(Binary::Add, product, bias)?
            }
            _ => y,
        };
        self.reshape(result, &shape)
    }
}
