//! What `run --profile` shows.

use std::time::Instant;

use cloister_engine::{Layer, Model, Runner, Timing};
use cloister_graph::Tensor;
use cloister_owner::Error;
use serde::Serialize;

#[derive(Serialize)]
pub struct Profile {
    #[serde(flatten)]
    total: Figures,
    planning_seconds: f64,
    layers: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    name: String,
    operator: String,
    algorithm: Option<&'static str>,
    #[serde(flatten)]
    figures: Figures,
}

#[derive(Serialize)]
struct Figures {
    seconds: f64,
    gflops: f64,
    decrypt_seconds: f64,
    decrypted_bytes: usize,
}

impl Profile {
    pub fn measure(runner: &mut Runner, model: &Model, inputs: &[Tensor]) -> Result<Self, Error> {
        let layers = runner.profile(model, inputs)?;
        let (shapes, start) =
            (Vec::from_iter(inputs.iter().map(|input| input.shape().to_vec())), Instant::now());
        model.outline().plan(&shapes, runner.budget(), runner.cpu())?;
        let planning_seconds = start.elapsed().as_secs_f64();
        let row = |entry @ (layer, _): &(Layer, Timing)| Row {
            name: layer.name.clone(),
            operator: layer.operator.clone(),
            algorithm: layer.algorithm,
            figures: Figures::of(std::slice::from_ref(entry)),
        };
        Ok(Self {
            total: Figures::of(&layers),
            planning_seconds,
            layers: layers.iter().map(row).collect(),
        })
    }

    pub fn table(&self) -> String {
        let mut table = String::from(
            "\n       ms  GFLOP/s  decrypting ms  algorithm  operator              layer\n",
        );
        for Row { name, operator, algorithm, figures } in &self.layers {
            let (cells, algorithm) = (figures.cells(), algorithm.unwrap_or_default());
            table += &format!("{cells}  {algorithm:<9}  {operator:<20}  {name}\n");
        }
        let (total, planning) = (self.total.cells(), 1e3 * self.planning_seconds);
        format!("{table}{total}  in all\nPlanning takes {planning:.1} ms, once for each shape.\n")
    }
}

impl Figures {
    fn of(layers: &[(Layer, Timing)]) -> Self {
        let seconds =
            layers.iter().fold(0.0, |sum, (_, timing)| sum + timing.elapsed.as_secs_f64());
        let operations = layers.iter().fold(0.0, |sum, (layer, _)| sum + layer.operations);
        Self {
            seconds,
            gflops: operations / (seconds * 1e9).max(1.0),
            decrypt_seconds: layers
                .iter()
                .fold(0.0, |sum, (_, timing)| sum + timing.decrypting.as_secs_f64()),
            decrypted_bytes: layers.iter().map(|(_, timing)| timing.decrypted.0).sum(),
        }
    }

    fn cells(&self) -> String {
        let rate = if self.gflops > 0.0 { format!("{:.1}", self.gflops) } else { String::new() };
        format!("{:>9.3}  {rate:>7}  {:>13.3}", 1e3 * self.seconds, 1e3 * self.decrypt_seconds)
    }
}
