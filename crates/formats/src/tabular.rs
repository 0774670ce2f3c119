//! The network that a table is trained with if its owner names none.
//!
//! It adds a linear model and a perceptron with one hidden layer. The perceptron starts near zero
//! and is held back by dropout and weight decay, so a small table ends near a linear fit, and a
//! large one learns interactions.

use cloister_graph::{
    Attribute, ColumnEncoding, DType, DataSet, Dim, Port, Recipe, TableRecipe, Target,
};

use crate::imported::{ModelBuilder, Weight};
use crate::{Error, ImportedModel};

const HIDDEN: usize = 64;
const BATCH: u64 = 64;
const EPOCHS: u64 = 40;
const STEPS: [u64; 2] = [600, 20_000];
/// Its name says that plain rows do not suit it.
const INPUT: &str = "encoded_rows";
/// The most targets of a regression, whose scales must fit in the description.
const MAX_TARGETS: usize = 64;

/// Builds the network for `set`, initialised from `seed`, and suggests how to train it.
pub fn network_for_table(set: &DataSet, seed: u64) -> Result<(ImportedModel, Recipe), Error> {
    let refuse = |problem: &str| Error::from(cloister_graph::Error::Input(problem.into()));
    let (table, outputs) = set.table.as_ref().zip(set.target.outputs()).ok_or_else(|| {
        refuse(
            "name a network with --model. Only a table needs none; if this is one, seal it again",
        )
    })?;
    if set.target == Target::Class(1) {
        return Err(refuse("all examples have one class; seal the table with another --target"));
    } else if table.targets.len() > MAX_TARGETS {
        return Err(refuse(&format!(
            "for over {MAX_TARGETS} targets, name a network with --model"
        )));
    }
    let recipe = TableRecipe { restores_units: !table.targets.is_empty(), ..table.recipe(None) };
    let (mut out, width) = (ModelBuilder::new(), recipe.width());
    let dense = |out: &mut ModelBuilder, name: &str, x: &str, shape: [usize; 2], gain: f64| {
        out.layer = name.into();
        let (stream, bound) = (out.imported.weights.len() as u64, gain / (shape[1] as f64).sqrt());
        let weights = Weight::random(shape.into(), (seed, stream), bound);
        let weights = out.weight(weights.map_err(|problem| refuse(&problem))?);
        let bias = out.constant(DType::Float32, &shape[..1], std::iter::repeat(0.0_f32));
        Ok::<_, Error>(out.node_with(
            "Gemm",
            &[x, &weights, &bias],
            &[("transB", Attribute::Int(1))],
        ))
    };
    let linear = dense(&mut out, "linear", INPUT, [outputs, width], 0.01)?;
    let hidden = dense(&mut out, "hidden", INPUT, [HIDDEN, width], 1.0)?;
    let hidden = out.node("Relu", &[&hidden]);
    let hidden = out.with_floats("Dropout", &hidden, &[dropout(set)]);
    let deep = dense(&mut out, "head", &hidden, [outputs, HIDDEN], 0.01)?;
    out.layer = "output".into();
    let sum = out.node("Add", &[&linear, &deep]);
    if recipe.restores_units {
        let scales = table.targets.iter().map(|target| match target.encoding {
            ColumnEncoding::Number { offset, factor, .. } => (offset, factor.recip()),
            _ => (0.0, 1.0),
        });
        let (means, deviations): (Vec<f32>, Vec<f32>) = scales.unzip();
        let [means, deviations] =
            [means, deviations].map(|list| out.constant(DType::Float32, &[list.len()], list));
        let scaled = out.node("Mul", &[&sum, &deviations]);
        out.node("Add", &[&scaled, &means]);
    } else {
        out.node("Softmax", &[&sum]);
    }

    let port = |name: &str, len| Port {
        name: name.into(),
        dtype: DType::Float32,
        shape: vec![Dim::Named("batch".into()), Dim::Fixed(len)],
    };
    let model = &mut out.imported.model;
    model.nodes.last_mut().expect("it was just added").outputs = vec!["output".into()];
    (model.inputs, model.outputs) = (vec![port(INPUT, width)], vec![port("output", outputs)]);
    model.table = recipe;
    Ok((out.imported, hyperparameters(set.count)))
}

/// Dropout would bias a regression's sum, and blur what is often an exact relation.
fn dropout(set: &DataSet) -> f32 {
    if matches!(set.target, Target::Class(_)) { 0.3 } else { 0.05 }
}

fn hyperparameters(examples: u64) -> Recipe {
    Recipe {
        optimizer: "adamw",
        steps: Some((examples.saturating_mul(EPOCHS) / BATCH).clamp(STEPS[0], STEPS[1])),
        batch: Some(BATCH as usize),
        rate: Some(0.01),
        momentum: None,
        // Like a prior, it counts for less as the examples grow.
        decay: Some((500.0 / examples as f64).min(1.0)),
        warmup: None,
        schedule: Ok("cosine".into()),
    }
}
