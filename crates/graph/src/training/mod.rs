//! From a model's graph to the graph of one training step, for one example.
//!
//! A value that depends on an input is computed once for each example of a batch. Any other is
//! *shared*: the weights, what follows from them alone, and their gradients. So no example can see
//! another, except through [`Op::BatchNorm`], and the graph serves any batch size.
//!
//! - `examples` checks that a model treats its examples independently.
//! - `fusion` brings layers into the forms that have tuned kernels, and adds LoRA's adapters.
//! - `rules` has each primitive's gradient, in terms of other primitives, and `backward` applies
//!   them in reverse order.

mod backward;
mod examples;
mod fusion;
mod rules;
mod slopes;

pub use self::backward::Gradients;
pub use self::fusion::LowRank;
use crate::builder::{Builder, Built};
use crate::{Constant, Error, Graph, Op, Source, Value, ValueId};

impl Graph {
    /// Makes `output` the only output.
    pub fn keep_output(&mut self, output: ValueId) {
        self.outputs = vec![output];
    }

    /// The value of which `x` is only a reshape, or else `x`.
    pub fn origin(&self, x: ValueId) -> ValueId {
        origin(&self.values, x)
    }

    /// The section in which `x` is stored, in this shape or another.
    pub fn section(&self, x: ValueId) -> Option<usize> {
        match self[self.origin(x)].source {
            Source::Stored { section, .. } => Some(section),
            _ => None,
        }
    }

    /// Whether each value is the same for all examples of a batch.
    pub fn shared(&self) -> Vec<bool> {
        let mut shared = Vec::new();
        extend_shared(&self.values, &mut shared);
        shared
    }

    /// Copies the inputs and the values that are in use. `replace` gets each value's old position
    /// and its copy, and returns what later values are to use instead.
    fn rebuilt(
        self,
        mut replace: impl FnMut(&mut Builder, ValueId, ValueId) -> Built,
    ) -> Result<Self, Error> {
        let (users, mut builder) = (self.users(), Builder::for_training(Vec::new()));
        let mut moved: Vec<ValueId> = Vec::new();
        for (id, Value { dtype, shape, mut source }) in self.values.into_iter().enumerate() {
            if users[id].is_empty() && !matches!(source, Source::Input(_)) {
                moved.push(ValueId(usize::MAX));
                continue;
            }
            if let Source::Computed { operands, node, .. } = &mut source {
                operands.iter_mut().for_each(|operand| *operand = moved[operand.0]);
                builder.node = *node;
            }
            let copy = builder.add(dtype, shape, source);
            let new = copy.and_then(|copy| replace(&mut builder, ValueId(id), copy));
            moved.push(new.map_err(Error::Malformed)?);
        }
        let outputs = self.outputs.iter().map(|output| moved[output.0]).collect();
        Ok(Self { values: builder.values, outputs })
    }
}

fn origin(values: &[Value], mut x: ValueId) -> ValueId {
    while values[x.0].op() == Some(&Op::Reshape) {
        x = values[x.0].operands()[0];
    }
    x
}

/// Appends to `shared` the flags of the values that it lacks.
fn extend_shared(values: &[Value], shared: &mut Vec<bool>) {
    for value in &values[shared.len()..] {
        shared.push(match (&value.source, value.op()) {
            (Source::Input(_), _) => false,
            (_, Some(Op::BatchSum | Op::Gradient { is_summed: true, .. })) => true,
            _ => value.operands().iter().all(|operand| shared[operand.0]),
        });
    }
}

impl Constant {
    /// Whether a constant that is not a layer's weights is a parameter all the same. ONNX does not
    /// tell parameters from buffers, such as masks and tables of angles. Training a buffer would
    /// damage the model, so only the usual names of parameters count.
    pub fn is_parameter_name(name: &str) -> bool {
        const WORDS: [&str; 7] = ["weight", "bias", "gamma", "beta", "scale", "embed", "token"];
        let own = name.rsplit('.').next().unwrap_or(name).to_lowercase();
        let is_made_up = name.contains("::") || name.contains('/');
        !is_made_up && WORDS.iter().any(|word| own.contains(word))
    }

    /// Whether one of PyTorch's exporters has made a constant up, for a normalisation that has no
    /// scale or shift of its own.
    pub fn is_filler_name(name: &str) -> bool {
        let last = name.rsplit('/').next().unwrap_or(name);
        (last.starts_with("Constant") && last.ends_with("_output_0"))
            || name.strip_prefix("val_").is_some_and(|number| number.parse::<u32>().is_ok())
    }
}
