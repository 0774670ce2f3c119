use std::path::PathBuf;

use cloister_client::receipts::add_origin;
use cloister_engine::{Layer, Plan, Planner};
use cloister_graph::Bytes;
use cloister_owner::Error;
use cloister_owner::local::{self, ImportOptions};
use cloister_vault::Access;
use cloister_vault::file::Output;
use serde_json::{Value, json};

use super::{plan_chart, plan_tokens};
use crate::arguments::{BudgetArgs, ImportArgs, KeyArgs};
use crate::console::{self, Console};

#[derive(clap::Args)]
pub struct Args {
    /// A sealed model, or a model in any format that `seal` accepts
    model: PathBuf,
    #[command(flatten)]
    budget: BudgetArgs,
    /// Also list every layer
    #[arg(long)]
    layers: bool,
    /// Draw a chart of the memory in use, layer by layer
    #[arg(long, value_name = "FILE.svg")]
    svg: Option<PathBuf>,
    #[command(flatten)]
    key: KeyArgs,
    #[command(flatten)]
    import_args: ImportArgs,
}

struct PlanOptions {
    budget: BudgetArgs,
    layers: bool,
    svg: Option<PathBuf>,
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let (import, name) =
            (ImportOptions::from(self.import_args), local::model_name(&self.model));
        if let Some(path) = self
            .svg
            .as_ref()
            .filter(|path| !path.extension().is_some_and(|end| end.eq_ignore_ascii_case("svg")))
        {
            return Err(Error::input(format!(
                "{} does not end in .svg; name another file",
                path.display()
            )));
        }
        let options = PlanOptions { budget: self.budget, layers: self.layers, svg: self.svg };
        if cloister_vault::is_sealed(&self.model)? {
            let model = local::open(&self.model, self.key.key.as_deref())?;
            report(&name, model.outline(), &import.bounds, options, console)
        } else {
            report(&name, &import.outline(&self.model)?, &[], options, console)
        }
    }
}

fn report(
    name: &str,
    outline: &Planner,
    lengths: &[(String, usize)],
    options: PlanOptions,
    console: Console,
) -> Result<(), Error> {
    let (plan, mut json, mut text) = match &outline.description().language {
        Some(language) if lengths.is_empty() => {
            plan_tokens::report((name, outline, language), &options.budget)?
        }
        _ => report_run((name, outline, lengths), &options.budget)?,
    };
    let origin = outline.description().origin.as_ref();
    add_origin(&mut json, origin);
    text.extend(origin.map(|origin| format!("Its identity is {}.\n", origin.identity)));
    let layers = outline.layers(&plan);
    if let Some(path) = &options.svg {
        let chart = plan_chart::draw(name, &plan, &layers, options.budget.memory);
        Output::Svg.save(path, Access::Usual, chart.as_bytes())?;
    }
    json["layers"] = Value::from_iter(layers.iter().map(|layer| {
        json!({
            "name": layer.name,
            "operator": layer.operator,
            "live_bytes": layer.live.0,
            "sublayers": layer.sublayers,
            "bands": layer.bands,
            "algorithm": layer.algorithm,
        })
    }));
    console.result(&json, || if options.layers { text + &table(&layers) } else { text })
}

/// Returns the plan of one run, and the report as JSON and as text.
fn report_run(
    (name, outline, lengths): (&str, &Planner, &[(String, usize)]),
    args: &BudgetArgs,
) -> Result<(Plan, Value, String), Error> {
    let (model, budget) = (outline.description(), args.memory);
    let sample = model.sample_with(lengths)?;
    for (dim, len) in &sample.guesses {
        console::note(format_args!("planning for {dim}={len}; choose another length with --dim"));
    }
    let isa = cloister_engine::isa_from_env().map_err(Error::input)?;
    let plan = outline.plan(&sample.shapes, budget, (isa, args.threads()))?;
    let minimum = outline.minimum(&sample.shapes)?;
    let inputs = model.inputs.iter().zip(&sample.shapes);
    let json = json!({
        "model": name,
        "inputs": Vec::from_iter(inputs.clone().map(|(port, shape)| json!({"name": port.name, "shape": shape}))),
        "threads": args.threads(),
        "budget_bytes": budget.0,
        "pool_bytes": plan.total().0,
        "minimum_bytes": minimum.budget.0,
        "minimum_layer": minimum.layer,
        "input_bytes": plan.inputs.0,
        "bookkeeping_bytes": plan.bookkeeping.0,
        "working_bytes": plan.working.0,
        "live_bytes": plan.live().into_iter().max().unwrap_or(0),
        "resident_bytes": plan.resident.0,
        "streamed_bytes": plan.streamed.0,
    });
    let shapes: Vec<String> =
        inputs.map(|(port, shape)| format!("{} {shape:?}", port.name)).collect();
    let mut text = format!("{name} fits in {budget}, and takes {} of it:\n", plan.total());
    for (amount, what) in [
        (plan.inputs, &format!("inputs: {}", shapes.join(", "))[..]),
        (plan.working, "activations, scratch space and streamed weights"),
        (plan.resident, "weights that stay resident"),
    ] {
        text += &format!("  {amount:>11}  {what}\n");
    }
    if plan.bookkeeping > Bytes(0) {
        text += &format!(
            "  {:>11}  the model's description and plans, since its graph is large\n",
            plan.bookkeeping
        );
    }
    text += &match plan.streamed {
        Bytes(0) => "All weights are resident.\n".into(),
        streamed => format!("Each run reads and decrypts the other {streamed} of weights.\n"),
    };
    let (least, argument, layer) = (minimum.budget, minimum.budget.as_argument(), &minimum.layer);
    text += &format!("It needs at least {least} (--memory {argument}), set by layer {layer:?}.\n");
    Ok((plan, json, text))
}

fn table(layers: &[Layer]) -> String {
    let row = |Layer { live, bands, sublayers, algorithm, operator, name, .. }: &Layer| {
        let algorithm = algorithm.unwrap_or_default();
        format!("{live:>11}  {bands:>5}  {sublayers:>10}  {algorithm:<9}  {operator:<20}  {name}\n")
    };
    let head = "\n       live  bands  sub-layers  algorithm  operator              layer\n";
    layers.iter().map(row).fold(head.into(), |table, row| table + &row)
}
