use std::path::PathBuf;

use cloister_client::Error;
use cloister_client::local::{self, Import};
use cloister_engine::{Bytes, Layer, Outline};
use serde_json::json;

use crate::arguments::{Budget, Importing, KeyFile};
use crate::console::{self, Console};

#[derive(clap::Args)]
pub struct Args {
    /// A sealed model, or one that `seal` takes
    model: PathBuf,
    #[command(flatten)]
    budget: Budget,
    /// Also list every layer
    #[arg(long)]
    layers: bool,
    #[command(flatten)]
    key: KeyFile,
    #[command(flatten)]
    importing: Importing,
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let (import, budget) = (Import::from(self.importing), self.budget.memory);
        let name = local::model_name(&self.model);
        if cloister_vault::is_sealed(&self.model)? {
            let model = local::open(&self.model, self.key.key.as_deref())?;
            report(&name, model.outline(), &import.bounds, (budget, self.layers), console)
        } else {
            let outline = import.outline(&self.model)?;
            report(&name, &outline, &[], (budget, self.layers), console)
        }
    }
}

fn report(
    name: &str,
    outline: &Outline,
    lengths: &[(String, usize)],
    (budget, with_layers): (Bytes, bool),
    console: Console,
) -> Result<(), Error> {
    let model = outline.description();
    let sample = model.sample_with(lengths)?;
    for (dim, len) in &sample.guesses {
        console::note(format_args!("planning for {dim}={len}; choose another length with --dim"));
    }
    let plan = outline.plan(&sample.shapes, budget)?;
    let layers = outline.layers(&plan);
    let inputs = model.inputs.iter().zip(&sample.shapes);
    let json = json!({
        "model": name,
        "inputs": Vec::from_iter(inputs.clone().map(|(port, shape)| json!({"name": port.name, "shape": shape}))),
        "budget_bytes": budget.0,
        "pool_bytes": plan.total().0,
        "minimum_bytes": plan.minimum.0,
        "minimum_layer": plan.bottleneck,
        "input_bytes": plan.inputs.0,
        "working_bytes": plan.working.0,
        "resident_bytes": plan.resident.0,
        "streamed_bytes": plan.streamed.0,
        "layers": Vec::from_iter(layers.iter().map(|layer| json!({
            "name": layer.name,
            "operator": layer.operator,
            "live_bytes": layer.live.0,
            "sublayers": layer.sublayers,
        }))),
    });
    console.result(&json, || {
        let shapes: Vec<String> =
            inputs.map(|(port, shape)| format!("{} {shape:?}", port.name)).collect();
        let mut text = format!("{name} fits in {budget}, and takes {} of it:\n", plan.total());
        for (amount, what) in [
            (plan.inputs, &format!("inputs: {}", shapes.join(", "))[..]),
            (plan.working, "activations, scratch and weights in passing"),
            (plan.resident, "weights that stay resident"),
        ] {
            text += &format!("  {amount:>11}  {what}\n");
        }
        text += &match plan.streamed {
            Bytes(0) => "All weights are resident.\n".into(),
            streamed => format!("Each run reads and decrypts the other {streamed} of weights.\n"),
        };
        let (least, argument, layer) = (plan.minimum, plan.minimum.as_argument(), &plan.bottleneck);
        text +=
            &format!("It needs at least {least} (--memory {argument}), set by layer {layer:?}.\n");
        if with_layers { text + &table(&layers) } else { text }
    })
}

fn table(layers: &[Layer]) -> String {
    let row = |layer: &Layer| {
        format!(
            "{:>11}  {:>10}  {:<20}  {}\n",
            layer.live, layer.sublayers, layer.operator, layer.name
        )
    };
    let head = format!("\n{:>11}  {:>10}  {:<20}  layer\n", "live", "sub-layers", "operator");
    head + &layers.iter().map(row).collect::<String>()
}
